"""A Hydra job's config, key by key. No resolver is called: one may draw a random number, or raise."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from reprotrack.facts.redact import known_secrets, learn_secret, redact_command, redact_value, variable_placeholder
from reprotrack.facts.secret_shapes import is_secret
from reprotrack.observed.fingerprint.variables import hide_if_secret
from reprotrack.observed.watch.parsers import value_text
from reprotrack.observed.watch.variables import present_environment
from reprotrack.schema.facts import Fact

_INNERMOST = re.compile(r"(?<!\\)\$\{([^${}]{1,500})\}")
_OURS = re.compile(r"[+~]{0,2}(hydra\.callbacks\.)?reprotrack\b")
_MOST_REFERENCES = 200  # followed for one key
_LONGEST_VALUE = 100_000
_MISSING = object()


class HydraJob:
    """A plain copy, taken before the job can change its config."""

    def __init__(self, config: Any, hydra_config: Any) -> None:
        to_container = sys.modules["omegaconf"].OmegaConf.to_container
        tree = to_container(config, resolve=False, enum_to_str=True)
        self._tree = {key: value for key, value in tree.items() if key != "hydra"} if isinstance(tree, dict) else tree
        self._hydra = to_container(hydra_config, resolve=False, enum_to_str=True)
        self._environment = present_environment()
        self.variables_read: set[str] = set()

    def facts(self) -> list[Fact]:
        values: dict[str, str] = {}
        overrides: dict[str, str] = {}
        for path, raw in _leaves(self._tree, ()):
            key = ".".join(map(str, path))
            values[key] = text = self._text(raw, path, [_MOST_REFERENCES])
            if "${" not in text and re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII):
                overrides[key] = f"++{key}={_override_value(text if _is_reference(raw) else raw, _is_reference(raw))}"
        for group, choice in self._choices().items():
            if group not in values:
                values[group] = str(choice)
        launcher = self._hydra.get("launcher") or {}
        if "basic_launcher" not in str(launcher.get("_target_", "basic_launcher")):
            values["hydra.launcher"] = f"{launcher['_target_'].rpartition('.')[2]}, n_jobs={launcher.get('n_jobs')}"

        typed: dict[str, list[str]] = {}
        task = [word for word in self._hydra.get("overrides", {}).get("task") or () if not _OURS.match(word)]
        for word in redact_command(task):
            key, _, value = word.lstrip("+~").partition("=")
            typed.setdefault(key, []).append(word)
            values.setdefault(key, "deleted" if word.startswith("~") else value)

        for key, value in values.items():
            if is_secret(key, value):
                redact_value(key, value)  # learnt first, so that the keys that refer to it hide it too
        known = known_secrets()
        facts = []
        for key, value in values.items():
            shown = redact_value(key, value, known=known)
            detail = {"typed": json.dumps([[word] for word in typed.get(key, ())])}
            if key in overrides and shown == value:
                detail["override"] = overrides[key]
            facts.append(Fact(f"config.{key}", "config", shown, detail=detail))
        return facts

    def _choices(self) -> dict[str, Any]:
        choices = self._hydra.get("runtime", {}).get("choices") or {}
        return {group: choice for group, choice in choices.items() if not group.startswith(("hydra/", "reprotrack"))}

    def _text(self, raw: Any, path: tuple[Any, ...], budget: list[int]) -> str:
        """With references to other keys and to variables filled in, and all other interpolations as written."""
        if isinstance(raw, list):
            return f"[{', '.join(self._text(item, (*path, index), budget) for index, item in enumerate(raw))}]"
        if isinstance(raw, dict):
            return "{" + ", ".join(f"{k}: {self._text(v, (*path, k), budget)}" for k, v in raw.items()) + "}"
        text = "null" if raw is None else value_text(raw)
        while "${" in text and len(text) < _LONGEST_VALUE:
            filled = _INNERMOST.sub(lambda match: self._referred(match, path, budget), text)
            if filled == text:
                break
            text = filled
        return text

    def _referred(self, match: re.Match[str], path: tuple[Any, ...], budget: list[int]) -> str:
        budget[0] -= 1
        reference = match[1].strip()
        if budget[0] < 0:
            return match[0]
        if reference.startswith("oc.env:"):
            name, comma, default = (part.strip(" '\"") for part in reference.removeprefix("oc.env:").partition(","))
            self.variables_read.add(name)
            if name not in self._environment:
                return default if comma else match[0]
            value = self._environment[name]
            if is_secret(".".join(map(str, path)), value):
                learn_secret(value, variable_placeholder(name))
                self.variables_read.discard(name)
                return variable_placeholder(name)
            return hide_if_secret(name, value)
        if ":" in reference:
            return match[0]
        dots = len(reference) - len(reference.lstrip("."))
        target = (*(path[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference))
        found = _at(self._tree, target)
        if found is _MISSING or target == path[: len(target)]:
            return match[0]
        return self._text(found, target, budget)

    def files(self) -> dict[str, bool]:
        """The YAML files that the config was composed of, and whether each is a group's choice."""
        sources = self._hydra.get("runtime", {}).get("config_sources") or ()
        roots = [source["path"] for source in sources if source.get("schema") == "file"]
        chosen = [
            f"{group.partition('@')[0]}/{name}"
            for group, choice in self._choices().items()
            for name in (choice if isinstance(choice, list) else [choice])
        ]
        pending = [(name, True) for name in chosen] + [(self._hydra.get("job", {}).get("config_name") or "", False)]
        found: dict[str, bool] = {}
        while pending:
            name, is_choice = pending.pop()
            paths = (os.path.normpath(os.path.join(root, name.removesuffix(".yaml") + ".yaml")) for root in roots)
            path = next(filter(os.path.isfile, paths), None)
            if path and path not in found:
                found[path] = is_choice
                for entry in _included(path):
                    included = entry[1:] if entry.startswith("/") else os.path.join(os.path.dirname(name), entry)
                    pending.append((included, is_choice))
        return found


def _included(path: str) -> list[str]:
    """The entries of a file's defaults list that are no choice of a group, and so not in hydra.runtime.choices."""
    yaml = sys.modules["yaml"]
    try:
        with open(path, "rb") as file:
            content = file.read()
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        defaults = yaml.load(content, loader).get("defaults", ()) if b"defaults" in content else ()
    except (OSError, yaml.YAMLError, AttributeError):
        return []
    names = [entry.partition("@")[0] for entry in defaults if isinstance(entry, str)]
    for entry in defaults:
        for group, options in entry.items() if isinstance(entry, dict) else ():
            if isinstance(options, list):
                names += [f"{group.partition('@')[0]}/{option}" for option in options]
    return names


def _leaves(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(node, dict) and (node or not path):
        for key, value in node.items():
            yield from _leaves(value, (*path, key))
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        for index, value in enumerate(node):
            yield from _leaves(value, (*path, index))
    else:
        yield path, node


def _at(node: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if isinstance(node, Mapping) and key in node:
            node = node[key]
        elif isinstance(node, list) and str(key).isdigit() and int(key) < len(node):
            node = node[int(key)]
        else:
            return _MISSING
    return node


def _is_reference(raw: Any) -> bool:
    return "${" in str(raw)


def _override_value(value: Any, resolved: bool = False) -> str:
    """In Hydra's grammar, where a bare 1e5 or null is no string, and é or = is an error."""
    if isinstance(value, list):
        return f"[{','.join(map(_override_value, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if resolved and re.fullmatch(r"[\w.+\[\], -]+", value, re.ASCII):  # it has the type of what it referred to
        return value
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value) + "'"

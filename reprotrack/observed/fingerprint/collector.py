"""Turns what a FactWatcher saw into facts."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from reprotrack.facts.redact import known_secrets, redact_text
from reprotrack.observed.fingerprint.arguments import argument_facts, launcher_facts, launcher_words, read_invocation
from reprotrack.observed.fingerprint.contents import FileFacts
from reprotrack.observed.fingerprint.git import git_facts
from reprotrack.observed.fingerprint.hardware import host_facts
from reprotrack.observed.fingerprint.machine import loaded_facts
from reprotrack.observed.fingerprint.modules import ModuleFacts, import_order, module_files
from reprotrack.observed.fingerprint.packages import installed_versions, listed_facts
from reprotrack.observed.fingerprint.variables import variable_facts
from reprotrack.observed.origins import origin, shown_path
from reprotrack.observed.watch.variables import present_environment
from reprotrack.schema.facts import Category, Fact
from reprotrack.schema.run import RUN_FILE

if TYPE_CHECKING:
    from reprotrack.observed.fingerprint.fact_watcher import FactWatcher

LONGEST_VALUE = 4_000


class Fingerprint:
    """Built at the first tensor."""

    def __init__(self, witness: FactWatcher) -> None:
        self._witness = witness
        self._files = FileFacts(witness.files)
        self._modules = ModuleFacts()
        self._cache: dict[str, tuple[object, Any]] = {}
        self._environment = present_environment()
        self._cwd = witness.cwd
        files = module_files()
        self._order = import_order(files, dict(witness.imports.started))
        for path in files.values():  # those imported before the witness was there
            if origin(path) == "user":
                witness.files.add(path, source=True)

    def _part(self, name: str, read: Callable[[], Any], *, until: object = None) -> Any:
        """Reads a part once, and again whenever `until` has changed."""
        if name not in self._cache or self._cache[name][0] != until:
            self._cache[name] = (until, self._witness.attempt(name, read) or [])
        return self._cache[name][1]

    def collect(self, folder: Path) -> list[Fact]:
        witness, always = self._witness, object()
        run = self._part("run", lambda: _read_run(folder)) or {}
        cwd = run.get("cwd") or self._cwd
        command = run.get("command", []) if run.get("entry") == "run" else []
        modules = self._part("modules", module_files, until=len(sys.modules))
        installed = self._part("installed", installed_versions) or {}

        # The order matters: the parts that can name a secret come before the files that may hold it.
        facts = [*self._part("config", witness.hydra.facts, until=witness.hydra)] if witness.hydra else []
        parsed = (len(witness.parsers.values), witness.hydra)
        facts += self._part("arguments", lambda: self._arguments(command, cwd), until=parsed)
        witness.attempt("files", witness.files.add_from_workers)
        witness.attempt("files", self._files.scan_sources)
        readers = self._readers()
        facts += self._part(
            "variables", lambda: variable_facts(witness.variables.at_start, self._environment, readers), until=readers
        )
        seen = [len(each) for each in (witness.files.read, witness.files.counted, witness.files.written)]
        seen.append(len(witness.files.listed))
        facts += self._part("files", lambda: self._files.collect(folder, cwd, witness.hydra_files), until=seen)
        sources = self._files.by_path
        facts += self._part("imports", lambda: self._modules.collect(modules, sources, cwd), until=(seen, len(modules)))
        script = modules.get("__main__", "") if modules else ""
        places = [os.path.dirname(script), cwd] if script and origin(script) == "user" else [cwd]
        facts += self._part("git", lambda: git_facts(places, folder))
        facts += self._part("host", lambda: host_facts() + listed_facts(installed))
        facts += self._part("libraries", lambda: loaded_facts(modules, installed), until=always)
        facts += self._part("seeds", lambda: self._seeds(cwd), until=always)
        facts += [self._order, *self._settings(), *self._noted()]
        facts += [
            Fact(f"unread.{part}", "environment", None, redact_text(reason))
            for part, reason in dict(witness.failures).items()
        ]
        known = known_secrets()
        return list({fact.id: fact for fact in (_finished(fact, known) for fact in facts)}.values())

    def _arguments(self, command: list[str], cwd: str) -> list[Fact]:
        parsers = self._witness.parsers
        invocation = read_invocation(sys.orig_argv, parsers.argv)
        for word in (*command[:1], *launcher_words(invocation, command)):
            path = os.path.normpath(os.path.join(cwd, word))
            if origin(path) == "user" and _is_text_file(path):  # a wrapper script, or a launcher's config
                self._witness.files.add(path, source=not word.endswith((".yaml", ".yml", ".json", ".toml", ".csv")))
        if "ipykernel" in sys.modules:  # its arguments name a connection file
            return []
        hydra = self._witness.hydra is not None
        facts = argument_facts(invocation, list(parsers.parameters), parsers.values, hydra=hydra)
        return facts + launcher_facts(invocation, command, cwd)

    def _readers(self) -> dict[str, str]:
        hydra = self._witness.hydra
        named = self._files.variables_named | (hydra.variables_read if hydra else set())
        return {**self._witness.variables.readers, **dict.fromkeys(named, "script")}

    def _settings(self) -> list[Fact]:
        log = self._witness.settings
        if log is None:
            return []
        facts = [
            Fact(fact_id, "environment", value, changes=tuple(log.changes[fact_id]))
            for fact_id, value in log.first.items()
        ]
        return facts + [
            Fact(f"observed.inner.{fact_id.removeprefix('backend.')}", "environment", value)
            for fact_id, value in dict(log.inner).items()
        ]

    def _seeds(self, cwd: str) -> list[Fact]:
        seeds = self._witness.seeds
        facts = []
        for name, module in (("python", "random"), ("numpy", "numpy.random"), ("torch", "torch"), ("cuda", "")):
            history = dict(seeds.seeds.get(name, {}))
            if history or module in sys.modules:
                first = history.pop(-1, None)
                unknown = None if first is not None else "it was seeded before recording began, or never"
                facts.append(Fact(f"seed.{name}", "rng", first, unknown, tuple(history.items())))
        hash_seed = self._witness.variables.at_start.get("PYTHONHASHSEED") or "random"
        facts.append(Fact("seed.hash", "rng", "random" if sys.flags.ignore_environment else hash_seed))
        built = [f"{what} at {shown_path(path, cwd)}:{line}" for what, path, line in list(seeds.unseeded)]
        return facts + ([Fact("seed.generators", "rng", "; ".join(built))] if built else [])

    def _noted(self) -> list[Fact]:
        restored = {f"resume.{what}": state for what, state in dict(self._witness.restores.states).items()}
        return [
            Fact(fact_id, _category(fact_id), value) for fact_id, value in {**restored, **self._witness.notes}.items()
        ]


def _category(fact_id: str) -> Category:
    if fact_id.startswith("resume."):
        return "rng" if fact_id.startswith("resume.generator.") else "data"
    return {"observed.device": "environment", "observed.modules": "code"}.get(fact_id, "config")  # type: ignore[return-value]


def _read_run(folder: Path) -> dict[str, Any]:
    path = folder / RUN_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def _is_text_file(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return b"\0" not in file.read(4096)


def _finished(fact: Fact, known: Mapping[str, str]) -> Fact:
    """The last guard: a secret that some other part learnt may stand in any path or value."""
    texts = [fact.id, fact.value or "", *fact.detail.values(), *(value for _, value in fact.changes)]
    if any(secret in text for secret in known for text in texts):

        def clean(text: str) -> str:
            return redact_text(text, known=known)

        detail = {key: clean(value) for key, value in fact.detail.items()}
        changes = tuple((step, clean(value)) for step, value in fact.changes)
        fact = Fact(clean(fact.id), fact.category, fact.value and clean(fact.value), fact.unknown, changes, detail)
    # A variable's value is needed whole to set it again; an argument has its spelling in the detail.
    if fact.value and len(fact.value) > LONGEST_VALUE and fact.id.startswith(("arg.", "config.", "observed.")):
        digest = xxh3_64_hexdigest(ascii(fact.value).encode())
        return replace(fact, value=f"{fact.value[:LONGEST_VALUE]}… ({len(fact.value):,} characters, {digest})")
    return fact

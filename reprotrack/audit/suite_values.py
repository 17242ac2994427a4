"""What each kind of value in a suite may look like."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection
from difflib import get_close_matches

from reprotrack.audit.located_yaml import Mistake, Node
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from reprotrack.observed.plan import parse_size

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS = {"": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": 86400}
_NUMBER = r"\+?(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_HYDRA_UNQUOTED = re.compile(r"[-\w/:+.\\$%*@?| ]*|['\"\[{].*|.*\$\{.*", re.ASCII | re.DOTALL)
# Words from other tools' files, which no spelling distance would find.
_SYNONYMS = {
    "cmd": "command",
    "run": "command",
    "script": "command",
    "args": "overrides",
    "environment": "env",
    "workdir": "cwd",
    "working-directory": "cwd",
    "tol": "tolerance",
    "max_ulp": "ulp",
    "abs": "atol",
    "rel": "rtol",
}


def wrong(node: Node, key: str, expected: str) -> Mistake:
    kinds = {list: "a list", dict: "a mapping", type(None): "empty"}
    found = kinds.get(type(node.value)) or f'"{str(node.value)[:80]}"'
    return Mistake(node.key_line or node.line, f"{key} is {found}. It must be {expected}.")


def suggestion(name: str, known: Collection[str]) -> str:
    close = [_SYNONYMS[name]] if _SYNONYMS.get(name) in known else get_close_matches(name[:200], known, 1)
    return f' Did you mean "{close[0]}"?' if close else ""


def mapping(node: Node, key: str) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise wrong(node, key, "a mapping, such as {key: value}")
    return node.value


def fields(node: Node, what: str, known: Collection[str]) -> dict[str, Node]:
    """A mapping with fixed keys, in any letter case. Keys that start with `x-` only hold anchors."""
    found: dict[str, Node] = {}
    for written, item in mapping(node, what).items():
        key = written.strip().lower()
        if key.startswith("x-"):
            continue
        if key not in known:
            hint = suggestion(key, known) or f" Its keys are {', '.join(known)}."
            raise Mistake(item.key_line, f'{what} has no key "{written[:80]}".{hint}', "unknown-suite-key")
        if key in found:
            raise Mistake(item.key_line, f'"{key}" was already given on line {found[key].key_line}. Keep one.')
        found[key] = item
    return found


def text(node: Node, key: str, *, empty: bool = False) -> str:
    if not isinstance(node.value, str) or not (empty or node.value.strip()):
        raise wrong(node, key, "text")
    if re.search("[\0\ud800-\udfff]", node.value):
        raise Mistake(node.line, f"{key} holds a character that no command can take. Remove the escape sequence.")
    return node.value


def word(node: Node, key: str, *, empty: bool = False) -> str:
    """Text, where even `null` and `~` can only be meant as written."""
    return node.null_as or text(node, key, empty=empty)


def switch(node: Node, key: str) -> bool:
    if not isinstance(node.value, str) or node.value.lower() not in _SWITCHES:
        raise wrong(node, key, "true or false")
    return _SWITCHES[node.value.lower()]


def choice(node: Node, key: str, options: Collection[str]) -> str:
    if not isinstance(node.value, str) or node.value.lower() not in options:
        raise wrong(node, key, f"one of {', '.join(options)}")
    return node.value.lower()


def _as_number(written: object) -> float:
    """NaN for anything else than a plain number, since NaN fails every range check."""
    valid = isinstance(written, str) and re.fullmatch(_NUMBER, written.strip())
    return float(valid[0].replace("_", "")) if valid else math.nan


def number(node: Node, key: str) -> float:
    if not 0 <= (value := _as_number(node.value)) < math.inf:
        raise wrong(node, key, "a number, 0 or more, such as 0.001 or 1e-3")
    return value


def whole_number(node: Node, key: str, least: int, most: int) -> int:
    if not least <= (value := _as_number(node.value)) <= most or not value.is_integer():
        raise wrong(node, key, f"a whole number from {least:,} to {most:,}")
    return int(value)


def duration(node: Node, key: str) -> float | None:
    """Seconds, or None for no limit."""
    written = node.value.strip().lower() if isinstance(node.value, str) else ""
    if written == "none":
        return None
    seconds = 0.0
    while part := re.match(rf"({_NUMBER}) *([a-z]*) *", written):
        unit = part[2].removesuffix("s") if len(part[2]) > 2 else part[2]
        written = written[part.end() :]
        ambiguous = not unit and (written or seconds)  # "1 000", "1h30"
        seconds += math.nan if ambiguous else _as_number(part[1]) * _UNITS.get(unit, math.nan)
    if written or not 0 < seconds <= 20 * 86400:
        raise wrong(node, key, 'seconds, or a time up to 20d such as 90s, 10m or 1h30m, or "none"')
    return seconds


def size(node: Node, key: str) -> int:
    try:
        return parse_size(text(node, key))
    except (ReprotrackError, ValueError, OverflowError):
        raise wrong(node, key, "a size such as 64MB or 2GB") from None


def tolerance(node: Node, key: str) -> Tolerance | None:
    if node.value is None:
        return None
    if not isinstance(node.value, dict):
        raise wrong(node, key, "a mapping that names the measure, such as {ulp: 4}, {atol: 1e-6} or {rtol: 1e-3}")
    given = fields(node, key, ("ulp", "atol", "rtol"))
    if not given:
        return None
    return Tolerance(
        ulp=whole_number(given["ulp"], "ulp", 0, 2**53) if "ulp" in given else None,
        atol=number(given["atol"], "atol") if "atol" in given else None,
        rtol=number(given["rtol"], "rtol") if "rtol" in given else None,
    )


def command(node: Node, key: str) -> str | tuple[str, ...]:
    if isinstance(node.value, list) and node.value:
        return tuple(word(item, f"a word of {key}", empty=index > 0) for index, item in enumerate(node.value))
    if not isinstance(node.value, str):
        raise wrong(node, key, "a command line, or a list of its words")
    return text(node, key).strip()


def variables(node: Node, key: str) -> dict[str, str | None]:
    """None unsets."""
    found: dict[str, str | None] = {}
    for name, item in mapping(node, key).items() if node.value is not None else ():
        if not re.fullmatch(r"[^=\s\0]+", name):
            raise Mistake(item.key_line, f'"{name[:80]}" is not the name of a variable. Write NAME: value.')
        found[name] = None if item.value is None else text(item, name, empty=True)
    return found


def override(key: str, node: Node) -> str:
    """`key=value` in Hydra's grammar; a key such as `--lr` is a plain option, which needs no quotes."""
    return f"{key}={word(node, key, empty=True) if key.startswith('-') else _hydra_value(node)}"


def _hydra_value(node: Node) -> str:
    if node.value is None:
        return "null"
    if isinstance(node.value, list):
        return f"[{','.join(map(_hydra_value, node.value))}]"
    if isinstance(node.value, dict):
        return "{" + ",".join(f"{key}:{_hydra_value(item)}" for key, item in node.value.items()) + "}"
    written = text(node, "an override", empty=True)
    return written if _HYDRA_UNQUOTED.fullmatch(written) else "'" + written.replace("'", "\\'") + "'"


def overrides(node: Node, key: str) -> tuple[str, ...]:
    if isinstance(node.value, dict):
        return tuple(override(name, item) for name, item in node.value.items())
    if isinstance(node.value, list):
        groups = (overrides(item, key) if isinstance(item.value, dict) else [text(item, key)] for item in node.value)
        return tuple(item for group in groups for item in group)
    try:
        return tuple(shlex.split(text(node, key))) if node.value else ()
    except ValueError:
        raise wrong(node, key, "a list such as [model=mlp, steps=20]; here a quote is not closed") from None


def matrix(node: Node, key: str) -> list[list[str]]:
    """For each key, its overrides. Sorted by key, so that reordering the file renames no job."""
    axes = []
    for name, item in sorted(mapping(node, key).items()) if node.value is not None else ():
        if item.value is None or item.value == []:
            raise Mistake(item.key_line, f'the matrix has no value for "{name}". List at least one.')
        if isinstance(item.value, str) and "," in item.value:
            raise wrong(item, name, f"a list: write [{item.value[:80]}]")
        axes.append([override(name, value) for value in (item.value if isinstance(item.value, list) else [item])])
    return axes

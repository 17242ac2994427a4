"""What changed inside a file that both runs kept."""

from __future__ import annotations

import codecs
import configparser
import json
import tomllib
from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice, zip_longest
from pathlib import PurePath
from typing import NamedTuple

_DIFF_LINES = 400
_LINE_LENGTH = 400
_MATCHED_LINES = 4_000  # between the first and the last change; matching is quadratic at worst
_PARSED_BYTES = 256 << 10
_KEYS = 20_000


class KeyChange(NamedTuple):
    key: tuple[str, ...]
    baseline: str | None
    candidate: str | None


def decode(content: bytes) -> str | None:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    return None if "\0" in text else text


def _equal_run(a: list[str], b: list[str]) -> int:
    return next((at for at, (x, y) in enumerate(zip_longest(a, b)) if x != y), len(a))


def changed_lines(before: str, after: str) -> tuple[str, ...]:
    a, b = before.splitlines(), after.splitlines()
    head = _equal_run(a, b)
    tail = _equal_run(a[head:][::-1], b[head:][::-1])
    if max(len(a), len(b)) - head - tail > _MATCHED_LINES:
        return (f"@@ too many changes to list, from line {head + 1} on @@",)
    # Lines outside the changed stretch are replaced by unique ones, which keeps their numbers and matches at once.
    for lines in (a, b):
        lines[: max(0, head - 2)] = map("\n{}".format, range(max(0, head - 2)))
        del lines[len(lines) - max(0, tail - 2) :]
    found = [line[:_LINE_LENGTH] for line in islice(unified_diff(a, b, lineterm="", n=2), 2, _DIFF_LINES + 3)]
    return (*found[:_DIFF_LINES], "@@ and more @@") if len(found) > _DIFF_LINES else tuple(found)


def row_summary(before: str, after: str) -> str:
    """Says where a data file changed without quoting it, since a report may be shared and the data may not."""
    a, b = before.splitlines(), after.splitlines()
    if a == b:
        return "only its line endings or encoding changed"
    if len(a) != len(b):
        return f"it has {len(b):,} lines in place of {len(a):,}, the first change in line {_equal_run(a, b) + 1:,}"
    if sorted(a) == sorted(b):
        return "its lines are in another order"
    changed = sum(x != y for x, y in zip(a, b, strict=True))
    return f"{changed:,} of its {len(a):,} lines changed, first line {_equal_run(a, b) + 1:,}"


def _load(suffix: str, text: str) -> object:
    if suffix == ".json":
        return json.loads(text)
    if suffix in (".yaml", ".yml"):
        import yaml

        if "<<" in text and text.count("*") > 16:
            return None  # merges of merges grow exponentially inside the loader
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            return None
    if suffix == ".toml":
        return tomllib.loads(text)
    parser = configparser.RawConfigParser(default_section="\0")
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    parser.read_string(f"[\n{text}".replace("[", "[.]", 1))
    return {**parser["."], **{name: dict(parser[name]) for name in parser.sections() if name != "."}}


def _leaves(value: object, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, (*key, str(name)))
    elif isinstance(value, list | tuple) and any(isinstance(item, dict | list | tuple) for item in value):
        for number, item in enumerate(value):
            yield from _leaves(item, (*key, str(number)))
    else:
        yield key, json.dumps(value, default=str, ensure_ascii=False)


def read_keys(path: str, text: str) -> dict[tuple[str, ...], str] | None:
    """A config file's values by nested key, in the file's order; None if it is not one that we can read."""
    try:
        tree = _load(PurePath(path).suffix.lower(), text) if len(text) <= _PARSED_BYTES else None
        leaves = list(islice(_leaves(tree, ()), _KEYS)) if isinstance(tree, dict) and tree else []
    except (ValueError, TypeError, RecursionError, ImportError, configparser.Error):
        return None
    return dict(leaves) if 0 < len(leaves) < _KEYS else None


def changed_keys(a: dict[tuple[str, ...], str], b: dict[tuple[str, ...], str]) -> tuple[KeyChange, ...]:
    return tuple(KeyChange(key, a.get(key), b.get(key)) for key in {**a, **b} if a.get(key) != b.get(key))

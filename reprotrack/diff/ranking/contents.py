"""What changed inside a file that both runs kept. A file may hold anything, so every job here has a limit."""

from __future__ import annotations

import ast
import configparser
import json
import tomllib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import unified_diff
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import PurePath
from typing import NamedTuple

from reprotrack.errors import swallowed

_CONTEXT_LINES = 2
_DIFF_LINES = 400
_LINE_LENGTH = 400
_MATCHED_LINES = 4_000  # between the first and the last change; matching is quadratic at worst
_PARSED_CONFIG_LENGTH = 256 << 10
_PARSED_SOURCE_BYTES = 512 << 10
_KEYS = 20_000
_YAML_ALIASES = 16  # in a file with merges: merges of merges grow exponentially inside the loader

Key = tuple[str, ...]


class KeyChange(NamedTuple):
    key: str  # with dots between its levels
    baseline: str | None  # as JSON
    candidate: str | None


@dataclass(frozen=True)
class FileEdit:
    """Both runs' copies of a file. A copy that is not UTF-8 has no lines or keys."""

    path: str
    baseline: bytes
    candidate: bytes
    quotable: bool  # source and config are. Data stays on its machine, so it stays out of reports too

    @cached_property
    def diff(self) -> tuple[str, ...]:
        """A unified diff without its two header lines."""
        if not self.quotable or not self._texts:
            return ()
        return _diff(*(text.splitlines() for text in self._texts))

    @cached_property
    def summary(self) -> str | None:
        """Where a data file changed, without quoting it."""
        if self.quotable or not self._texts:
            return None
        return _summary(*(text.splitlines() for text in self._texts))

    @cached_property
    def changed_keys(self) -> tuple[KeyChange, ...]:
        if not self._configs:
            return ()
        before, after = self._configs
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        return tuple(KeyChange(".".join(key), before.get(key), after.get(key)) for key in changed)

    @property
    def same_config(self) -> bool:
        """Whether both copies give the same keys, in the same order, the same values."""
        if not self._configs or self.baseline == self.candidate:  # equal copies do not show what changed
            return False
        before, after = self._configs
        return list(before.items()) == list(after.items())

    def same_python(self, *, ignoring_docstrings: bool = False) -> bool:
        """Whether both copies are Python with one syntax tree."""
        if not self.path.endswith(".py") or self.baseline == self.candidate:
            return False
        before = _syntax(self.baseline, ignoring_docstrings)
        return before is not None and before == _syntax(self.candidate, ignoring_docstrings)

    @cached_property
    def _texts(self) -> tuple[str, str] | None:
        try:
            return self.baseline.decode("utf-8-sig"), self.candidate.decode("utf-8-sig")
        except UnicodeDecodeError:  # routine: checkpoints and other binary files are kept too
            return None

    @cached_property
    def _configs(self) -> tuple[dict[Key, str], dict[Key, str]] | None:
        if not self.quotable or not self._texts:
            return None
        suffix = PurePath(self.path).suffix.lower()
        before, after = (_read_config(suffix, text) for text in self._texts)
        if not before or not after:
            return None
        return before, after


def _common_start(before: list[str], after: list[str]) -> int:
    """The number of lines before the first that differs."""
    for number, (old, new) in enumerate(zip_longest(before, after)):
        if old != new:
            return number
    return len(before)


def _diff(before: list[str], after: list[str]) -> tuple[str, ...]:
    head = _common_start(before, after)
    tail = _common_start(before[head:][::-1], after[head:][::-1])
    if max(len(before), len(after)) - head - tail > _MATCHED_LINES:
        return (f"@@ too many changes to list, from line {head + 1} on @@",)
    # Only the changed stretch is worth matching. The lines after it go, and those before it become unique
    # stand-ins, which match at once and keep the line numbers right.
    stand_ins = [f"\n{number}" for number in range(head - _CONTEXT_LINES)]
    dropped = max(0, tail - _CONTEXT_LINES)
    before, after = (stand_ins + lines[len(stand_ins) : len(lines) - dropped] for lines in (before, after))
    without_header = islice(unified_diff(before, after, lineterm="", n=_CONTEXT_LINES), 2, None)
    lines = [line[:_LINE_LENGTH] for line in islice(without_header, _DIFF_LINES + 1)]
    if len(lines) > _DIFF_LINES:
        lines[-1] = "@@ and more @@"
    return tuple(lines)


def _summary(before: list[str], after: list[str]) -> str:
    if before == after:
        return "only its line endings or encoding changed"
    first = _common_start(before, after) + 1
    if len(before) != len(after):
        return f"it has {len(after):,} lines in place of {len(before):,}, the first change in line {first:,}"
    if sorted(before) == sorted(after):
        return "its lines are in another order"
    changed = sum(old != new for old, new in zip(before, after, strict=True))
    return f"{changed:,} of its {len(before):,} lines changed, first line {first:,}"


def _syntax(source: bytes, ignoring_docstrings: bool) -> str | None:
    """The syntax tree as text. It holds the type comments, since TorchScript reads them."""
    if len(source) > _PARSED_SOURCE_BYTES:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of the user's invalid escapes, for instance
            tree = ast.parse(source, type_comments=True)
        if ignoring_docstrings:
            _remove_docstrings(tree)
        return ast.dump(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        swallowed(error)
        return None


def _remove_docstrings(tree: ast.Module) -> None:
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for node in ast.walk(tree):
        if isinstance(node, documented) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]


def _read_config(suffix: str, text: str) -> dict[Key, str]:
    """A config file's values by nested key, in the file's order. Empty if it cannot be read whole."""
    parse = _PARSERS.get(suffix)
    if parse is None or len(text) > _PARSED_CONFIG_LENGTH:
        return {}
    try:
        tree = parse(text)
        if not isinstance(tree, dict) or not tree:
            return {}
        leaves = list(islice(_leaves(tree, ()), _KEYS))
    except Exception as error:  # each parser has errors of its own, and YAML's constructors let others through
        swallowed(error)
        return {}
    values = dict(leaves)
    # Two keys can read alike, as YAML's 1 and "1" do, and one would then hide a change in the other.
    if len(leaves) == _KEYS or len(values) < len(leaves):
        return {}
    return values


def _leaves(value: object, key: Key) -> Iterator[tuple[Key, str]]:
    """A list of plain values, such as Adam's betas, counts as one value."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, (*key, str(name)))
    elif isinstance(value, list | tuple) and any(isinstance(item, dict | list | tuple) for item in value):
        for number, item in enumerate(value):
            yield from _leaves(item, (*key, str(number)))
    else:
        yield key, json.dumps(value, default=str, ensure_ascii=False)


def _parse_yaml(text: str) -> object:
    import yaml  # slow to import, and most comparisons have no YAML file

    if "<<" in text and text.count("*") > _YAML_ALIASES:
        return None
    return yaml.safe_load(text)


def _parse_ini(text: str) -> object:
    # [DEFAULT] is made a section like any other, and the lines before the first section get one of their own.
    parser = configparser.RawConfigParser(default_section="\0")
    parser.optionxform = str  # type: ignore[assignment,method-assign]  # keeps the case of keys
    parser.read_string(f"[.]\n{text}")
    sections = {name: dict(parser[name]) for name in parser.sections()}
    top_level = sections.pop(".")
    return {**top_level, **sections}


_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    **dict.fromkeys((".yaml", ".yml"), _parse_yaml),
    **dict.fromkeys((".ini", ".cfg", ".conf", ".gin", ".args", ".properties"), _parse_ini),
}

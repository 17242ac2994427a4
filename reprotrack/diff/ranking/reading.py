"""What the kept source says that a changed option, file or piece of code is for."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Literal

from reprotrack.diff.ranking.changes import Change
from reprotrack.diff.ranking.roles import roles_of, words_of
from reprotrack.diff.source.program import Program, changed_units, parse, without_docstrings
from reprotrack.diff.source.units import Unit
from reprotrack.diff.source.usage import Usage, names_in
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record

_SOURCE_BYTES = 512 << 10  # of one run: about two seconds of work
_ENTRY = re.compile(rb"__main__|add_argument|hydra\.main")
_DOTTED = re.compile(r"[A-Za-z_][\w.:]{0,200}")


@dataclass(frozen=True)
class Reading:
    """used: code that can change numbers depends on it. idle: none does. unseen: the kept source does not say."""

    use: Literal["used", "idle", "unseen"] = "unseen"
    remark: str = ""
    roles: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    certain: bool = False  # enough to fold an idle change
    switches: bool = False  # a condition depends on it
    values: tuple[tuple[str, str], ...] = ()  # of changed code: each constant before and after


def _sources(record: Record) -> dict[str, Fact]:
    """By path. Other ranks' copies are left out."""
    return {name[5:]: fact for name, fact in record.facts.items() if name.startswith("code.") and "@" not in name}


def _named(record: Record) -> set[str]:
    """Functions and classes that the config may call for by a dotted name."""
    facts = [fact for fact in record.facts.values() if fact.category == "config"]
    texts = ((record.kept_file(fact) or b"").decode(errors="replace") + f" {fact.value}" for fact in facts)
    return {
        re.split("[.:]", name)[-1] for text in texts for name in _DOTTED.findall(text) if "." in name or ":" in name
    }


def _usage(record: Record, changed: set[str]) -> Usage | None:
    """Of a large project only a part is read: changed files, then those that take options, then the smallest."""
    sources = _sources(record)
    contents = {path: content for path, fact in sources.items() if (content := record.kept_file(fact)) is not None}
    trees, room = {}, _SOURCE_BYTES
    for path in sorted(contents, key=lambda p: (p not in changed, not _ENTRY.search(contents[p]), len(contents[p]))):
        if len(contents[path]) <= room and (tree := parse(contents[path])):
            trees[path], room = tree, room - len(contents[path])
    try:
        return Usage(Program(trees, _named(record), whole=len(trees) == len(sources))) if trees else None
    except RecursionError:
        return None


def _where(unit: Unit) -> str:
    line = next((node.lineno for node in unit.nodes if hasattr(node, "lineno")), None)
    return PurePath(unit.place.path).name + (f":{line}" if line else "")


def _constants(units: list[Unit]) -> list[str]:
    nodes = (node for unit in units for top in unit.nodes for node in ast.walk(top))
    # Python refuses to print an integer with thousands of digits.
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [str(value) for value in values if not isinstance(value, int) or value.bit_length() < 64]


def _traced(usage: Usage, units: list[Unit]) -> Reading:
    """Follows a value until it reaches code that is recognisably about something."""
    names: list[str] = []
    for hop in usage.downstream(units):
        names += (name for unit in hop for name in names_in(unit))
        if roles_of(names):
            break
    return Reading(
        "used",
        f"used at {_where(units[0])}",
        roles_of(names),
        words_of(names),
        switches=any(unit.kind == "if" for unit in units),
    )


def _merged(readings: list[Reading]) -> Reading:
    used = [reading for reading in readings if reading.use == "used"]
    if used:
        roles, words = frozenset().union(*(r.roles for r in used)), frozenset().union(*(r.words for r in used))
        return replace(used[-1], roles=roles, words=words)
    idle = [reading for reading in readings if reading.use == "idle"]
    return replace(idle[-1], certain=all(reading.certain for reading in idle)) if idle else Reading()


class Reader:
    """Parses the source only when first asked."""

    def __init__(self, baseline: Record, candidate: Record) -> None:
        self._records = baseline, candidate

    @cached_property
    def _sides(self) -> list[Usage | None]:
        a, b = ({(path, fact.value) for path, fact in _sources(record).items()} for record in self._records)
        changed = {path for path, _ in a ^ b}
        return (
            [_usage(record, changed) for record in self._records]
            if changed
            else [_usage(self._records[1], changed)] * 2
        )

    @cached_property
    def calls(self) -> frozenset[str] | None:
        """None if there is no source to look at."""
        found = [usage.calls() for usage in self._sides if usage]
        return frozenset().union(*found) if found else None

    def _read(self, find: Callable[[Usage], list[Unit]], *, option: bool) -> Reading:
        readings = []
        for usage in self._sides:
            if usage and (units := find(usage)):
                if live := [unit for unit in units if unit in usage.program.live]:
                    readings.append(_traced(usage, live))
                else:
                    certain = usage.program.whole and not (option and usage.program.passes_options_on)
                    readings.append(Reading("idle", "only printed, logged or saved", certain=certain))
        return _merged(readings)

    def of_key(self, key: tuple[str, ...], *, option: bool = True) -> Reading:
        reading = self._read(lambda usage: usage.of_key(key), option=option)
        declaring = [usage.program for usage in self._sides if usage and usage.declares(key[-1])]
        if reading.use == "unseen" and declaring and all(p.whole and not p.passes_options_on for p in declaring):
            return Reading("idle", "the script never reads it", certain=True)
        return reading

    def of_file(self, path: str) -> Reading:
        return self._read(lambda usage: usage.of_file(path), option=False)

    def of_code(self, change: Change) -> Reading:
        if change.texts:
            before, after = change.texts
            if before == after:
                return Reading(remark="the change is in text that was not kept")
            if max(len(before), len(after)) > _SOURCE_BYTES:
                return Reading()
            kept = [record.kept_file(fact) for record, fact in zip(change.records, change.facts, strict=True) if fact]
            a, b = (parse(content or b"") for content in kept)
            try:
                if a and b and without_docstrings(a) == without_docstrings(b):
                    return Reading("idle", "only comments, docstrings or layout changed", certain=True)
            except RecursionError:
                return Reading()
        return self.of_sources(*(change.name if fact else None for fact in change.facts))

    def of_sources(self, before: str | None, after: str | None) -> Reading:
        """Compares one file of each run; None where a run has no such file."""
        a, b = self._sides
        if not a or not b or any(path and path not in side.program.paths for path, side in ((before, a), (after, b))):
            return Reading()
        gone, new = changed_units(a.program.live_in(before or ""), b.program.live_in(after or ""))
        if not gone and not new:
            return Reading("idle", "only logging or unused code changed", certain=True)
        readings = []
        for usage, units in ((a, gone), (b, new)):
            if units:
                scopes = [name for unit in units for name in unit.place.scope if name != "__init__"]
                reading = _traced(usage, units[:200])
                roles = reading.roles | roles_of([*scopes, PurePath(units[0].place.path).stem])
                if any(unit.kind.startswith("import") for unit in units):
                    roles |= {"import"}
                readings.append(replace(reading, remark=f"code changed at {_where(units[0])}", roles=roles))
        before_after = [_constants(gone), _constants(new)]
        pairs = zip(*before_after, strict=True) if len(before_after[0]) == len(before_after[1]) else ()
        return replace(_merged(readings), values=tuple((old, now) for old, now in pairs if old != now)[:50])

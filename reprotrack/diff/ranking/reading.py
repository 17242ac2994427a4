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
from reprotrack.schema.record import Record

_SOURCE_BYTES = 2 << 20  # of one run; more is not analysed
_DOTTED = re.compile(r"[A-Za-z_][\w.:]{0,200}")


@dataclass(frozen=True)
class Reading:
    """used: code that can change numbers depends on it. idle: none does. unseen: the kept source does not say."""

    use: Literal["used", "idle", "unseen"] = "unseen"
    remark: str = ""
    roles: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    certain: bool = False  # enough to fold an idle change
    values: tuple[tuple[str, str], ...] = ()  # of changed code: each constant before and after


def _usage(record: Record) -> tuple[Usage | None, bool]:
    """The run's program, and whether that is all of it."""
    sources = {fact.id.removeprefix("code."): fact for fact in record.facts.values() if fact.id.startswith("code.")}
    contents = {path: record.kept_file(fact) for path, fact in sources.items() if "@" not in path}
    if sum(len(content or b"") for content in contents.values()) > _SOURCE_BYTES:
        return None, False
    trees = {path: tree for path, content in contents.items() if content is not None and (tree := parse(content))}
    named = set()
    for fact in record.facts.values():
        if fact.category == "config":
            text = (record.kept_file(fact) or b"").decode(errors="replace") + " " + (fact.value or "")
            named |= {re.split("[.:]", name)[-1] for name in _DOTTED.findall(text) if "." in name or ":" in name}
    try:
        return (Usage(Program(trees, named)) if trees else None), len(trees) == len(contents)
    except RecursionError:
        return None, False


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
    return Reading("used", f"used at {_where(units[0])}", roles_of(names), words_of(names))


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
    def _sides(self) -> list[tuple[Usage | None, bool]]:
        a, b = (
            {(fact.id, fact.value) for fact in record.facts.values() if fact.id.startswith("code.")}
            for record in self._records
        )
        return [_usage(self._records[1])] * 2 if a == b else [_usage(record) for record in self._records]

    @cached_property
    def calls(self) -> frozenset[str] | None:
        """None if there is no source to look at."""
        found = [usage.calls() for usage, _ in self._sides if usage]
        return frozenset().union(*found) if found else None

    def _read(self, find: Callable[[Usage], list[Unit]], *, option: bool) -> Reading:
        readings = []
        for usage, whole in self._sides:
            if usage and (units := find(usage)):
                if live := [unit for unit in units if unit in usage.program.live]:
                    readings.append(_traced(usage, live))
                else:
                    certain = whole and not (option and usage.program.passes_options_on)
                    readings.append(Reading("idle", "only printed, logged or saved", certain=certain))
        return _merged(readings)

    def of_key(self, key: tuple[str, ...], *, option: bool = True) -> Reading:
        reading = self._read(lambda usage: usage.of_key(key), option=option)
        sides = [(usage, whole) for usage, whole in self._sides if usage and usage.declares(key[-1])]
        if reading.use == "unseen" and sides:
            certain = all(whole and not usage.program.passes_options_on for usage, whole in sides)
            return Reading("idle", "the script never reads it", certain=True) if certain else reading
        return reading

    def of_file(self, path: str) -> Reading:
        return self._read(lambda usage: usage.of_file(path), option=False)

    def of_code(self, change: Change) -> Reading:
        if change.texts:
            before, after = change.texts
            if before == after:
                return Reading(remark="the change is in text that was not kept")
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
        (a, a_whole), (b, b_whole) = self._sides
        if not a or not b or any(path and path not in side.program.paths for path, side in ((before, a), (after, b))):
            return Reading()
        gone, new = changed_units(a.program.live_in(before or ""), b.program.live_in(after or ""))
        if not gone and not new:
            return Reading("idle", "only logging or unused code changed", certain=a_whole and b_whole)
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

"""The facts that differ between two runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from reprotrack.diff.ranking.contents import KeyChange, changed_keys, changed_lines, decode, read_keys
from reprotrack.facts.table import Kind, describe
from reprotrack.results.comparison import Suspect
from reprotrack.schema.facts import Fact
from reprotrack.schema.files import SHARED_FILES
from reprotrack.schema.record import Record

_SHOWN_KEYS = 200


def value_at(fact: Fact | None, step: int) -> str | None:
    if fact is None:
        return None
    current = next((value for since, value in reversed(fact.changes) if since <= step), fact.value)
    return f"unknown: {fact.unknown}" if current is None else current


@dataclass(frozen=True, eq=False)
class Change:
    id: str
    records: tuple[Record, Record]
    since: int  # the first step at which the values differ

    @property
    def facts(self) -> tuple[Fact | None, Fact | None]:
        return self.records[0].facts.get(self.id), self.records[1].facts.get(self.id)

    @property
    def one_sided(self) -> bool:
        return None in self.facts

    @cached_property
    def base_id(self) -> str:
        """Without the "@KEY" of another rank's fact."""
        name, at, key = self.id.rpartition("@")
        return name if at and any(key in record.traces for record in self.records) else self.id

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def name(self) -> str:
        return self.base_id.partition(".")[2]

    @cached_property
    def kind(self) -> Kind:
        return describe(self.base_id, *self.facts)

    @cached_property
    def values(self) -> tuple[str | None, str | None]:
        return value_at(self.facts[0], self.since), value_at(self.facts[1], self.since)

    @cached_property
    def texts(self) -> tuple[str, str] | None:
        """The content of both sides' file."""
        kept = [fact and record.kept_file(fact) for record, fact in zip(self.records, self.facts, strict=True)]
        a, b = (decode(content) if isinstance(content, bytes) else None for content in kept)
        return None if a is None or b is None else (a, b)

    @property
    def quotable(self) -> bool:
        """Data files stay on their machine, so their content stays out of reports."""
        return all(fact and fact.detail.get("kept", "").startswith(f"{SHARED_FILES}/") for fact in self.facts)

    @cached_property
    def tables(self) -> tuple[dict[tuple[str, ...], str], ...]:
        """Both sides of a config file, parsed; empty if either cannot be."""
        if self.family != "file" or not self.quotable or not self.texts:
            return ()
        a, b = (read_keys(self.name, text) for text in self.texts)
        return (a, b) if a and b else ()

    @cached_property
    def keys(self) -> tuple[KeyChange, ...]:
        return changed_keys(*self.tables) if self.tables else ()

    def suspect(self, reason: str, score: float = 0.0, echo_of: str | None = None) -> Suspect:
        keys = tuple((".".join(key), a, b) for key, a, b in self.keys[:_SHOWN_KEYS])
        lines = changed_lines(*self.texts) if self.quotable and self.texts else ()
        return Suspect(self.id, self.kind.category, *self.values, reason, score, echo_of, keys, lines)


def find_changes(baseline: Record, candidate: Record) -> Iterator[Change]:
    for name in sorted(baseline.facts.keys() | candidate.facts.keys()):
        a, b = baseline.facts.get(name), candidate.facts.get(name)
        if a and b and (a.value, a.changes) == (b.value, b.changes):
            continue
        steps = sorted({0, *(step for fact in (a, b) if fact for step, _ in fact.changes)})
        since = next((step for step in steps if value_at(a, step) != value_at(b, step)), None)
        if since is not None:
            yield Change(name, (baseline, candidate), since)

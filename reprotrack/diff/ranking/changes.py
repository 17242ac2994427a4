"""The facts that differ between two runs."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

from reprotrack.diff.ranking.comparable import comparable_facts
from reprotrack.diff.ranking.contents import FileEdit, KeyChange
from reprotrack.diff.ranking.roles import roles_in
from reprotrack.facts.table import Kind, Role, describe, is_listed_variable
from reprotrack.schema.facts import Fact
from reprotrack.schema.files import SHARED_FILES
from reprotrack.schema.record import Record

LISTED_KEYS = 200  # of one config file

WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,3})?(?![\w.])")
_SEARCHED_LENGTH = 2_000  # of a value, for numbers


@dataclass(frozen=True, eq=False)
class FactChange:
    """A fact that differs, or one changed key of a config file that does. Pairs are (baseline, candidate)."""

    id: str  # may end in "@KEY", where a rank disagrees with the first one
    family: str  # "arg" of arg.lr
    name: str  # "lr" of arg.lr, without the rank
    kind: Kind
    values: tuple[str | None, str | None]  # at the step `since`; None where a run has no such fact
    since: int = 0  # the first step at which the values differ
    unknown: bool = False  # a run could not read it
    edit: FileEdit | None = None

    @property
    def plain_id(self) -> str:
        return f"{self.family}.{self.name}"

    @property
    def is_weights_file(self) -> bool:
        return self.family == "file" and self.name.lower().endswith(WEIGHTS_SUFFIXES)

    @property
    def named_by_user(self) -> bool:
        if self.family == "env":
            return not is_listed_variable(self.name)
        return self.family in ("arg", "config", "launcher", "module", "code", "file")

    @cached_property
    def roles(self) -> Role:
        """Those in the table of facts, and those that the user's name for it suggests."""
        roles = self.kind.roles
        if self.family in ("code", "file"):
            roles |= roles_in(PurePath(self.name).parent.name) | roles_in(PurePath(self.name).stem)
        elif self.named_by_user:
            roles |= roles_in(self.name)
        if self.family == "file" and self.kind.category == "data":
            roles |= Role.DATA
        if self.is_weights_file:
            roles |= Role.INIT
        if roles != Role.LENGTH:
            roles &= ~Role.LENGTH  # `warmup_steps` and `log_steps` are not the length of the run
        return roles

    @cached_property
    def numbers(self) -> tuple[list[float], list[float]]:
        """Those written in each value. The value of a file is a hash, and has none."""
        if self.family in ("code", "file", "edited", "modified"):
            return [], []
        return _numbers_in(self.values[0]), _numbers_in(self.values[1])

    @cached_property
    def changed_numbers(self) -> list[tuple[float, float]]:
        """From "(0.9, 0.999)" to "(0.9, 0.95)" that is [(0.999, 0.95)]."""
        before, after = self.numbers
        if len(before) != len(after):
            return []
        return [(old, new) for old, new in zip(before, after, strict=True) if old != new]

    @cached_property
    def keys(self) -> tuple[FactChange, ...]:
        """The changed keys of a config file, each as if it were an option."""
        if not self.edit:
            return ()
        return tuple(map(self._as_option, self.edit.changed_keys[:LISTED_KEYS]))

    def _as_option(self, changed: KeyChange) -> FactChange:
        kind = describe(f"config.{changed.key}")
        # No key is harmless by its name: `name` is a label on a command line, but may choose the model in model.yaml.
        kind = replace(kind, prior=min(kind.prior, self.kind.prior), harmless=False)
        if not kind.roles and not roles_in(changed.key):
            kind = replace(kind, roles=self.roles)
        return FactChange(self.id, "config", changed.key, kind, (changed.baseline, changed.candidate))


def find_changes(baseline: Record, candidate: Record) -> list[FactChange]:
    """In order of their ids."""
    changes = []
    for fact_id, old, new in comparable_facts(baseline, candidate):
        since = _first_differing_step(old, new)
        if since is None:
            continue
        plain_id = _without_rank(fact_id, baseline, candidate)
        family, _, name = plain_id.partition(".")
        changes.append(
            FactChange(
                fact_id,
                family,
                name,
                describe(plain_id, old, new),
                values=(_value_at(old, since), _value_at(new, since)),
                since=since,
                unknown=any(fact and fact.value is None for fact in (old, new)),
                edit=_edit(fact_id, name, baseline, candidate),
            )
        )
    return changes


def _first_differing_step(old: Fact | None, new: Fact | None) -> int | None:
    if old is None or new is None:
        return 0
    if (old.value, old.changes) == (new.value, new.changes):
        return None
    steps = {0, *(step for step, _ in old.changes + new.changes)}
    return min((step for step in steps if _value_at(old, step) != _value_at(new, step)), default=None)


def _value_at(fact: Fact | None, step: int) -> str | None:
    if fact is None:
        return None
    for since, value in reversed(fact.changes):
        if since <= step:
            return value
    if fact.value is None:
        return f"unknown: {fact.unknown}"
    return fact.value


def _without_rank(fact_id: str, baseline: Record, candidate: Record) -> str:
    plain_id, at, key = fact_id.rpartition("@")
    if at and (key in baseline.traces or key in candidate.traces):
        return plain_id
    return fact_id


def _edit(fact_id: str, path: str, baseline: Record, candidate: Record) -> FileEdit | None:
    old, new = baseline.facts.get(fact_id), candidate.facts.get(fact_id)
    if old is None or new is None:
        return None
    before, after = baseline.kept_file(old), candidate.kept_file(new)
    if before is None or after is None or before == after:  # equal copies differ only where text was hidden
        return None
    quotable = all(fact.detail["kept"].startswith(f"{SHARED_FILES}/") for fact in (old, new))
    return FileEdit(path, before, after, quotable)


def _numbers_in(value: str | None) -> list[float]:
    return [float(text) for text in _NUMBER.findall((value or "")[:_SEARCHED_LENGTH])]

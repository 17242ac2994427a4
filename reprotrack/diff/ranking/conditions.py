"""The conditions on a changed fact that the table in `rules` is made of."""

from __future__ import annotations

from collections.abc import Callable
from math import isclose

from reprotrack.diff.ranking.changes import FactChange
from reprotrack.diff.ranking.comparable import OTHER_HIDDEN_TEXT
from reprotrack.diff.ranking.evidence import Evidence
from reprotrack.diff.ranking.roles import words_in
from reprotrack.facts.table import Role
from reprotrack.schema.record import Record

Condition = Callable[[FactChange, Evidence], bool]

_ACTS_AT_ONCE = Role.SEED | Role.INIT | Role.MODEL | Role.LOSS | Role.OPTIMIZER | Role.KERNEL | Role.DTYPE
# A number under such a name counts something other than steps.
_SIZE_WORDS = frozenset({"size", "batch", "dim", "width", "len", "length", "layers", "heads", "workers", "threads"})
_DTYPE_SPELLINGS = {
    "float64": ("64", "double"),
    "float32": ("32",),
    "float16": ("16", "half"),
    "bfloat16": ("16",),
}
_CLOSE = 1e-6  # relative; a rate may have passed through float32


# What the fact is


def about(roles: Role, unless: Role = Role.UNKNOWN) -> Condition:
    """The fact has one of these roles. `unless` keeps two rules for one symptom from both applying."""
    return lambda change, evidence: bool(change.roles & roles) and not change.roles & unless


def for_device(device: str) -> Condition:
    return lambda change, evidence: change.kind.device == device


def has_no_role(change: FactChange, evidence: Evidence) -> bool:
    return not change.roles


def is_harmless(change: FactChange, evidence: Evidence) -> bool:
    return change.kind.harmless


def is_unknown(change: FactChange, evidence: Evidence) -> bool:
    return change.unknown


def sets_threads(change: FactChange, evidence: Evidence) -> bool:
    return "thread" in change.plain_id.lower()


def flushes_subnormals(change: FactChange, evidence: Evidence) -> bool:
    return "denormal" in change.plain_id.lower()


def misses_the_layers(change: FactChange, evidence: Evidence) -> bool:
    if not change.kind.layers or evidence.layers is None:
        return False
    return not any(word in evidence.layers for word in change.kind.layers)


def shows_no_effect(change: FactChange, evidence: Evidence) -> bool:
    """It acts through other facts, as OMP_NUM_THREADS does through threads.torch, and those are equal."""
    if not change.kind.acts_through:
        return False
    before, after = (_values_under(change.kind.acts_through, record) for record in evidence.records)
    return bool(before) and before == after


def _values_under(prefix: str, record: Record) -> dict[str, object]:
    return {name: (fact.value, fact.changes) for name, fact in record.facts.items() if name.startswith(prefix)}


def comes_with_a_restart(change: FactChange, evidence: Evidence) -> bool:
    """A restart that restores everything has this difference too."""
    before, after = change.values
    if change.family == "resume":
        return after == "restored"
    if change.is_weights_file or change.family == "package":
        return before is None  # the checkpoint, and what loading it imports
    if change.plain_id == "import.order":
        return change.kind.echo
    # The first learning rate is read at another step of the schedule.
    return change.plain_id.startswith("observed.optimizer.") and change.name.endswith(".lr")


# What changed in a file


def only_comments(change: FactChange, evidence: Evidence) -> bool:
    return change.family in ("code", "edited") and change.edit is not None and change.edit.same_python()


def only_docstrings(change: FactChange, evidence: Evidence) -> bool:
    """This folds nothing, since a program can read its docstrings: docopt takes its defaults from one."""
    return change.family == "code" and change.edit is not None and change.edit.same_python(ignoring_docstrings=True)


def same_keys_and_values(change: FactChange, evidence: Evidence) -> bool:
    return change.edit is not None and change.edit.same_config


def only_hidden_text(change: FactChange, evidence: Evidence) -> bool:
    """In a source or a config that is usually a secret, whereas in a corpus it is usually data."""
    return change.kind.category != "data" and (change.values[1] or "").endswith(OTHER_HIDDEN_TEXT)


def may_be_a_cache(change: FactChange, evidence: Evidence) -> bool:
    """It is data, or one run alone read it, while a data file differs that was only looked up."""
    if not evidence.changed_unopened or change.id in evidence.changed_unopened:
        return False
    if None in change.values:
        return change.family in ("file", "listing")
    return change.family == "file" and change.kind.category == "data"


def repeats_the_files_fact(change: FactChange, evidence: Evidence) -> bool:
    """A file's time adds nothing where its samples differ too."""
    if change.family != "modified":
        return False
    before, after = (record.facts.get(f"file.{change.name}") for record in evidence.records)
    return before is not None and after is not None and before.value != after.value


# When it changed


def differs_too_late(change: FactChange, evidence: Evidence) -> bool:
    # Settings are read once a step, so one that is made in mid-step is seen in the next.
    return change.since > evidence.first.step + 1


def changed_at_the_step(change: FactChange, evidence: Evidence) -> bool:
    return change.since > 0 and change.since - evidence.first.step in (0, 1)


def acts_at_once(change: FactChange, evidence: Evidence) -> bool:
    """It differed from the start, and all its roles show in the first steps."""
    return change.since == 0 and bool(change.roles) and change.roles in _ACTS_AT_ONCE


# Whether its values turn up in the traces


def holds_the_rates(change: FactChange, evidence: Evidence) -> bool:
    rate = evidence.rate
    if rate is None:
        return False
    return any(
        isclose(old, rate.baseline, rel_tol=_CLOSE) and isclose(new, rate.candidate, rel_tol=_CLOSE)
        for old, new in change.changed_numbers
    )


def scales_like_the_rates(change: FactChange, evidence: Evidence) -> bool:
    if evidence.rate is None or holds_the_rates(change, evidence):
        return False
    return _scales_like(change, evidence.rate.baseline, evidence.rate.candidate)


def names_the_dtypes(change: FactChange, evidence: Evidence) -> bool:
    if change.family in ("code", "file", "edited", "modified"):  # their values are hashes and times
        return False
    forms = (evidence.first.baseline_form, evidence.first.candidate_form)
    for value, form in zip(change.values, forms, strict=True):
        spellings = _DTYPE_SPELLINGS.get(form.dtype, (form.dtype,))
        if not any(spelling in (value or "") for spelling in spellings):
            return False
    return True


def holds_the_sizes(change: FactChange, evidence: Evidence) -> bool:
    return any(sizes in change.changed_numbers for sizes in _changed_sizes(evidence))


def scales_like_the_sizes(change: FactChange, evidence: Evidence) -> bool:
    if holds_the_sizes(change, evidence):
        return False
    return any(_scales_like(change, *sizes) for sizes in _changed_sizes(evidence))


def holds_the_step(change: FactChange, evidence: Evidence) -> bool:
    return _as_step(change) == evidence.first.step


def holds_a_step_nearby(change: FactChange, evidence: Evidence) -> bool:
    """Scripts count steps from 0 or from 1, and act before a step or after it."""
    return _as_step(change) in (evidence.first.step - 1, evidence.first.step + 1)


def _scales_like(change: FactChange, before: float, after: float) -> bool:
    """By the same factor or by its inverse: a rate grows with a multiplier, and falls with the length of a warm-up."""
    if not before or not after:
        return False
    factors = [new / old for old, new in change.changed_numbers if old]
    return any(
        isclose(factor, after / before, rel_tol=_CLOSE) or isclose(factor, before / after, rel_tol=_CLOSE)
        for factor in factors
    )


def _changed_sizes(evidence: Evidence) -> list[tuple[int, int]]:
    sizes = zip(evidence.first.baseline_form.shape, evidence.first.candidate_form.shape, strict=False)
    return [(old, new) for old, new in sizes if old != new]


def _as_step(change: FactChange) -> float | None:
    """The step at which it would first act if its numbers were steps: the least that one run alone has."""
    if not change.named_by_user or Role.SEED in change.roles or words_in(change.name) & _SIZE_WORDS:
        return None
    before, after = change.numbers
    return min((number for number in set(before) ^ set(after) if number > 0), default=None)

"""One difference between the runs that a trial can undo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.trials.recipe import Recipe


class Depth(IntEnum):
    """A knob is tried only once those of every lower depth, all together, were not enough."""

    ROOT = 0  # what a user changes: an argument, a variable, a file's content, the interpreter
    PRESENCE = 1  # a file that one run alone read; usually a root named it
    FORCED = 2  # a setting, a config key or the import order, set against the script's will


@dataclass(frozen=True)
class Knob:
    id: str
    depth: Depth
    turn: Callable[[Recipe], Recipe]  # to the baseline's value
    fix: str
    reads_back: Callable[[Record], bool] | None = None  # where `has_fact` is not the test


def has_fact(trial: Record, fact_id: str, wanted: Fact | None) -> bool:
    """Whether a trial's own record shows the fact, as far as the trial went."""
    found = trial.facts.get(fact_id)
    if found is None or wanted is None:
        return found is wanted
    ours, theirs = ([change for change in fact.changes if change[0] < trial.steps] for fact in (found, wanted))
    return found.value == wanted.value and ours == theirs[: len(ours)]

"""Places within a run, in the order in which the run gets to them."""

from __future__ import annotations

import sys
from typing import Literal, NamedTuple

_STEP_END = sys.maxsize
# What has no place in time follows the digests of the last step, in the order in which `compare` looks at it.
SIDE_ORDERS = 1 << 40
FILE_ORDERS = 2 << 40


class Position(NamedTuple):
    """One digest of a run. A later one compares as greater."""

    step: int
    order: int  # among the digests of that step

    @classmethod
    def start_of(cls, step: int) -> Position:
        return cls(step, 0)

    @classmethod
    def end_of(cls, step: int) -> Position:
        """After every digest of the step, however many it has."""
        return cls(step, _STEP_END)

    @property
    def is_within_a_step(self) -> bool:
        return self.order < SIDE_ORDERS

    def just_before(self) -> Position:
        if self.order == 0:
            return Position.end_of(self.step - 1)
        return Position(self.step, self.order - 1)

    def just_after(self) -> Position:
        if self.order == _STEP_END:
            return Position.start_of(self.step + 1)
        return Position(self.step, self.order + 1)


class Reach(NamedTuple):
    """How far a trial followed a run: the first position at which it is not known to be equal, and why."""

    position: Position
    # "stopped": it was equal for as long as it was meant to run. "crashed": it ended sooner, with or without an error.
    end: Literal["stopped", "diverged", "crashed"]

    @property
    def crashed(self) -> bool:
        return self.end == "crashed"

    def passes(self, goal: Position) -> bool:
        return self.position > goal


NOWHERE = Reach(Position.start_of(0), "crashed")

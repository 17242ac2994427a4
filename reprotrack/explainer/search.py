"""Finds the fewest knobs that make a rerun reproduce a reference run. It starts no process: an Oracle does.

Invariants:
- A set is only returned as complete after a trial with exactly that set matched up to the horizon.
- Each knob that the search added has a trial, without it alone, that did not match.
- Knobs of an earlier tier are preferred, so a root is found before its echo.

One cause costs one trial when it is ranked first, and at most log2(n) + 2, rounded up, among n knobs otherwise.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

Knobs = frozenset[str]
Position = tuple[int, int]  # the step, and the place within it


class Reach(NamedTuple):
    """The first position at which a trial is not known to equal the reference, and why."""

    position: Position
    end: Literal["stopped", "diverged", "crashed"]


class Tier(NamedTuple):
    knobs: Sequence[str]  # most likely first
    likely: bool = True  # if not, one trial of the whole tier comes before any halving


class Oracle(Protocol):
    @property
    def horizon(self) -> Position:
        """The last position that must match."""

    def trial(self, knobs: Knobs, goal: Position) -> Reach:
        """Reruns with these knobs turned, at least until `goal` is decided."""

    def doubt(self, knobs: Knobs, position: Position) -> None:
        """Repeats a trial that diverged at `position`. If it disagrees with itself, the horizon moves before that."""

    def tiers(self, found: Knobs) -> Iterable[Tier]:
        """Read lazily: a tier may depend on the trials of those before it."""


@dataclass(frozen=True)
class Finding:
    knobs: Knobs
    complete: bool
    without: dict[str, Reach]  # for each added knob, the trial that lacked it alone

    @property
    def companions(self) -> Knobs:
        """Knobs shown only to keep the script from crashing, such as an option that the other source file rejects."""
        return frozenset(knob for knob, reach in self.without.items() if reach.end == "crashed")


class Search:
    """`found` and `breaking` stay readable when an oracle raises, for a partial answer."""

    def __init__(self, oracle: Oracle, known: dict[Knobs, Reach] | None = None) -> None:
        self._oracle = oracle
        self.known = dict(known or {})
        self.found: Knobs = frozenset()
        self.breaking: list[str] = []  # knobs that crash the script here, and were set aside

    def run(self, start: Knobs = frozenset()) -> Finding:
        """Adds knobs to `start`, one divergence at a time."""
        oracle = self._oracle
        self.found = start
        while not self._passes(self.found, oracle.horizon):
            reach = self.known[self.found]
            if self.found and reach.end == "diverged":
                oracle.doubt(self.found, reach.position)
                if reach.position > oracle.horizon:
                    break
            added = self._remove_divergence(reach.position)
            if added is None:
                return Finding(self.found, False, {})
            self.found |= added
        return self._prune(start)

    def _passes(self, knobs: Knobs, goal: Position, *, go_on: bool = False) -> bool:
        """With `go_on` a matching trial runs to the horizon, which saves the trial that would confirm it."""
        reach = self.known.get(knobs)
        if reach is None or (reach.end == "stopped" and reach.position <= goal):
            reach = self.known[knobs] = self._oracle.trial(knobs, self._oracle.horizon if go_on else goal)
        return reach.position > goal

    def _remove_divergence(self, goal: Position) -> Knobs | None:
        failed: list[str] = []
        for tier in self._oracle.tiers(self.found):
            knobs = [knob for knob in tier.knobs if knob not in self.found and knob not in self.breaking]
            while knobs:
                everything = self.found.union(failed, knobs)
                if tier.likely or self._passes(everything, goal, go_on=len(failed + knobs) == 1):
                    if self._passes(self.found | {knobs[0]}, goal, go_on=True):
                        return frozenset(knobs[:1])
                    if needed := self._needed(self.found, failed + knobs, len(failed) or 1, goal):
                        return needed
                if self.known[everything].end != "crashed" or self.known[self.found].end == "crashed":
                    break
                self.breaking.append(knobs.pop(self._first_breaking(self.found.union(failed), knobs, goal)))
            failed += knobs
        return None

    def _needed(self, kept: Knobs, pool: list[str], low: int, goal: Position) -> Knobs | None:
        """Halves for the shortest prefix of `pool` that passes. Those of up to `low` knobs are known to fail.

        The whole pool is taken to pass, and tried only when nothing smaller did.
        """
        high = len(pool)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._passes(kept.union(pool[:middle]), goal) else (middle, high)
        last = frozenset(pool[high - 1 : high])
        if self._passes(kept | last, goal, go_on=True):
            return last
        if not self._passes(kept.union(pool[:high]), goal, go_on=high == 2):
            return None
        others = self._needed(kept | last, pool[: high - 1], 0, goal)
        return others and last | others

    def _first_breaking(self, kept: Knobs, pool: list[str], goal: Position) -> int:
        low, high = 0, len(pool)
        while high - low > 1:
            middle = (low + high) // 2
            knobs = kept.union(pool[:middle])
            crashed = not self._passes(knobs, goal) and self.known[knobs].end == "crashed"
            low, high = (low, middle) if crashed else (middle, high)
        return high - 1

    def _prune(self, start: Knobs) -> Finding:
        """A knob found for a later divergence can make an earlier one needless."""
        while True:
            added = sorted(self.found - start)
            needless = next((knob for knob in added if self._passes(self.found - {knob}, self._oracle.horizon)), None)
            if needless is None:
                return Finding(self.found, True, {knob: self.known[self.found - {knob}] for knob in added})
            self.found -= {needless}

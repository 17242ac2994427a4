"""Gives the digests of one run their positions, and measures how far a trial follows that run."""

from __future__ import annotations

from reprotrack.explainer.numbering import Numbering, name_at, name_of
from reprotrack.explainer.positions import NOWHERE, Position, Reach
from reprotrack.results.comparison import Divergence, Location
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import split_key


class Timeline:
    """The positions of `reference`, over the length that it has in common with `other`.

    Two runs can record other sites within a step, so an order means something in one run only: each of the two runs
    has a timeline of its own. Where one command ran several programs, the steps of each are counted on from those
    before it. The ranks of one program share their steps. After a restart, steps are still the baseline's.

    Invariants:
    - `first`, where the two runs part, is never after `end`.
    - Finding no difference is not enough for a trial to pass a position. It must also have got there, in every trace,
      and must still compute the tensor at which the runs part.
    """

    def __init__(self, reference: Record, other: Record, numbering: Numbering) -> None:
        self.reference = reference
        self.numbering = numbering
        self._other = other
        self._keys = [key for key in reference.traces if key in other.traces]
        self._one_program = not any(map(_process, [*reference.traces, *other.traces]))

        self._starts: dict[int, int] = {}  # the first step of each program
        steps = 0
        for process in sorted({_process(key) for key in self._keys}):
            self._starts[process] = steps
            steps += max(self._common_steps(key) for key in self._keys if _process(key) == process)

        self._parting = numbering.divergence(reference, other)
        self.first = self._position(self._parting) if self._parting else Position.start_of(0)
        self.end = Position.end_of(max(steps - 1, self.first.step))

    def stop_after(self, goal: Position, start: int) -> int | None:
        """Its own step after which a trial that begins at `start` can be stopped; None where it must run to its end."""
        longest = max(self._ended_steps(run, key) for run in (self.reference, self._other) for key in run.traces)
        if self._one_program and goal.step < longest:
            return max(0, goal.step - start)
        return None

    def seconds(self, goal: Position) -> float:
        """How long the slower of the two runs took to get there. After a restart, how long the restarted one took."""
        restart = self.numbering.restart
        runs = [run for run in (self.reference, self._other) if self.numbering.start_of(run) == restart]
        clocks = [trace.steps["seconds"] for run in runs for trace in run.traces.values() if len(trace.steps)]
        return max(float(clock[min(max(0, goal.step - restart), len(clock) - 1)]) for clock in clocks)

    def reach(self, trial: Record | None, goal: Position) -> Reach:
        """`goal` is how far the trial was meant to run."""
        if trial is None:
            return NOWHERE
        unreached = self._first_unreached(trial)
        difference = self._first_difference(trial, unreached)
        if difference is not None and difference <= unreached:
            return Reach(difference, "diverged")
        if unreached > goal:
            return Reach(unreached, "stopped")
        return Reach(unreached, "crashed")

    def locate(self, at: Location, within: Record) -> Position:
        """For a site of another record: its own position, or the one after the last site that both have before it."""
        step = self._start(at.trace) + at.step
        ours = self.numbering.entries(self.reference, at.trace, at.step) if at.trace in self.reference.traces else ()
        orders = {name_of(entry): order for order, entry in enumerate(ours)}
        wanted = name_at(at)
        if wanted in orders:
            return Position(step, orders[wanted])
        order = 0
        for name in map(name_of, self.numbering.entries(within, at.trace, at.step)):
            if name == wanted:
                break
            if name in orders:
                order = orders[name] + 1
        return Position(step, order)

    def _start(self, key: str) -> int:
        return self._starts.get(_process(key), 0)

    def _position(self, divergence: Divergence) -> Position:
        return Position(self._start(divergence.trace) + divergence.step, divergence.order)

    def _ended_steps(self, run: Record, key: str) -> int:
        return self.numbering.start_of(run) + run.traces[key].whole_steps

    def _common_steps(self, key: str) -> int:
        """What follows the last optimizer step is a step too, if both runs have it after equally many."""
        runs = self.reference, self._other
        ours, theirs = (self._ended_steps(run, key) for run in runs)
        if ours != theirs:
            return min(ours, theirs)
        return min(self.numbering.start_of(run) + len(run.traces[key].steps) for run in runs)

    def _first_difference(self, trial: Record, unreached: Position) -> Position | None:
        last_step = unreached.step if self._one_program else None
        differences = []
        if divergence := self.numbering.divergence(self.reference, trial, up_to_step=last_step):
            differences.append(self._position(divergence))
        if self._parting and unreached > self.first and self._lacks(trial, self._parting):
            differences.append(self.first)  # a tensor that is no longer computed has not become equal
        return min(differences, default=None)

    def _first_unreached(self, trial: Record) -> Position:
        by_trace = [self._first_unreached_in(key, trial) for key in self._keys]
        return min(filter(None, by_trace), default=self.end.just_after())

    def _first_unreached_in(self, key: str, trial: Record) -> Position | None:
        """None if the trial got through all of this trace."""
        start = self._start(key)
        if key not in trial.traces:
            return Position.start_of(start + self.numbering.restart)
        step = self._ended_steps(trial, key)  # the one that the trial did not finish
        if step >= self._common_steps(key) and start + step != self.first.step:
            return None
        entries = self.numbering.entries
        missing = {name_of(entry) for entry in entries(self._other, key, step) if entry.site.judged}
        missing -= {name_of(entry) for entry in entries(trial, key, step)}
        for order, entry in enumerate(entries(self.reference, key, step)):
            if name_of(entry) in missing:
                return Position(start + step, order)
        if step >= self._ended_steps(self.reference, key):
            return None
        return Position.start_of(start + step)

    def _lacks(self, trial: Record, at: Location) -> bool:
        entries = self.numbering.entries(self.reference, at.trace, at.step)
        site = next(entry.site for entry in entries if name_of(entry) == name_at(at))
        recorded = [entry.site for entry in self.numbering.entries(trial, at.trace, at.step)]
        if site.detail and not any(other.detail for other in recorded):
            return False  # the trial recorded no inner module in this step
        return all(other.identity != site.identity for other in recorded)


def _process(key: str) -> int:
    return split_key(key)[0]

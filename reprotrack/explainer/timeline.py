"""Gives the digests of one run their positions, and measures how far a trial follows that run."""

from __future__ import annotations

from reprotrack.diff.divergence import first_divergence
from reprotrack.explainer.positions import NOWHERE, Position, Reach
from reprotrack.results.comparison import Divergence, Location
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Entry, Trace
from reprotrack.schema.trace_format import ENDS_STEP, split_key

_Identity = tuple[object, ...]  # names the same digest of a step in any run


class Timeline:
    """The positions of `reference`, over the length that it has in common with `other`.

    Two runs can record other sites within a step, so an order means something in one run only: each of the two runs
    has a timeline of its own. Where one command ran several programs, the steps of each are counted on from those
    before it. The ranks of one program share their steps.

    Invariants:
    - `first`, where the two runs part, is never after `end`.
    - Finding no difference is not enough for a trial to pass a position. It must also have got there, in every trace,
      and must still compute the tensor at which the runs part.
    """

    def __init__(self, reference: Record, other: Record) -> None:
        self.reference = reference
        self._other = other
        self._keys = [key for key in reference.traces if key in other.traces]
        self._all_traces = [*reference.traces.values(), *other.traces.values()]
        self._one_program = all(trace.process == 0 for trace in self._all_traces)

        self._starts: dict[int, int] = {}  # the first step of each program
        steps = 0
        for process in sorted({_process(key) for key in self._keys}):
            self._starts[process] = steps
            steps += max(self._common_steps(key) for key in self._keys if _process(key) == process)

        self._parting = first_divergence(reference, other)
        self.first = self._position(self._parting) if self._parting else Position.start_of(0)
        self.end = Position.end_of(max(steps - 1, self.first.step))

    def stop_after(self, goal: Position) -> int | None:
        """The step after which a trial can be stopped; None where it must run to its own end."""
        longest = max(_ended_steps(trace) for trace in self._all_traces)
        if self._one_program and goal.step < longest:
            return goal.step
        return None

    def seconds(self, goal: Position) -> float:
        """How long the slower of the two runs took to get there."""
        clocks = [trace.steps["seconds"] for trace in self._all_traces if len(trace.steps)]
        return max(float(clock[min(goal.step, len(clock) - 1)]) for clock in clocks)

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
        orders: dict[_Identity, int] = {}
        if ours := self.reference.traces.get(at.trace):
            orders = {_identity(entry): order for order, entry in enumerate(ours.entries(at.step))}
        wanted = _identity_at(at)
        if wanted in orders:
            return Position(step, orders[wanted])
        order = 0
        for identity in map(_identity, within.traces[at.trace].entries(at.step)):
            if identity == wanted:
                break
            if identity in orders:
                order = orders[identity] + 1
        return Position(step, order)

    def _start(self, key: str) -> int:
        return self._starts.get(_process(key), 0)

    def _position(self, divergence: Divergence) -> Position:
        return Position(self._start(divergence.trace) + divergence.step, divergence.order)

    def _common_steps(self, key: str) -> int:
        """What follows the last optimizer step is a step too, if both runs have it after equally many."""
        ours, theirs = self.reference.traces[key], self._other.traces[key]
        if _ended_steps(ours) != _ended_steps(theirs):
            return min(_ended_steps(ours), _ended_steps(theirs))
        return min(len(ours.steps), len(theirs.steps))

    def _first_difference(self, trial: Record, unreached: Position) -> Position | None:
        last_step = unreached.step if self._one_program else None
        differences = []
        if divergence := first_divergence(self.reference, trial, up_to_step=last_step):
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
        trace = trial.traces.get(key)
        if trace is None:
            return Position.start_of(start)
        step = _ended_steps(trace)  # the one that the trial did not finish
        if step >= self._common_steps(key) and start + step != self.first.step:
            return None
        missing = {_identity(entry) for entry in self._other.traces[key].entries(step) if entry.site.judged}
        missing -= {_identity(entry) for entry in trace.entries(step)}
        ours = self.reference.traces[key]
        for order, entry in enumerate(ours.entries(step)):
            if _identity(entry) in missing:
                return Position(start + step, order)
        if step >= _ended_steps(ours):
            return None
        return Position.start_of(start + step)

    def _lacks(self, trial: Record, at: Location) -> bool:
        entries = self.reference.traces[at.trace].entries(at.step)
        site = next(entry.site for entry in entries if _identity(entry) == _identity_at(at))
        recorded = [entry.site for entry in trial.traces[at.trace].entries(at.step)]
        if site.detail and not any(other.detail for other in recorded):
            return False  # the trial recorded no inner module in this step
        return all(other.identity != site.identity for other in recorded)


def _process(key: str) -> int:
    return split_key(key)[0]


def _ended_steps(trace: Trace) -> int:
    return int((trace.steps["flags"] & ENDS_STEP).sum())


def _identity(entry: Entry) -> _Identity:
    return (*entry.site.identity, entry.call)


def _identity_at(at: Location) -> _Identity:
    return at.phase, at.site, at.path, at.no_grad, at.call

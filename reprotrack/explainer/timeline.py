"""Positions within one run, and how far a trial follows it."""

from __future__ import annotations

import sys

from reprotrack.diff.divergence import first_divergence
from reprotrack.explainer.search import Position, Reach
from reprotrack.results.comparison import Divergence, Location
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Entry, Trace
from reprotrack.schema.trace_format import ENDS_STEP, split_key

STEP_END = sys.maxsize


def just_before(position: Position) -> Position:
    step, order = position
    return (step, order - 1) if order else (step - 1, STEP_END)


def _ended(trace: Trace) -> int:
    return int((trace.steps["flags"] & ENDS_STEP).sum())


def _key(entry: Entry) -> tuple[object, ...]:
    return (*entry.site.identity, entry.call)


def _key_at(at: Location) -> tuple[object, ...]:
    return at.phase, at.site, at.path, at.no_grad, at.call


class Timeline:
    """Of `reference`, over the length that it has in common with `other`.

    Where one command ran several programs, the steps of each are counted on from those before it.
    """

    def __init__(self, reference: Record, other: Record) -> None:
        self.reference, self._other = reference, other
        self._keys = [key for key in reference.traces if key in other.traces]
        lengths: dict[int, int] = {}
        for key in self._keys:
            process = split_key(key)[0]
            lengths[process] = max(lengths.get(process, 0), self._common_steps(key))
        self._starts = {process: sum(n for at, n in lengths.items() if at < process) for process in lengths}
        self._first = first_divergence(reference, other)
        self.first = self._position(self._first) if self._first else (0, 0)
        self.end: Position = (max(sum(lengths.values()) - 1, self.first[0]), STEP_END)

    @property
    def one_program(self) -> bool:
        return all(split_key(key)[0] == 0 for record in (self.reference, self._other) for key in record.traces)

    def stop_after(self, goal: Position) -> int | None:
        """None where a trial must run to its own end."""
        lengths = {_ended(trace) for record in (self.reference, self._other) for trace in record.traces.values()}
        return goal[0] if self.one_program and goal[0] < max(lengths) else None

    def seconds(self, goal: Position) -> float:
        """How long the slower of the two runs took to get there."""
        return max(
            float(trace.steps["seconds"][min(goal[0], len(trace.steps) - 1)])
            for record in (self.reference, self._other)
            for trace in record.traces.values()
            if len(trace.steps)
        )

    def reach(self, trial: Record | None, goal: Position) -> Reach:
        if trial is None:
            return Reach((0, 0), "crashed")
        covered = min((short for key in self._keys if (short := self._falls_short(key, trial))), default=None)
        covered = covered or (self.end[0] + 1, 0)
        found = first_divergence(self.reference, trial, up_to_step=covered[0] if self.one_program else None)
        differing = [self._position(found)] if found else []
        if self._first and covered > self.first and self._lacks(trial, self._first):
            differing.append(self.first)  # a tensor that is no longer computed has not become equal
        if differing and min(differing) <= covered:
            return Reach(min(differing), "diverged")
        return Reach(covered, "stopped" if covered > goal else "crashed")

    def locate(self, at: Location, within: Record) -> Position:
        """For a site of another record: its own position, or the one after the last site that both have before it."""
        start = self._starts.get(split_key(at.trace)[0], 0)
        ours = self.reference.traces.get(at.trace)
        orders = {_key(entry): order for order, entry in enumerate(ours.entries(at.step))} if ours else {}
        order = orders.get(_key_at(at))
        if order is None:
            order = 0
            for entry in within.traces[at.trace].entries(at.step):
                if _key(entry) == _key_at(at):
                    break
                order = orders.get(_key(entry), order - 1) + 1
        return start + at.step, order

    def _position(self, found: Divergence) -> Position:
        return self._starts.get(split_key(found.trace)[0], 0) + found.step, found.order

    def _common_steps(self, key: str) -> int:
        """What follows the last optimizer step is a step too, if both runs have it after equally many."""
        ours, theirs = self.reference.traces[key], self._other.traces[key]
        if _ended(ours) != _ended(theirs):
            return min(_ended(ours), _ended(theirs))
        return min(len(ours.steps), len(theirs.steps))

    def _falls_short(self, key: str, trial: Record) -> Position | None:
        """The first position of one trace that the trial did not get to."""
        start, trace = self._starts[split_key(key)[0]], trial.traces.get(key)
        if trace is None:
            return start, 0
        step, ours = _ended(trace), self.reference.traces[key]
        if step >= self._common_steps(key) and start + step != self.first[0]:
            return None
        wanted = {_key(entry) for entry in self._other.traces[key].entries(step) if entry.site.judged}
        wanted -= {_key(entry) for entry in trace.entries(step)}
        missing = (order for order, entry in enumerate(ours.entries(step)) if _key(entry) in wanted)
        order = next(missing, None)
        if order is None and step >= _ended(ours):
            return None
        return start + step, order or 0

    def _lacks(self, trial: Record, at: Location) -> bool:
        entries = list(trial.traces[at.trace].entries(at.step))
        detailed = any(entry.site.detail for entry in entries)
        ours = next(entry for entry in self.reference.traces[at.trace].entries(at.step) if _key(entry) == _key_at(at))
        return (detailed or not ours.site.detail) and not any(
            entry.site.identity == ours.site.identity for entry in entries
        )

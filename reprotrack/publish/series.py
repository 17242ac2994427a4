"""A record's steps as MLflow metrics. The points depend on the record alone, so logging them again adds nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.growth import Growth
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Trace
from reprotrack.schema.trace_format import ENDS_STEP, HAS_LOSS
from reprotrack.store import keys
from reprotrack.store.tracking import Point

EVERY_STEP_UNTIL = 2000
POINTS_PER_DOUBLING = 500  # from then on
MARKED_CHANGES = 200  # steps at which a divergence begins or ends are logged too, up to this many
_HASH_BITS = 48  # a metric is a double, and the UI shows this many in full


def is_sampled(steps: np.ndarray) -> np.ndarray:
    doublings = np.floor(np.log2(np.maximum(steps // EVERY_STEP_UNTIL, 1))).astype(np.int64)
    return (steps < EVERY_STEP_UNTIL) | (steps % ((EVERY_STEP_UNTIL // POINTS_PER_DOUBLING) << doublings) == 0)


def _settled(trace: Trace, final: bool) -> int:
    """The number of steps that will not change any more."""
    count = len(trace.steps)
    return count - 1 if count and not final and not trace.steps["flags"][-1] & ENDS_STEP else count


class _Series:
    def __init__(self, record: Record, key: str) -> None:
        self._trace = record.traces[key]
        self._started = record.info.started
        self._suffix = "" if key == "0" else f"/{key}"
        self._next = 0

    def _point(self, key: str, value: float, step: int) -> Point:
        moment = int((self._started + float(self._trace.steps["seconds"][step])) * 1000)
        return Point(key + self._suffix, float(value), moment, step)


class Outputs(_Series):
    """The loss and the hash of each step."""

    def __init__(self, record: Record, key: str, loss_key: str) -> None:
        super().__init__(record, key)
        self._loss_key = loss_key

    def points(self, final: bool) -> Iterator[Point]:
        """Those not given before, in order of steps."""
        rows = self._trace.steps[: _settled(self._trace, final)]
        steps = np.arange(self._next, len(rows))
        wanted = steps[is_sampled(steps)]
        if final and len(rows):
            last = np.array([len(rows) - 1, *np.flatnonzero(rows["flags"] & HAS_LOSS)[-1:]])
            wanted = np.union1d(wanted, last[~is_sampled(last)])
        self._next = len(rows)
        for step in wanted.tolist():
            if rows["flags"][step] & HAS_LOSS:
                yield self._point(self._loss_key, rows["loss"][step], step)
            yield self._point(keys.STEP_HASH, int(rows["hash"][step]) >> (64 - _HASH_BITS), step)


class Deltas(_Series):
    """The distance from the baseline.

    MLflow's charts draw a few hundred points of a run, so a spike shows only in the two totals, which never fall.
    """

    def __init__(self, baseline: Record, record: Record, key: str) -> None:
        super().__init__(record, key)
        self._baseline = baseline.traces[key]
        self._baseline_is_final = baseline.info.status != "running"
        self._growth = Growth(TracePair(baseline, record, key))
        self._differs = False
        self._changes = self._differing = self._max_ulp = 0
        self._totals_step = -1

    def points(self, final: bool) -> Iterator[Point]:
        start = self._next
        end = self._next = min(_settled(self._trace, final), _settled(self._baseline, self._baseline_is_final))
        steps = np.arange(start, end)
        sampled = is_sampled(steps)
        ours, theirs = self._trace.steps[start:end], self._baseline.steps[start:end]
        unequal, same_coverage = ours["hash"] != theirs["hash"], ours["sites"] == theirs["sites"]
        loss_ulps, has_loss = self._growth.loss_ulps(start, end)
        for at, step in enumerate(steps.tolist()):
            was_differing = self._differs
            ulp: int | None = None
            if not unequal[at]:
                self._differs, ulp = False, 0
            elif sampled[at] or not (self._differs and same_coverage[at]):
                # Between the samples of a lasting divergence, unequal hashes are proof enough.
                found = next(self._growth.points(step, step + 1))
                self._differs, ulp = found.differs, found.max_ulp
            self._differing += self._differs
            self._max_ulp = max(self._max_ulp, ulp or 0, int(loss_ulps[at]))
            self._changes += self._differs != was_differing
            marked = self._differs != was_differing and self._changes <= MARKED_CHANGES
            if sampled[at] or marked:
                if ulp is not None:
                    yield self._point(keys.ULP, ulp, step)
                if has_loss[at]:
                    yield self._point(keys.LOSS_ULP, int(loss_ulps[at]), step)
                if marked or step < 100 or step % 10 == 0:
                    yield from self._totals(step)
        if final and self._totals_step < end - 1:
            yield from self._totals(end - 1)

    def _totals(self, step: int) -> Iterator[Point]:
        self._totals_step = step
        yield self._point(keys.MAX_ULP_SO_FAR, self._max_ulp, step)
        yield self._point(keys.DIFFERING_STEPS, self._differing, step)

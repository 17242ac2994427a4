"""A record's steps as MLflow metrics. The points depend on the record alone, so logging them again adds nothing."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.growth import Growth
from reprotrack.publish.target_run import TargetRun
from reprotrack.results.comparison import Comparison, GrowthPoint, LayerErrors
from reprotrack.schema.record import Record, in_common_format
from reprotrack.schema.trace import Trace
from reprotrack.schema.trace_format import HAS_LOSS
from reprotrack.store import keys
from reprotrack.store.client import Point
from reprotrack.store.notes import parse_note

EVERY_STEP_UNTIL = 2000
POINTS_PER_DOUBLING = 500  # from then on
MARKED_CHANGES = 200  # steps at which a divergence begins or ends are logged too, up to this many

_HASH_BITS = 48  # a metric is a double, and the UI shows this many in full
_CHARTED_PROGRAMS = 4  # a command that trains several times gets metrics for the first few
_POINTS_PER_BATCH = 5000  # the progress is noted after each full batch


class MetricLogger:
    """Logs a record's series to its run, and goes on from where an earlier upload stopped.

    A tag holds the step that each series has reached. It may lag behind, which does no harm: MLflow drops a point
    that it has already.
    """

    def __init__(self, target: TargetRun) -> None:
        self._target = target
        self._series: dict[str, OutputSeries | DistanceSeries] = {}  # by their names in the tag
        self._next_steps = parse_note(target.tags.get(keys.PROGRESS, "{}"), dict[str, int]) or {}

    def log(
        self, record: Record, baseline: Record | None, *, final: bool, comparison: Comparison | None = None
    ) -> None:
        """Covers rank 0, and the trace in which `comparison` found the first divergence."""
        rank_zero = [key for key, trace in record.traces.items() if trace.rank == 0][:_CHARTED_PROGRAMS]
        loss_key = keys.LOSS if self._target.is_ours else keys.PREFIX + keys.LOSS
        for key in rank_zero:
            if f"outputs {key}" not in self._series:
                self._series[f"outputs {key}"] = OutputSeries(record, key, loss_key)
        if baseline and self._settle_on(baseline):
            compared = list(rank_zero)
            if comparison and comparison.first_divergence:
                compared.append(comparison.first_divergence.trace)
            for key in compared:
                if key in record.traces and key in baseline.traces and f"deltas {key}" not in self._series:
                    self._series[f"deltas {key}"] = DistanceSeries(baseline, record, key)
            if final and comparison and comparison.layers:
                self._send("layers", layer_points(comparison.layers[0], record.info.started))
        for name, series in self._series.items():
            self._send(name, series.new_points(final))
        self._note_progress()

    def _settle_on(self, baseline: Record) -> bool:
        """A metric cannot be withdrawn, so a run's distances are all from the first baseline that it had."""
        if keys.CHARTED not in self._target.tags:
            self._target.set_tags({keys.CHARTED: baseline.info.id})
        return self._target.tags[keys.CHARTED] == baseline.info.id

    def _send(self, name: str, points: Iterator[Point]) -> None:
        first_step = self._next_steps.get(name, 0)
        missing = (point for point in points if point.step >= first_step)
        while batch := list(islice(missing, _POINTS_PER_BATCH)):
            self._target.store.log(self._target.run_id, points=batch)
            if len(batch) < _POINTS_PER_BATCH:
                self._next_steps[name] = batch[-1].step + 1
            else:
                self._next_steps[name] = batch[-1].step  # a full batch may end within a step
                self._note_progress()

    def _note_progress(self) -> None:
        if self._next_steps:
            self._target.set_tags({keys.PROGRESS: json.dumps(self._next_steps)})


def is_sampled(steps: np.ndarray) -> np.ndarray:
    """Which of these steps are logged: all early ones, then a stride that doubles whenever the step number does."""
    doublings = np.floor(np.log2(np.maximum(steps // EVERY_STEP_UNTIL, 1))).astype(np.int64)
    stride = (EVERY_STEP_UNTIL // POINTS_PER_DOUBLING) << doublings
    return (steps < EVERY_STEP_UNTIL) | (steps % stride == 0)


def layer_points(errors: LayerErrors, started: float) -> Iterator[Point]:
    """A site's place in the order of computation stands in for the step."""
    for number, (phase, _, error) in enumerate(errors.layers):
        if math.isfinite(error):
            yield Point(keys.ERROR_BY_LAYER + phase, error, int(started * 1000), number)


def _settled_steps(trace: Trace, final: bool) -> int:
    """The number of steps that will not change any more."""
    return trace.computing_steps if final else trace.whole_steps


class _TraceSeries:
    """`new_points` gives the points that it has not given before, in order of steps. The trace may grow in between."""

    def __init__(self, record: Record, key: str) -> None:
        self._trace = record.traces[key]
        self._started = record.info.started
        self._suffix = "" if key == "0" else f"/{key}"
        self._next_step = 0

    def _point(self, key: str, value: float, step: int) -> Point:
        timestamp = int((self._started + float(self._trace.steps["seconds"][step])) * 1000)
        return Point(key + self._suffix, float(value), timestamp, step)


class OutputSeries(_TraceSeries):
    """The loss and the hash of each step."""

    def __init__(self, record: Record, key: str, loss_key: str) -> None:
        super().__init__(record, key)
        self._loss_key = loss_key

    def new_points(self, final: bool) -> Iterator[Point]:
        rows = self._trace.steps[: _settled_steps(self._trace, final)]
        steps = np.arange(self._next_step, len(rows))
        self._next_step = len(rows)
        wanted = steps[is_sampled(steps)]
        if final and len(rows):
            last_with_loss = np.flatnonzero(rows["flags"] & HAS_LOSS)[-1:]
            last_steps = np.array([len(rows) - 1, *last_with_loss])
            wanted = np.union1d(wanted, last_steps[~is_sampled(last_steps)])
        for step in wanted.tolist():
            if rows["flags"][step] & HAS_LOSS:
                yield self._point(self._loss_key, rows["loss"][step], step)
            yield self._point(keys.STEP_HASH, int(rows["hash"][step]) >> (64 - _HASH_BITS), step)


class DistanceSeries(_TraceSeries):
    """The distance from the baseline, and two running totals: the largest distance, and the steps that differed.

    MLflow's charts draw a few hundred points of a run, so a spike shows only in the totals, which never fall. Every
    step counts towards them, whether it is logged or not.
    """

    def __init__(self, baseline: Record, record: Record, key: str) -> None:
        baseline, record = in_common_format(baseline, record)
        super().__init__(record, key)
        self._baseline = baseline.traces[key]
        self._baseline_is_final = baseline.info.status != "running"
        self._growth = Growth(TracePair(baseline, record, key))
        self._differs = False  # at the last step seen
        self._changes = 0  # how often that has flipped
        self._differing_steps = 0
        self._max_ulp = 0
        self._last_step_with_totals = -1

    def new_points(self, final: bool) -> Iterator[Point]:
        start = self._next_step
        end = min(_settled_steps(self._trace, final), _settled_steps(self._baseline, self._baseline_is_final))
        self._next_step = end
        sampled = is_sampled(np.arange(start, end))
        ours, theirs = self._trace.steps[start:end], self._baseline.steps[start:end]
        equal_hashes = ours["hash"] == theirs["hash"]
        same_sites = ours["sites"] == theirs["sites"]
        loss_ulps, has_loss = self._growth.loss_ulps(start, end)
        for index, step in enumerate(range(start, end)):
            ulp: int | None
            measured: GrowthPoint | None = None
            loss_ulp = int(loss_ulps[index]) if has_loss[index] else None
            if equal_hashes[index]:
                differs, ulp = False, 0
            elif self._differs and same_sites[index] and not sampled[index]:
                # Between the samples of a lasting divergence, unequal hashes are proof enough.
                differs, ulp = True, None
            else:
                measured = next(self._growth.points(step, step + 1))
                differs, ulp, loss_ulp = measured.differs, measured.max_ulp, measured.loss_ulp
            is_marked = self._count_step(differs, max(ulp or 0, loss_ulp or 0))
            if not sampled[index] and not is_marked:
                continue
            if ulp is not None:
                yield self._point(keys.ULP, ulp, step)
            if loss_ulp is not None:
                yield self._point(keys.LOSS_ULP, loss_ulp, step)
            if measured:
                yield from self._errors(measured)
            if is_marked or step < 100 or step % 10 == 0:
                yield from self._totals(step)
        if final and self._last_step_with_totals < end - 1:
            yield from self._totals(end - 1)

    def _errors(self, measured: GrowthPoint) -> Iterator[Point]:
        """Without zeros, so that they can be drawn on a log scale."""
        for name, error in measured.errors.items():
            if 0 < error < math.inf:
                yield self._point(keys.ERROR + name, error, measured.step)

    def _count_step(self, differs: bool, ulp: int) -> bool:
        """Returns whether the step is to be logged because a divergence begins or ends with it."""
        is_change = differs != self._differs
        self._differs = differs
        self._max_ulp = max(self._max_ulp, ulp)
        if differs:
            self._differing_steps += 1
        if is_change:
            self._changes += 1
        return is_change and self._changes <= MARKED_CHANGES

    def _totals(self, step: int) -> Iterator[Point]:
        self._last_step_with_totals = step
        yield self._point(keys.MAX_ULP_SO_FAR, self._max_ulp, step)
        yield self._point(keys.DIFFERING_STEPS, self._differing_steps, step)

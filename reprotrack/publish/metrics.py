"""A record's steps as MLflow metrics. The points depend on the record alone, so logging them again adds nothing."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.growth import Growth
from reprotrack.diff.resume import restart_step
from reprotrack.diff.sizes import or_none
from reprotrack.diff.thinning import one_of_each
from reprotrack.publish.target_run import TargetRun
from reprotrack.results.comparison import Comparison, GrowthPoint, LayerErrors
from reprotrack.schema.record import Record, in_common_format, open_record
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
_STEPS_AHEAD = 1000  # all of them are measured, after a step that was not expected to need it
_POINTS_PER_BATCH = 5000  # or as many as the store takes at once; the progress is noted after each full batch

_Figure = tuple[str, float, int]  # a key, its value, and the step


class MetricLogger:
    """Logs a record's series to its run, and goes on from where an earlier upload stopped.

    A tag holds the step that each series has reached. It may lag behind, which does no harm: MLflow drops a point
    that it has already.
    """

    def __init__(self, target: TargetRun) -> None:
        self._target = target
        self._outputs: dict[str, OutputSeries] = {}  # by their names in the tag
        self._distances: dict[str, DistanceSeries] = {}
        self._logged_before = parse_note(target.tags.get(keys.PROGRESS, "{}"), dict[str, int]) or {}
        self._next_steps = dict(self._logged_before)
        self._may_be_restart: bool | None = None

    def log_outputs(self, record: Record, *, final: bool) -> None:
        loss_key = keys.LOSS if self._target.is_ours else keys.PREFIX + keys.LOSS
        for key in _charted_traces(record):
            series = self._outputs.setdefault(f"outputs {key}", OutputSeries(key, loss_key))
            self._send(f"outputs {key}", series.new_points(record, final), final)
        self._note_progress()

    def follow_distances(self, baseline: Record, record: Record) -> None:
        """While the run trains. Whether it restarted from the baseline's checkpoint is known only at its end."""
        if self._may_be_restart is None and any(trace.whole_steps for trace in record.traces.values()):
            self._may_be_restart = restart_step(baseline, record) is not None
        if self._may_be_restart is False:
            self._log_distances(baseline, record, _charted_traces(record), {}, final=False)

    def complete_distances(self, baseline: Record, record: Record, comparison: Comparison | None) -> None:
        """Also covers the trace that diverged first. A restart has none, since its steps are not the baseline's."""
        if comparison and comparison.resume:
            return
        if baseline.info.status == "running":
            baseline = open_record(baseline.folder)
        traces = _charted_traces(record)
        measured = {}
        if comparison and comparison.first_divergence:
            traces.append(comparison.first_divergence.trace)
            if not (comparison.selection or comparison.baseline.incomplete or comparison.candidate.incomplete):
                measured = {traces[-1]: {point.step: point for point in comparison.growth}}
        self._log_distances(baseline, record, traces, measured, final=True)
        if comparison and comparison.layers and self._is_first(baseline.info.id):
            self._send("layers", layer_points(comparison.layers[0], record.info.started), final=True)
            self._note_progress()

    def has_distances(self, comparison: Comparison) -> bool:
        name = self._distances_name(comparison.baseline.id, "0")
        return self._next_steps.get(name, 0) >= comparison.steps_compared

    def _log_distances(
        self,
        baseline: Record,
        record: Record,
        traces: list[str],
        measured: Mapping[str, Mapping[int, GrowthPoint]],
        *,
        final: bool,
    ) -> None:
        """`measured` is what a comparison has found already, by trace and step."""
        if keys.CHARTED not in self._target.tags:
            self._target.set_tags({keys.CHARTED: baseline.info.id})
        label = keys.baseline_label(baseline.info.name, baseline.info.id)
        for key in traces:
            name = self._distances_name(baseline.info.id, key)
            series = self._distances.setdefault(name, DistanceSeries(key, label, self._is_first(baseline.info.id)))
            series.measured = measured.get(key, {})
            self._send(name, series.new_points(baseline, record, final), final)
        self._note_progress()

    def _is_first(self, baseline_id: str) -> bool:
        """A metric cannot be withdrawn, so the keys that name no baseline stay with the first that the run had."""
        return self._target.tags.get(keys.CHARTED) == baseline_id

    def _distances_name(self, baseline_id: str, key: str) -> str:
        if self._is_first(baseline_id):
            return f"deltas {key}"
        return f"deltas {key} {baseline_id[:8]}"

    def _send(self, name: str, points: Iterator[Point], final: bool) -> None:
        first_step = self._logged_before.get(name, 0)
        missing = (point for point in points if point.step >= first_step)
        last_step = None
        size = max(_POINTS_PER_BATCH, self._target.store.metrics_batch)
        while batch := list(islice(missing, size)):
            self._target.store.log(self._target.run_id, points=batch)
            # More may come for this step: the rest of a full batch, or the totals if it proves to be the run's last.
            last_step = self._next_steps[name] = batch[-1].step
            if len(batch) == size:
                self._note_progress()
        if final and last_step is not None:
            self._next_steps[name] = last_step + 1

    def _note_progress(self) -> None:
        if self._next_steps:
            self._target.set_tags({keys.PROGRESS: json.dumps(self._next_steps)})


def is_sampled(steps: np.ndarray) -> np.ndarray:
    """Which of these steps are logged: one of each stretch."""
    lengths = _stretch_lengths(steps)
    starts, firsts, stretches = np.unique(steps - steps % lengths, return_index=True, return_inverse=True)
    return steps == one_of_each(starts, lengths[firsts])[stretches]


def _stretch_lengths(steps: np.ndarray) -> np.ndarray:
    """An early step is a stretch of its own. Later, the length doubles whenever the step number does."""
    doublings = np.floor(np.log2(np.maximum(steps // EVERY_STEP_UNTIL, 1))).astype(np.int64)
    return np.where(steps < EVERY_STEP_UNTIL, 1, (EVERY_STEP_UNTIL // POINTS_PER_DOUBLING) << doublings)


def layer_points(errors: LayerErrors, started: float) -> Iterator[Point]:
    """A site's place in the order of computation stands in for the step."""
    for number, (phase, _, error) in enumerate(errors.layers):
        if math.isfinite(error):
            yield Point(keys.ERROR_BY_LAYER + phase, error, int(started * 1000), number)


def _charted_traces(record: Record) -> list[str]:
    return [key for key, trace in record.traces.items() if trace.rank == 0][:_CHARTED_PROGRAMS]


def _settled_steps(trace: Trace, final: bool) -> int:
    """The number of steps whose digests will not change any more."""
    return trace.computing_steps if final else trace.whole_steps


def _keeps_any(trace: Trace, step: int) -> bool:
    """Whether a tensor of this step, or its own sketch, is on disk."""
    digests, start = trace.digests(step)
    stop = start + len(digests)
    if trace.segments.have_bytes(np.arange(start, stop)).any():
        return True
    return any(trace.segments.sketch(position) is not None for position in range(start, stop))


def _can_be_measured(step: int, closed: list[Trace], growing: list[Trace]) -> bool:
    """Whether a step has the figures that it will have once both runs have ended.

    Kept tensors reach the disk later than their digests: in order, and those of one step together. They matter only
    where both runs have some.
    """
    if all(_keeps_any(trace, step) for trace in growing):
        return True
    return not all(_keeps_any(trace, step) for trace in closed)


class _StepsAhead:
    """Gives steps one by one, in order, and measures them many at a time.

    Which steps are wanted depends on what the earlier ones show. So it measures those that are expected, and after any
    other, all the possible ones for a while. Both arrays have an item for each step from `start` on.
    """

    def __init__(self, growth: Growth, start: int, possible: np.ndarray, expected: np.ndarray) -> None:
        self._growth = growth
        self._start = start
        self._possible = possible
        self._planned = possible & expected
        self._points = growth.points(start + np.flatnonzero(self._planned))

    def point(self, step: int) -> GrowthPoint:
        index = step - self._start
        if not self._planned[index]:
            self._planned[index : index + _STEPS_AHEAD] = self._possible[index : index + _STEPS_AHEAD]
            self._points = self._growth.points(step + np.flatnonzero(self._planned[index:]))
        return next(point for point in self._points if point.step == step)


class _TraceSeries:
    """`new_points` gives the points that it has not given before, in order of steps. The trace may grow in between."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._suffix = "" if key == "0" else f"/{key}"
        self._next_step = 0

    def _timestamps(self, record: Record) -> np.ndarray:
        return ((record.info.started + record.traces[self._key].steps["seconds"]) * 1000).astype(np.int64)


class OutputSeries(_TraceSeries):
    """The loss and the hash of each step."""

    def __init__(self, key: str, loss_key: str) -> None:
        super().__init__(key)
        self._loss_key = loss_key

    def new_points(self, record: Record, final: bool) -> Iterator[Point]:
        trace = record.traces[self._key]
        rows = trace.steps[: _settled_steps(trace, final)]
        steps = np.arange(self._next_step, len(rows))
        self._next_step = len(rows)
        wanted = steps[is_sampled(steps)]
        if final and len(rows):
            last_with_loss = np.flatnonzero(rows["flags"] & HAS_LOSS)[-1:]
            last_steps = np.array([len(rows) - 1, *last_with_loss])
            wanted = np.union1d(wanted, last_steps[~is_sampled(last_steps)])
        loss_key, hash_key = self._loss_key + self._suffix, keys.STEP_HASH + self._suffix
        summaries = rows[["flags", "loss", "hash"]][wanted].tolist()
        timestamps = self._timestamps(record)[wanted].tolist()
        for step, timestamp, (flags, loss, step_hash) in zip(wanted.tolist(), timestamps, summaries, strict=True):
            if flags & HAS_LOSS:
                yield Point(loss_key, loss, timestamp, step)
            yield Point(hash_key, float(step_hash >> (64 - _HASH_BITS)), timestamp, step)


class DistanceSeries(_TraceSeries):
    """The distance from a baseline, and two running totals: the largest distance, and the steps that differed.

    MLflow's charts draw a few hundred points of a run, so a spike shows only in the totals, which never fall. Every
    step's hash and loss count towards them, whether it is logged or not. A point cannot be corrected, so a live run's
    series stops at the first step that cannot be measured yet.
    """

    def __init__(self, key: str, label: str, is_first_baseline: bool) -> None:
        super().__init__(key)
        self.measured: Mapping[int, GrowthPoint] = {}  # by step; these need not be measured again
        self._label = label
        self._is_first_baseline = is_first_baseline
        self._differs = False  # at the last step seen
        self._changes = 0  # how often that has flipped
        self._differing_steps = 0
        self._max_ulp = 0
        self._last_step_with_totals = -1

    def new_points(self, baseline: Record, record: Record, final: bool) -> Iterator[Point]:
        own = record.traces.get(self._key)
        baseline, record = in_common_format(baseline, record)
        if self._key not in baseline.traces or self._key not in record.traces:
            return
        if not final and record.traces[self._key] is not own:
            return  # read as format 1, a step is a part of one, and only some of its tensors may be on disk
        timestamps = self._timestamps(record)
        logged_keys = cache(self._logged_keys)
        for key, value, step in self._figures(baseline, record, final):
            for logged_key in logged_keys(key):
                yield Point(logged_key, float(value), timestamps.item(step), step)

    def _logged_keys(self, key: str) -> list[str]:
        logged = [key] if self._is_first_baseline else []
        if not key.startswith(keys.ERROR):
            logged.append(keys.metric_against(self._label, key))
        return [each + self._suffix for each in logged]

    def _figures(self, baseline: Record, record: Record, final: bool) -> Iterator[_Figure]:
        theirs, ours = baseline.traces[self._key], record.traces[self._key]
        is_closed = {theirs: baseline.info.status != "running", ours: final}
        end = min(_settled_steps(trace, closed) for trace, closed in is_closed.items())
        if self._next_step < end:
            closed = [trace for trace in is_closed if is_closed[trace]]
            growing = [trace for trace in is_closed if not is_closed[trace]]
            yield from self._steps_until(end, TracePair(baseline, record, self._key), closed, growing)
        if final and self._last_step_with_totals < self._next_step - 1:
            yield from self._totals(self._next_step - 1)

    def _steps_until(self, end: int, traces: TracePair, closed: list[Trace], growing: list[Trace]) -> Iterator[_Figure]:
        start = self._next_step
        growth = Growth(traces)
        steps = np.arange(start, end)
        sampled = is_sampled(steps)
        has_totals = (steps < 100) | (steps // _stretch_lengths(steps) % 10 == 0)
        theirs, ours = traces.summaries(start, end)
        equal_hashes = ours["hash"] == theirs["hash"]
        # Between the samples of a lasting divergence, unequal hashes are proof enough.
        may_be_skipped = (ours["sites"] == theirs["sites"]) & ~sampled
        follows_unequal = np.concatenate(([self._differs], ~equal_hashes[:-1]))
        unmeasured = ~equal_hashes & ~np.isin(steps, list(self.measured))
        ahead = _StepsAhead(growth, start, unmeasured, expected=~(may_be_skipped & follows_unequal))
        loss_ulps = or_none(*growth.loss_ulps(start, end))
        columns = sampled.tolist(), equal_hashes.tolist(), may_be_skipped.tolist(), loss_ulps
        for step, is_logged, is_equal, may_skip, loss_ulp in zip(range(start, end), *columns, strict=True):
            ulp: int | None
            measured: GrowthPoint | None = None
            if is_equal:
                differs, ulp = False, 0
            elif self._differs and may_skip:
                differs, ulp = True, None
            elif _can_be_measured(step, closed, growing):
                measured = self.measured.get(step) or ahead.point(step)
                differs, ulp, loss_ulp = measured.differs, measured.max_ulp, measured.loss_ulp
            else:
                return
            self._next_step = step + 1
            is_marked = self._count_step(differs, max(ulp or 0, loss_ulp or 0))
            if not is_logged and not is_marked:
                continue
            if ulp is not None:
                yield keys.ULP, ulp, step
            if loss_ulp is not None:
                yield keys.LOSS_ULP, loss_ulp, step
            if measured:
                yield from self._errors(measured)
            if is_marked or has_totals[step - start]:
                yield from self._totals(step)

    def _errors(self, measured: GrowthPoint) -> Iterator[_Figure]:
        """Without zeros, so that they can be drawn on a log scale."""
        for name, error in measured.errors.items():
            if 0 < error < math.inf:
                yield keys.ERROR + name, error, measured.step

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

    def _totals(self, step: int) -> Iterator[_Figure]:
        self._last_step_with_totals = step
        yield keys.MAX_ULP_SO_FAR, self._max_ulp, step
        yield keys.DIFFERING_STEPS, self._differing_steps, step

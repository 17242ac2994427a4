"""How far apart two runs are, step by step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from reprotrack.diff.align import TracePair, trace_pairs
from reprotrack.diff.sizes import BatchSizes, known_losses, or_none
from reprotrack.diff.steps import StepReader, Steps
from reprotrack.numerics.l2 import SKETCH, UNKNOWN, L2Errors, norms
from reprotrack.numerics.ulp import distances, narrowed
from reprotrack.results.comparison import GrowthPoint
from reprotrack.schema.record import Record
from reprotrack.schema.sketch_block import LOSS_DTYPES
from reprotrack.schema.trace_format import HAS_LOSS

_KINDS = {"output_error": ("forward",), "gradient_error": ("gradient",), "weight_error": ("parameter", "buffer")}
_MEASURED_ALONE = 16  # more tensors of a kind than this are measured together, by the sums of their sketches


class Growth:
    """The figures of one pair of traces. Traces that are refreshed meanwhile give the newer steps too."""

    def __init__(self, traces: TracePair) -> None:
        self._traces = traces
        self._baseline_dtype: str | None = None  # of the loss; unknown until a step has one
        self._candidate_dtype: str | None = None

    def loss_ulps(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The distance between each step's losses, and whether there is one: both finite and of one dtype.

        Where a record holds only the first of several losses, it is that of the first ones, if the steps have as many.
        """
        baseline, candidate = self._traces.losses(start, stop)
        is_whole = baseline.is_whole & candidate.is_whole
        firsts = self._traces.summaries(start, stop)
        ours = np.where(is_whole, baseline.sums, firsts[0]["loss"])
        theirs = np.where(is_whole, candidate.sums, firsts[1]["loss"])
        return self._ulps(np.where(is_whole | (baseline.counts == candidate.counts), ours, np.nan), theirs)

    def _ulps(self, baseline: np.ndarray, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dtype = self._shared_loss_dtype()
        if dtype is None:
            return np.zeros(len(baseline), np.uint64), np.zeros(len(baseline), bool)
        known = np.isfinite(baseline) & np.isfinite(candidate)
        ulps = distances(narrowed(baseline, dtype), narrowed(candidate, dtype), dtype)
        ulps[~known] = 0
        return ulps, known

    def points(self, numbers: np.ndarray) -> Iterator[GrowthPoint]:
        """For ascending steps. It measures a window of them at a time."""
        for window in self._traces.windows(numbers):
            points = [point for batch in self._traces.batches(window) for point in self.points_of(BatchSizes(batch))]
            yield from sorted(points, key=lambda point: point.step)

    def points_of(self, sizes: BatchSizes) -> list[GrowthPoint]:
        batch = sizes.batch
        baseline, baseline_losses = _losses(batch.baseline)
        candidate, candidate_losses = _losses(batch.candidate)
        ours, theirs = (side.trace.steps["hash"][side.numbers] for side in (batch.baseline, batch.candidate))
        is_equal = ours == theirs
        differing_sites = np.where(is_equal, 0, (batch.unequal & batch.judged).sum(1))
        fields = {
            "step": batch.baseline.numbers.tolist(),
            "differs": (differing_sites > 0).tolist(),
            "baseline_loss": baseline,
            "candidate_loss": candidate,
            "baseline_losses": baseline_losses,
            "candidate_losses": candidate_losses,
            "loss_ulp": or_none(*self._ulps(np.array(baseline, float), np.array(candidate, float))),
            "differing_sites": differing_sites.tolist(),
            **_errors(sizes, is_equal),
        }
        return list(map(GrowthPoint, *(fields[field.name] for field in dataclasses.fields(GrowthPoint))))

    def _shared_loss_dtype(self) -> str | None:
        self._baseline_dtype = self._baseline_dtype or _loss_dtype(self._traces.baseline)
        self._candidate_dtype = self._candidate_dtype or _loss_dtype(self._traces.candidate)
        if self._baseline_dtype == self._candidate_dtype and self._baseline_dtype in LOSS_DTYPES:
            return self._baseline_dtype
        return None


def step_growth(baseline: Record, candidate: Record) -> Iterator[GrowthPoint]:
    """A point for each step that both runs have, in the first trace that they share.

    A step that a live run is still writing is left out.
    """
    pairs = trace_pairs(baseline, candidate)
    if not pairs:
        return
    traces = pairs[0]
    end = traces.computed_steps.stop
    for trace in (traces.baseline.trace, traces.candidate.trace):
        if not trace.ended:
            end = min(end, trace.whole_steps)
    yield from Growth(traces).points(np.arange(end))


def _losses(steps: Steps) -> tuple[list[float | None], list[int]]:
    """Each step's loss, and of how many it is the sum. That sum is what its gradients are of."""
    count = int(steps.outline.slots["single_loss"].sum())
    if count < 2:
        summaries = steps.trace.steps[steps.numbers]
        has_loss = summaries["flags"] & HAS_LOSS != 0
        return or_none(summaries["loss"], has_loss), has_loss.astype(int).tolist()
    values, known = known_losses(steps)  # format 1 holds only the first
    with np.errstate(all="ignore"):
        return or_none(values.cumsum(1)[:, -1], np.all(known, axis=1)), [count] * len(values)


def _loss_dtype(reader: StepReader) -> str | None:
    steps_with_loss = np.flatnonzero(reader.trace.steps["flags"] & HAS_LOSS)
    if not len(steps_with_loss):
        return None
    step = reader[int(steps_with_loss[0])]
    losses = np.flatnonzero(step.outline.in_phase("loss"))
    if not len(losses):
        return None
    _, form = step.outline.at(losses[0])
    return form.dtype


def _errors(sizes: BatchSizes, is_equal: np.ndarray) -> dict[str, list[Any]]:
    """By the fields of GrowthPoint. All are 0 in a step with equal hashes."""
    batch = sizes.batch
    slots = batch.baseline.outline.slots[batch.pairing.in_baseline]
    kinds = {name: batch.in_phase(*phases) for name, phases in _KINDS.items()}
    kinds = {name: pairs[~slots["detail"][pairs]] for name, pairs in kinds.items()}  # those that every step has
    outputs = kinds["output_error"]
    unequal = batch.unequal & ~is_equal[:, None]
    wanted, unequal_outputs = np.zeros((2, *unequal.shape), bool)
    unequal_outputs[:, outputs] = unequal[:, outputs]
    # A loss that a model returns can outweigh its logits. So scalars count only where no other output differs.
    is_scalar = slots["scalar_output"]
    drops_scalars = (unequal_outputs & is_scalar).any(1) & (unequal_outputs & ~is_scalar).any(1)
    unequal[np.ix_(drops_scalars, is_scalar)] = False
    for pairs in kinds.values():
        wanted[:, pairs] = unequal[:, pairs] & (unequal[:, pairs].sum(1, keepdims=True) <= _MEASURED_ALONE)
    sizes.measure(l2=wanted, ulp=unequal_outputs)

    with_ulp = unequal_outputs & sizes.has_ulp
    max_ulp = (sizes.max_ulp * with_ulp).max(1, initial=0)
    has_ulp = with_ulp.any(1) | (~unequal_outputs.any(1) & (len(outputs) > 0))
    fields = {"max_ulp": or_none(max_ulp, has_ulp | is_equal)}
    for name, pairs in kinds.items():
        errors = _best_errors(sizes, pairs, unequal[:, pairs], wanted[:, pairs], drops_scalars & (pairs is outputs))
        joint, known = _joint_errors(errors, unequal[:, pairs])
        fields[name] = or_none(joint, (known & (len(pairs) > 0)) | is_equal)
    return fields


def _best_errors(
    sizes: BatchSizes, pairs: np.ndarray, unequal: np.ndarray, measured: np.ndarray, drops_scalars: np.ndarray
) -> L2Errors:
    """Each pair's own error, in the steps where all that differ have one. In the others, that of its group."""
    batch = sizes.batch
    errors = sizes.l2.take(np.s_[:, pairs])
    by_sums = (unequal & ~(measured & (errors.source >= SKETCH))).any(1)
    if (steps := by_sums & ~drops_scalars).any():
        errors.put(steps, batch.summed_errors.take(np.ix_(steps, pairs)))
    if (steps := by_sums & drops_scalars).any():
        summed = batch.summed_errors_without(batch.baseline.outline.slots["scalar_output"])
        errors.put(steps, summed.take(np.ix_(steps, pairs)))
    return errors


@np.errstate(all="ignore")
def _joint_errors(errors: L2Errors, unequal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each step's relative error over the differing pairs of whole phases, as one tensor, and whether it is known."""
    shares = np.sqrt(errors.tensors)  # the members of a group all have its error, which counts once
    error, norm = (norms(np.where(unequal, each / shares, 0)) for each in (errors.error, errors.norm))
    relative = np.where(norm != 0, error / norm, np.where(error != 0, np.inf, 0))
    is_spoiled = np.isnan(error)
    return np.where(is_spoiled, np.nan, relative), is_spoiled | ~(unequal & (errors.source == UNKNOWN)).any(1)

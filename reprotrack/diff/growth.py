"""How far apart two runs are, step by step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from reprotrack.diff.align import TracePair, trace_pairs
from reprotrack.diff.measure import measure
from reprotrack.diff.pairing import StepPair
from reprotrack.diff.steps import StepReader
from reprotrack.numerics.ulp import distances
from reprotrack.results.comparison import GrowthPoint
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import HAS_LOSS

_OUTPUTS_A_STEP = 4
_LOSS_DTYPES = ("float64", "float32", "float16", "bfloat16")


class Growth:
    """The figures of one pair of traces. Traces that are refreshed meanwhile give the newer steps too."""

    def __init__(self, traces: TracePair) -> None:
        self._traces = traces
        self._baseline_dtype: str | None = None  # of the loss; unknown until a step has one
        self._candidate_dtype: str | None = None

    def loss_ulps(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The distance between the losses of each step, and whether there is one: both finite and of one dtype."""
        baseline, candidate = self._traces.summaries(start, stop)
        dtype = self._shared_loss_dtype()
        if dtype is None:
            return np.zeros(len(baseline), np.uint64), np.zeros(len(baseline), bool)
        known = np.isfinite(baseline["loss"]) & np.isfinite(candidate["loss"])
        ulps = distances(_narrowed(baseline["loss"], dtype), _narrowed(candidate["loss"], dtype), dtype)
        ulps[~known] = 0
        return ulps, known

    def points(self, start: int, stop: int) -> Iterator[GrowthPoint]:
        """Steps with equal hashes are not opened."""
        ulps, known = self.loss_ulps(start, stop)
        baselines, candidates = self._traces.summaries(start, stop)
        for index, (baseline, candidate) in enumerate(zip(baselines, candidates, strict=True)):
            differing_sites = 0
            output_ulp: int | None = 0
            if baseline["hash"] != candidate["hash"]:
                step = self._traces.step(start + index)
                differing_sites = len(step.differing)
                output_ulp = _output_ulp(step)
            yield GrowthPoint(
                step=start + index,
                differs=differing_sites > 0,
                baseline_loss=_loss(baseline),
                candidate_loss=_loss(candidate),
                loss_ulp=int(ulps[index]) if known[index] else None,
                differing_sites=differing_sites,
                max_ulp=output_ulp,
            )

    def _shared_loss_dtype(self) -> str | None:
        self._baseline_dtype = self._baseline_dtype or _loss_dtype(self._traces.baseline)
        self._candidate_dtype = self._candidate_dtype or _loss_dtype(self._traces.candidate)
        if self._baseline_dtype == self._candidate_dtype and self._baseline_dtype in _LOSS_DTYPES:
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
    yield from Growth(traces).points(0, end)


def _loss(summary: np.ndarray) -> float | None:
    return float(summary["loss"]) if summary["flags"] & HAS_LOSS else None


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


def _narrowed(losses: np.ndarray, dtype: str) -> np.ndarray:
    """A trace stores each loss as a float64. This gives back the bits that it had."""
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            return (losses.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return losses.astype(dtype)


def _output_ulp(step: StepPair) -> int | None:
    """The largest distance among the first few outputs of the outermost modules that differ and were kept."""
    forward = step.in_phase("forward")
    is_inner = step.baseline.outline.slots["detail"][step.pairing.in_baseline[forward]]
    outputs = forward[~is_inner]
    if not len(outputs):
        return None
    differing = outputs[step.unequal[outputs]]
    if not len(differing):
        return 0
    ulps = (measure(step, pair).max_ulp for pair in differing[:_OUTPUTS_A_STEP].tolist())
    return max((ulp for ulp in ulps if ulp is not None), default=None)

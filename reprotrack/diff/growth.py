"""How far apart two runs are, step by step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from reprotrack.diff.align import StepPair, TracePair
from reprotrack.diff.measure import measure
from reprotrack.diff.steps import StepReader
from reprotrack.numerics.ulp import distances
from reprotrack.results.comparison import GrowthPoint
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import ENDS_STEP, HAS_LOSS

_OUTPUTS_A_STEP = 4


def _loss_dtype(reader: StepReader) -> str | None:
    for number in np.flatnonzero(reader.trace.steps["flags"] & HAS_LOSS)[:1]:
        outline = reader[int(number)].outline
        for index in np.flatnonzero(outline.in_phase("loss"))[:1]:
            return outline.at(index)[1].dtype
    return None


def _bits(values: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(dtype)


class Growth:
    """The figures of one pair of traces. Traces that are refreshed meanwhile give the newer steps too."""

    def __init__(self, pair: TracePair) -> None:
        self._pair = pair
        self._dtypes: list[str | None] = [None, None]

    def loss_ulps(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The distance between the losses of each step, and whether there is one: both finite and of one dtype."""
        if None in self._dtypes:
            self._dtypes = [_loss_dtype(self._pair.a), _loss_dtype(self._pair.b)]
        a, b = self._pair.rows(start, stop)
        dtype, other = self._dtypes
        if dtype != other or dtype is None or dtype not in ("float64", "float32", "float16", "bfloat16"):
            return np.zeros(len(a), np.uint64), np.zeros(len(a), bool)
        known = np.isfinite(a["loss"]) & np.isfinite(b["loss"])
        return distances(_bits(a["loss"], dtype), _bits(b["loss"], dtype), dtype) * known, known

    def points(self, start: int, stop: int, *, outputs: bool = True) -> Iterator[GrowthPoint]:
        """Steps with equal hashes are not opened."""
        ulps, known = self.loss_ulps(start, stop)
        for at, (a, b) in enumerate(zip(*self._pair.rows(start, stop), strict=True)):
            losses = [float(row["loss"]) if row["flags"] & HAS_LOSS else None for row in (a, b)]
            loss_ulp = int(ulps[at]) if known[at] else None
            if a["hash"] == b["hash"]:
                yield GrowthPoint(start + at, False, losses[0], losses[1], loss_ulp, None, 0, 0)
                continue
            step = self._pair.step(start + at)
            differing = len(step.differing)
            max_ulp = _output_ulp(step) if outputs else None
            sites = int(step.judged.sum())
            yield GrowthPoint(start + at, differing > 0, losses[0], losses[1], loss_ulp, sites, differing, max_ulp)


def _output_ulp(step: StepPair) -> int | None:
    outputs = step.in_phase("forward")
    outputs = outputs[~step.a.outline.slots["detail"][step.left[outputs]]]
    differing = outputs[step.unequal[outputs]]
    if not len(differing):
        return 0 if len(outputs) else None
    found = (measure(step, int(pair)).max_ulp for pair in differing[:_OUTPUTS_A_STEP])
    return max((ulp for ulp in found if ulp is not None), default=None)


def step_growth(
    baseline: Record, candidate: Record, start: int = 0, stop: int | None = None, *, outputs: bool = True
) -> Iterator[GrowthPoint]:
    """A point for each step from `start` that both runs have, in the first trace that they share.

    A step that a live run is still writing is left for the next call. `outputs=False` reads no kept tensor.
    """
    key = next((key for key in baseline.traces if key in candidate.traces), None)
    if key is None:
        return
    pair = TracePair(baseline, candidate, key)
    end = pair.end
    for trace in (pair.a.trace, pair.b.trace):
        if not trace.ended and len(trace.steps) and not trace.steps["flags"][-1] & ENDS_STEP:
            end = min(end, len(trace.steps) - 1)
    end = end if stop is None else min(end, stop)
    if start < end:
        yield from Growth(pair).points(start, end, outputs=outputs)

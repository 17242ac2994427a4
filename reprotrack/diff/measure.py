"""Sizes a difference from the tensors that both runs kept."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from reprotrack.diff.pairing import StepPair
from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.dtypes import DTYPES, have_distance
from reprotrack.numerics.ulp import difference
from reprotrack.results.comparison import Measurement
from reprotrack.schema.sites import sample_stride
from reprotrack.schema.trace import Entry, Trace

_MAX_ELEMENTS = 1 << 62  # only a forged shape has more, and its sample's indices would overflow


def measure(step: StepPair, pair: int, tolerance: Tolerance | None = None) -> Measurement:
    """It has no figures unless both tensors have one shape, and were kept whole or as a sample."""
    baseline, candidate = step.entries(pair)
    unmeasured = Measurement(**vars(step.locate(baseline)), baseline_form=baseline.form, candidate_form=candidate.form)
    elements = baseline.form.numel
    if baseline.form.shape != candidate.form.shape or elements >= _MAX_ELEMENTS:
        return unmeasured
    if not have_distance(baseline.form.dtype, candidate.form.dtype):
        return unmeasured
    baseline_values = kept_values(step.baseline.trace, baseline)
    if baseline_values is None:
        return unmeasured
    candidate_values = kept_values(step.candidate.trace, candidate)
    if candidate_values is None:
        return unmeasured

    shared = _shared_elements(baseline_values, candidate_values, elements)
    found = difference(*shared, baseline.form.dtype, candidate_dtype=candidate.form.dtype, tolerance=tolerance)
    return replace(unmeasured, difference=found, sampled=len(shared[0]) < elements)


def kept_values(trace: Trace, entry: Entry) -> np.ndarray | None:
    """The kept bytes, with a row for each element. None if there are none that fit the entry's form."""
    if entry.form.dtype not in DTYPES:
        return None
    itemsize = DTYPES[entry.form.dtype].itemsize
    data = trace.kept(entry)
    if not data or len(data) % itemsize or len(data) > entry.form.numel * itemsize:
        return None
    return np.frombuffer(data, np.uint8).reshape(-1, itemsize)


def _shared_elements(baseline: np.ndarray, candidate: np.ndarray, elements: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples of different sizes hold different elements of a tensor. Gives those that both hold."""
    if len(baseline) == len(candidate):
        return baseline, candidate
    held = [np.arange(len(sample)) * sample_stride(elements, len(sample)) for sample in (baseline, candidate)]
    _, in_baseline, in_candidate = np.intersect1d(held[0], held[1], return_indices=True)
    return baseline[in_baseline], candidate[in_candidate]

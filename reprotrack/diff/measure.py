"""Sizes a difference from the tensors that both runs kept."""

from __future__ import annotations

import numpy as np

from reprotrack.diff.align import StepPair
from reprotrack.numerics.difference import Difference, Tolerance
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import difference
from reprotrack.results.comparison import Measurement
from reprotrack.schema.sites import sample_stride
from reprotrack.schema.trace import Entry, Trace


def kept_values(trace: Trace, entry: Entry) -> np.ndarray | None:
    """The kept bytes, a row for each element."""
    dtype = DTYPES.get(entry.form.dtype)
    data = trace.kept(entry) if dtype else None
    if not dtype or not data or len(data) % dtype.itemsize or len(data) > entry.form.numel * dtype.itemsize:
        return None
    return np.frombuffer(data, np.uint8).reshape(-1, dtype.itemsize)


def _shared(a: np.ndarray, b: np.ndarray, numel: int) -> tuple[np.ndarray, np.ndarray]:
    """The elements that two samples of different sizes both hold."""
    in_a, in_b = [np.arange(len(side)) * sample_stride(numel, len(side)) for side in (a, b)]
    _, left, right = np.intersect1d(in_a, in_b, return_indices=True)
    return a[left], b[right]


def _size(step: StepPair, a: Entry, b: Entry, tolerance: Tolerance | None) -> tuple[Difference | None, bool]:
    if a.form.shape != b.form.shape or a.form.numel >= 1 << 62:
        return None, False
    x = kept_values(step.a.trace, a)
    y = None if x is None else kept_values(step.b.trace, b)
    if x is None or y is None or DTYPES[a.form.dtype].components != DTYPES[b.form.dtype].components:
        return None, False
    if len(x) != len(y):
        x, y = _shared(x, y, a.form.numel)
    return difference(x, y, a.form.dtype, candidate_dtype=b.form.dtype, tolerance=tolerance), len(x) < a.form.numel


def measure(step: StepPair, pair: int, tolerance: Tolerance | None = None) -> Measurement:
    a, b = step.entries(pair)
    found, sampled = _size(step, a, b, tolerance)
    return Measurement(
        **vars(step.locate(a)), baseline_form=a.form, candidate_form=b.form, difference=found, sampled=sampled
    )

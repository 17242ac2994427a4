"""Sizes a difference: from the tensors that both runs kept, and otherwise from their sketches."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from reprotrack.diff.pairing import StepPair
from reprotrack.diff.steps import Step
from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.l2 import l2_error, sketched_error
from reprotrack.numerics.sketch import sketcher_of
from reprotrack.numerics.ulp import difference, narrowed
from reprotrack.results.comparison import Measurement
from reprotrack.schema.sites import Form, sample_stride
from reprotrack.schema.sketch_block import is_single_loss
from reprotrack.schema.trace import Entry, Trace


def measure(step: StepPair, pair: int, tolerance: Tolerance | None = None) -> Measurement:
    """It has no figures unless both tensors have one shape.

    Its L2 error comes from the first of these that both runs have: all the values, the tensor's own sketch, the sum
    of its phase's sketches, or a sample. sizes.py does the same for many tensors at once.
    """
    baseline, candidate = step.entries(pair)
    site = Measurement(**vars(step.locate(baseline)), baseline_form=baseline.form, candidate_form=candidate.form)
    dtypes = baseline.form.dtype, candidate.form.dtype
    elements = baseline.form.numel
    if not step.alone.comparable[0, pair]:
        return site

    baseline_values = known_values(step.baseline, baseline)
    candidate_values = known_values(step.candidate, candidate)
    if baseline_values is not None and candidate_values is not None:
        ours, theirs = shared_elements(baseline_values, candidate_values, elements)
        found = difference(ours, theirs, dtypes[0], candidate_dtype=dtypes[1], tolerance=tolerance)
        site = replace(site, difference=found, sampled=len(ours) < elements)
        if not site.sampled:
            return replace(site, l2=l2_error(ours, theirs, *dtypes))
        if found.differing:
            site = replace(site, l2=replace(l2_error(ours, theirs, *dtypes), source="sample"))

    baseline_sketch = _own_sketch(step.baseline, baseline, baseline_values)
    candidate_sketch = _own_sketch(step.candidate, candidate, candidate_values)
    if baseline_sketch is not None and candidate_sketch is not None:
        return replace(site, l2=sketched_error(baseline_sketch, candidate_sketch))
    (summed,) = step.alone.summed_errors.take((0, [pair])).listed()
    return replace(site, l2=summed or site.l2)


def known_values(step: Step, entry: Entry) -> np.ndarray | None:
    """As `kept_values`, but a loss is known also where it was not kept."""
    values = kept_values(step.trace, entry)
    if values is None and is_single_loss(entry.site, entry.form):
        sums, place = step.alone.sums, entry.position - step.first_position
        if sums.has_loss[0, place]:
            return narrowed(sums.losses[0, [place]], entry.form.dtype).view(np.uint8)[None]
    return values


def kept_values(trace: Trace, entry: Entry) -> np.ndarray | None:
    """The kept bytes, with a row for each element. None if there are none that fit the entry's form."""
    if entry.form.dtype not in DTYPES:
        return None
    data = trace.kept(entry)
    if not data or not fits_form(len(data), entry.form):
        return None
    return np.frombuffer(data, np.uint8).reshape(-1, DTYPES[entry.form.dtype].itemsize)


def fits_form(size: int, form: Form) -> bool:
    """Whether so many bytes are some or all of the elements of such a tensor."""
    itemsize = DTYPES[form.dtype].itemsize
    return size % itemsize == 0 and 0 < size <= form.numel * itemsize


def sketch_of(values: np.ndarray, dtype: str) -> np.ndarray:
    """A tensor that was kept whole has none stored."""
    return sketcher_of(np).sketch(values.tobytes(), dtype)


def _own_sketch(step: Step, entry: Entry, values: np.ndarray | None) -> np.ndarray | None:
    if values is not None and len(values) == entry.form.numel:
        return sketch_of(values, entry.form.dtype)
    return step.trace.segments.sketch(entry.position)


def shared_elements(baseline: np.ndarray, candidate: np.ndarray, elements: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples of different sizes hold different elements of a tensor. Gives those that both hold.

    Both are [..., element, byte].
    """
    counts = baseline.shape[-2], candidate.shape[-2]
    if counts[0] == counts[1]:
        return baseline, candidate
    held = [np.arange(count) * sample_stride(elements, count) for count in counts]
    _, in_baseline, in_candidate = np.intersect1d(held[0], held[1], return_indices=True)
    return baseline.take(in_baseline, -2), candidate.take(in_candidate, -2)

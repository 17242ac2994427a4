"""What `measure` would say of thousands of tensors, as far as charts need it: the L2 error and the largest distance.

A call of numpy costs more than the arithmetic on a small tensor. So the tensors of a batch of steps are sorted into
sets of which the records hold the same, and each set is measured as one array with a row for each tensor.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reprotrack.diff.measure import fits_form, shared_elements, sketch_of
from reprotrack.diff.pairing import StepBatch
from reprotrack.diff.steps import Steps
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.l2 import SAMPLE, UNKNOWN, L2Errors, l2_errors, sketched_errors
from reprotrack.numerics.ulp import max_distances, narrowed, widened
from reprotrack.schema.sites import Form

_Cells = tuple[np.ndarray, np.ndarray]  # the step and the pair of each


class BatchSizes:
    """Its arrays are [step, pair], and say nothing until `measure` was asked for that pair of that step."""

    def __init__(self, batch: StepBatch) -> None:
        self.batch = batch
        shape = batch.unequal.shape
        self.l2 = L2Errors.filled(shape)
        self.max_ulp = np.zeros(shape, np.uint64)
        self.has_ulp = np.zeros(shape, bool)  # some values differ that have a distance
        self.has_values = np.zeros(shape, bool)  # both runs have all of them, or a sample
        self._asked_for_l2 = np.zeros(shape, bool)
        self._asked_for_ulp = np.zeros(shape, bool)

    def measure(self, l2: np.ndarray, ulp: np.ndarray) -> None:
        """Each argument says which differing pairs that figure is wanted of. With the distance comes the error."""
        batch = self.batch
        wanted = ((l2 & ~self._asked_for_l2) | (ulp & ~self._asked_for_ulp)) & batch.comparable
        self._asked_for_l2 |= wanted
        self._asked_for_ulp |= ulp
        steps, pairs = np.nonzero(wanted)
        ours = _Tensors(batch.baseline, steps, batch.pairing.in_baseline[pairs])
        theirs = _Tensors(batch.candidate, steps, batch.pairing.in_candidate[pairs])
        for near in _sets(ours.segments, theirs.segments):
            holdings = ours.look_up(near), theirs.look_up(near)
            is_held = holdings[0][1:].any(0) & holdings[1][1:].any(0)
            held = near[is_held]
            for some in _sets(*holdings[0][:, is_held], *holdings[1][:, is_held], ulp[steps[held], pairs[held]]):
                alike = held[some]
                self._measure_alike((steps[alike], pairs[alike]), ours.read(alike), theirs.read(alike))

        without_own = wanted & (self.l2.source <= SAMPLE)
        if without_own.any():
            by_sums = without_own & (batch.summed_errors.source != UNKNOWN)
            self.l2.put(by_sums, batch.summed_errors.take(by_sums))

    def _measure_alike(self, cells: _Cells, ours: _Held, theirs: _Held) -> None:
        dtypes = ours.form.dtype, theirs.form.dtype
        sketches = ours.has_sketches and theirs.has_sketches
        if ours.values is not None and theirs.values is not None:
            self.has_values[cells] = True
            values = shared_elements(ours.values, theirs.values, ours.form.numel)
            bits = _bits(values[0], dtypes[0]), _bits(values[1], dtypes[1])
            is_whole = ours.is_whole and theirs.is_whole
            if not is_whole or self._asked_for_ulp[cells[0][0], cells[1][0]]:
                self.max_ulp[cells], self.has_ulp[cells], differs = max_distances(*bits, *dtypes)
            if is_whole:
                self.l2.put(cells, l2_errors(*bits, *dtypes))
                return
            if not sketches:
                self.l2.put(cells, l2_errors(*bits, *dtypes)._replace(source=np.where(differs, SAMPLE, UNKNOWN)))
        if sketches:
            self.l2.put(cells, sketched_errors(ours.sketches(), theirs.sketches()))


def known_losses(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """The value of each single loss, [step, loss], and whether it is known."""
    places = np.flatnonzero(steps.outline.slots["single_loss"])
    shape = len(steps.numbers), len(places)
    rows, columns = np.indices(shape).reshape(2, -1)
    tensors = _Tensors(steps, rows, places[columns])
    values, known = np.zeros(len(rows)), np.zeros(len(rows), bool)
    for near in _sets(tensors.segments):
        for some in _sets(*tensors.look_up(near)):
            held = tensors.read(near[some])
            if held.values is not None:
                values[near[some]] = widened(_bits(held.values, held.form.dtype), held.form.dtype)[:, 0]
                known[near[some]] = True
    return values.reshape(shape), known.reshape(shape)


def or_none(values: np.ndarray, known: np.ndarray) -> list[Any]:
    return [value if is_known else None for value, is_known in zip(values.tolist(), known.tolist(), strict=True)]


class _Held(NamedTuple):
    """What a record holds of tensors that have one form."""

    form: Form
    values: np.ndarray | None  # [tensor, element, byte]
    stored_sketches: np.ndarray | None

    @property
    def is_whole(self) -> bool:
        return self.values is not None and self.values.shape[1] == self.form.numel

    @property
    def has_sketches(self) -> bool:
        return self.is_whole or self.stored_sketches is not None

    def sketches(self) -> np.ndarray:
        if self.values is not None and self.is_whole:
            return np.array([sketch_of(values, self.form.dtype) for values in self.values])
        return np.asarray(self.stored_sketches)


class _Tensors:
    """One run's side of the pairs that are measured. Both methods take the numbers of some of them."""

    def __init__(self, steps: Steps, rows: np.ndarray, places: np.ndarray) -> None:
        self._steps = steps
        self._rows = rows
        self._places = places
        self._positions = steps.first_positions[rows] + places
        self.segments = steps.trace.segments.numbers(self._positions)

    def look_up(self, near: np.ndarray) -> np.ndarray:
        """For tensors of one segment. Rows of their forms, kept bytes, and whether they have a sketch or a loss."""
        positions, rows, places = self._positions[near], self._rows[near], self._places[near]
        self._segment = self._steps.trace.segments.holding(positions)
        slots = self._steps.slots
        has_loss = slots["single_loss"][rows, places]
        if has_loss.any():
            has_loss = self._steps.sums.has_loss[rows, places]
        kept, has_sketch = self._segment.sizes(positions), self._segment.have_sketches(positions)
        return np.array([slots["form"][rows, places], kept, has_sketch, has_loss])

    def read(self, alike: np.ndarray) -> _Held:
        """For tensors of which the last `look_up` said the same."""
        positions, rows, places = self._positions[alike], self._rows[alike], self._places[alike]
        _, form = self._steps.outlines[rows[0]].at(places[0])
        size = int(self._segment.sizes(positions[:1])[0])
        values = None
        if fits_form(size, form):
            values = self._segment.tensors(positions, size).reshape(len(alike), -1, DTYPES[form.dtype].itemsize)
        elif self._steps.outline.slots["single_loss"][places[0]] and self._steps.sums.has_loss[rows[0], places[0]]:
            values = narrowed(self._steps.sums.losses[rows, places], form.dtype)[:, None, None].view(np.uint8)
        has_sketches = self._segment.have_sketches(positions[:1])[0]
        return _Held(form, values, self._segment.sketches_at(positions) if has_sketches else None)


def _bits(values: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(len(values), -1).view(f"u{DTYPES[dtype].size}")


def _sets(*keys: np.ndarray) -> Iterator[np.ndarray]:
    """The indices at which all these arrays agree, set by set."""
    table = np.array(keys[::-1], np.int64)
    order = np.lexsort(table)
    starts = np.flatnonzero(np.diff(table[:, order]).any(0)) + 1
    if len(order):
        yield from np.split(order, starts)

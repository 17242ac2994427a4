"""Where a divergence spread: a map of sites by steps, and the growth at the same steps.

A run may have millions of steps and sites, so both are thinned out, and the work has a fixed bound.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.growth import Growth
from reprotrack.diff.sizes import BatchSizes, or_none
from reprotrack.diff.steps import Outline
from reprotrack.diff.thinning import scattered
from reprotrack.numerics.l2 import UNKNOWN
from reprotrack.results.comparison import Cell, Divergence, GrowthPoint, SiteMap

_STEPS = 96
_SITES = 240
_NEAR_STEPS = range(-4, 20)  # around the first divergence, always shown
_NEAR_SITES = range(-2, 8)
_MEASUREMENTS = 2_400  # in all
_DIGESTS = 20_000_000  # opened in all

_ABSENT, _EQUAL, _ONE_SIDED, _DIFFERS = range(4)
_CELLS = (Cell("absent"), Cell("equal"), Cell("one-sided"), Cell("differs"))


def spread(traces: TracePair, first: Divergence | None) -> tuple[SiteMap, tuple[GrowthPoint, ...]]:
    if first and first.phase == "file":
        first = None  # the map has no row for it
    shared = range(traces.offset, max(traces.computed_steps.stop, first.step + 1 if first else 0))
    if not shared:
        return SiteMap(), ()
    growth = Growth(traces)
    rows = _MapRows()
    steps = _chosen_steps(traces, shared, growth, first)
    columns = []
    points: list[GrowthPoint] = []
    measurements_left = _MEASUREMENTS
    for window in traces.windows(np.array(steps)):
        drafts = []
        for sizes in map(BatchSizes, traces.batches(window)):
            drafts += _drafts(sizes, rows, min(measurements_left, _SITES))
            points += growth.points_of(sizes)
        for draft in sorted(drafts, key=lambda draft: draft.sizes.batch.baseline.numbers[draft.line]):
            column = _column(draft, min(measurements_left, _SITES))
            columns.append(column)
            measurements_left -= column.measured

    sites = list(rows.numbers)
    shown = _chosen_rows(sites, first)
    site_map = SiteMap(
        sites=tuple(sites[row] for row in shown),
        steps=tuple(steps),
        cells=tuple(tuple(column.cell(row) for column in columns) for row in shown),
        sites_left_out=len(sites) - len(shown),
    )
    return site_map, tuple(sorted(points, key=lambda point: point.step))


class _MapRows:
    """Gives each phase and name a row, in the order first seen. All the calls and paths of a module share it."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, str], int] = {}
        self._by_identity: dict[int, int] = {}
        self.of_entries = lru_cache(maxsize=4)(self._of_entries)

    def _of_entries(self, outline: Outline) -> np.ndarray:
        """The row of each entry; -1 for those that are not judged."""
        identities, first_calls, inverse = np.unique(outline.identities, return_index=True, return_inverse=True)
        for index in np.sort(first_calls[outline.judged[first_calls]]).tolist():
            identity = int(outline.identities[index])
            if identity not in self._by_identity:
                site = outline.site(index)
                self._by_identity[identity] = self.numbers.setdefault((site.phase, site.name), len(self.numbers))
        rows = np.array([self._by_identity.get(identity, -1) for identity in identities.tolist()], np.int32)
        return rows[inverse]


@dataclass(frozen=True, eq=False)
class _MapColumn:
    states: np.ndarray  # of each row that was known by this step
    sized: dict[int, Cell]  # of the rows that differ
    measured: int  # how many of them were measured one by one

    def cell(self, row: int) -> Cell:
        if row in self.sized:
            return self.sized[row]
        if row >= len(self.states):
            return _CELLS[_ABSENT]
        return _CELLS[self.states[row]]


class _Draft(NamedTuple):
    """A column before it is known how many measurements the earlier steps leave for it."""

    sizes: BatchSizes
    line: int  # of its step, in the batch's arrays
    states: np.ndarray
    rows: np.ndarray  # those that differ, in the order in which they begin to
    pairs: np.ndarray  # those that differ
    places: np.ndarray  # of each such pair's row, in `rows`


def _drafts(sizes: BatchSizes, rows: _MapRows, measurements: int) -> list[_Draft]:
    """A row takes the worst state of its entries."""
    batch = sizes.batch
    drafts = []
    wanted = np.zeros_like(batch.unequal)
    for line, differing in enumerate(map(np.flatnonzero, batch.unequal & batch.judged)):
        baseline_rows = rows.of_entries(batch.baseline.outlines[line])
        candidate_rows = rows.of_entries(batch.candidate.outlines[line])
        pair_rows = baseline_rows[batch.pairing.in_baseline]
        states = np.full(len(rows.numbers), _ABSENT, np.int8)
        states[pair_rows[batch.judged]] = _EQUAL
        states[baseline_rows[batch.pairing.only_baseline]] = _ONE_SIDED
        states[candidate_rows[batch.pairing.only_candidate]] = _ONE_SIDED
        found, firsts, inverse = np.unique(pair_rows[differing], return_index=True, return_inverse=True)
        order = firsts.argsort()
        places = order.argsort()[inverse]
        states[found] = _DIFFERS
        wanted[line, differing] = places < measurements
        drafts.append(_Draft(sizes, line, states, found[order], differing, places))
    sizes.measure(l2=wanted, ulp=wanted)
    return drafts


def _column(draft: _Draft, measurements: int) -> _MapColumn:
    """A row has the largest error and distance of its entries. Past so many rows, only the error of its phase."""
    sizes, places = draft.sizes, draft.places
    cells = draft.line, draft.pairs
    is_measured = places < measurements
    errors = sizes.l2.take(cells)
    if not is_measured.all():
        errors.put(~is_measured, sizes.batch.summed_errors.take((draft.line, draft.pairs[~is_measured])))
    with np.errstate(all="ignore"):
        relative = np.where(errors.error == 0, 0, errors.error / errors.norm)
    order = np.lexsort((relative, errors.source != UNKNOWN, places))  # NaN comes last
    starts = places[order].searchsorted(np.arange(len(draft.rows) + 1))

    def largest(values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat((values[cells] * is_measured)[order], starts[:-1])

    ulps = or_none(largest(sizes.max_ulp), largest(sizes.has_ulp))
    worst = errors.take(order[starts[1:] - 1]).listed()
    sized = {row: Cell("differs", ulp, l2) for row, ulp, l2 in zip(draft.rows.tolist(), ulps, worst, strict=True)}
    return _MapColumn(draft.states, sized, int(largest(sizes.has_values).sum()))


def _chosen_steps(traces: TracePair, shared: range, growth: Growth, first: Divergence | None) -> list[int]:
    summaries, _ = traces.summaries(shared.start, shared.stop)
    digests_a_step = int(summaries["sites"].mean()) + 1
    count = max(2, min(_STEPS, _DIGESTS // digests_a_step))
    if len(shared) <= count:
        return list(shared)

    loss_ulps, _ = growth.loss_ulps(shared.start, shared.stop)
    chosen = [shared[loss_ulps.argmax()]]
    if first:
        chosen.append(first.step)
        chosen += [first.step + shift for shift in _NEAR_STEPS[: count // 2] if first.step + shift in shared]
    else:
        chosen.append(shared.start)
    # Some of the unequal steps, so that a brief second divergence does not fall between the columns.
    unequal = traces.unequal_steps()
    unequal = unequal[unequal < shared.stop]
    chosen += unequal[scattered(range(len(unequal)), count // 6)].tolist()
    chosen += scattered(shared, max(2, count - len(chosen)))
    return sorted(set(chosen))


def _chosen_rows(sites: Sequence[tuple[str, str]], first: Divergence | None) -> list[int]:
    rows = range(len(sites))
    first_of_phase: dict[str, int] = {}
    last_of_phase: dict[str, int] = {}
    for row, (phase, _) in enumerate(sites):
        first_of_phase.setdefault(phase, row)
        last_of_phase[phase] = row
    chosen = {*_evenly_spaced(rows, _SITES), *first_of_phase.values(), *last_of_phase.values()}
    if first:
        origin = sites.index((first.phase, first.site))
        chosen.update(origin + shift for shift in _NEAR_SITES if origin + shift in rows)
    return sorted(chosen)


def _evenly_spaced(numbers: range, count: int) -> list[int]:
    """At most `count` of these, from the first to the last."""
    return np.linspace(numbers.start, numbers.stop - 1, min(len(numbers), count)).astype(int).tolist()

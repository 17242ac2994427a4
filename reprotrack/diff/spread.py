"""Where a divergence spread: a map of sites by steps, with a bounded amount of work."""

from __future__ import annotations

import numpy as np

from reprotrack.diff.align import StepPair, TracePair
from reprotrack.diff.growth import Growth
from reprotrack.diff.measure import measure
from reprotrack.diff.steps import Outline
from reprotrack.results.comparison import Cell, Divergence, GrowthPoint, SiteMap

_STEPS = 96
_NEAR = range(-4, 20)  # the steps around the first divergence that are always shown
_SITES = 240
_MEASUREMENTS = 2_400
_DIGESTS = 20_000_000  # opened in all

_ABSENT, _EQUAL, _ONE_SIDED, _DIFFERS = range(4)
_CELLS = (Cell("absent"), Cell("equal"), Cell("one-sided"), Cell("differs"))


def _chosen_steps(pair: TracePair, growth: Growth, first: Divergence | None) -> list[int]:
    start, end = pair.offset, pair.end
    largest = int(pair.rows(start, end)[0]["sites"].mean()) + 1
    count = max(2, min(_STEPS, _DIGESTS // largest))
    if end - start <= count:
        return list(range(start, end))
    near = [first.step + shift for shift in _NEAR[: count // 2] if start <= first.step + shift < end] if first else []
    peak = start + int(growth.loss_ulps(start, end)[0].argmax())
    unequal = pair.unequal_steps()  # so that a brief second divergence does not fall between the columns
    flagged = unequal[np.linspace(0, len(unequal) - 1, min(len(unequal), count // 6)).astype(int)].tolist()
    spaced = np.linspace(start, end - 1, max(2, count - len(near) - len(flagged) - 2)).astype(int).tolist()
    return sorted({*near, peak, *flagged, *spaced, first.step if first else start})


class _Rows:
    """Numbers each (phase, name) in the order first seen."""

    def __init__(self) -> None:
        self.names: dict[tuple[str, str], int] = {}
        self._by_identity: dict[int, int] = {}
        self._by_outline: dict[Outline, np.ndarray] = {}

    def of(self, outline: Outline) -> np.ndarray:
        """The row of each entry; -1 for those that are not judged."""
        if outline not in self._by_outline:
            identities, firsts, inverse = np.unique(outline.identities, return_index=True, return_inverse=True)
            for index in np.sort(firsts[outline.judged[firsts]]).tolist():
                if (identity := int(outline.identities[index])) not in self._by_identity:
                    name = outline.at(index)[0][:2]
                    self._by_identity[identity] = self.names.setdefault(name, len(self.names))
            rows = np.array([self._by_identity.get(identity, -1) for identity in identities.tolist()], np.int32)
            self._by_outline = {**dict(list(self._by_outline.items())[-3:]), outline: rows[inverse]}
        return self._by_outline[outline]


def _column(step: StepPair, rows: _Rows, measurements: int) -> tuple[np.ndarray, dict[int, int | None]]:
    in_a, in_b = rows.of(step.a.outline), rows.of(step.b.outline)
    states = np.zeros(len(rows.names), np.int8)
    states[in_a[step.left[step.judged]]] = _EQUAL
    states[in_a[step.only_a]] = states[in_b[step.only_b]] = _ONE_SIDED
    differing_rows, firsts = np.unique(in_a[step.left[step.differing]], return_index=True)
    states[differing_rows] = _DIFFERS
    pairs = np.sort(step.differing[firsts])[:measurements].tolist()
    return states, {int(in_a[step.left[pair]]): measure(step, pair).max_ulp for pair in pairs}


def spread(pair: TracePair, first: Divergence | None) -> tuple[SiteMap, tuple[GrowthPoint, ...]]:
    if pair.end == pair.offset:
        return SiteMap(), ()
    growth, rows = Growth(pair), _Rows()
    steps = _chosen_steps(pair, growth, first)
    columns, budget = [], _MEASUREMENTS
    points: list[GrowthPoint] = []
    for number in steps:
        columns.append(_column(pair.step(number), rows, min(budget, _SITES)))
        budget -= sum(ulp is not None for ulp in columns[-1][1].values())
        points += growth.points(number, number + 1)

    names = list(rows.names)
    shown = set(np.linspace(0, len(names) - 1, min(len(names), _SITES)).astype(int).tolist())
    for ordered in (list(enumerate(names)), list(enumerate(names))[::-1]):
        shown |= set({phase: row for row, (phase, _) in ordered}.values())  # each phase's first and last
    if first:
        origin = rows.names[first.phase, first.site]
        shown |= set(range(max(0, origin - 2), min(len(names), origin + 8)))
    table = np.zeros((len(names), len(steps)), np.int8)
    for column, (states, _) in enumerate(columns):
        table[: len(states), column] = states
    cells = tuple(
        tuple(
            Cell("differs", ulps[row]) if row in ulps else _CELLS[state]
            for state, (_, ulps) in zip(table[row].tolist(), columns, strict=True)
        )
        for row in sorted(shown)
    )
    sites = tuple(names[row] for row in sorted(shown))
    return SiteMap(sites, tuple(steps), cells, len(names) - len(shown)), tuple(points)

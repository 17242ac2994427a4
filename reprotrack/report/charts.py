"""The geometry of the report's charts. Across, places are percentages, so that text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from reprotrack.results.comparison import Cell, Comparison, GrowthPoint

_ROWS = 40  # about; more sites than this share rows
_BARS = 16
# The upper end of each shade but the last, in ULP.
_SHADES = (4, 1000, 1_000_000)
_SEVERITY = {"absent": 0, "equal": 1, "one-sided": 2, "differs": 3}


@dataclass(frozen=True)
class Tick:
    at: float  # percent, from the left or from the top
    label: str
    strong: bool = False


@dataclass(frozen=True)
class Block:
    column: int
    width: int
    shade: str
    tip: str


@dataclass(frozen=True)
class MapRow:
    phase: str  # empty where it is the phase of the row above
    label: str
    blocks: tuple[Block, ...]
    origin: int | None  # the column of the first divergence, if this is its row


@dataclass(frozen=True)
class MapChart:
    rows: tuple[MapRow, ...]
    columns: int
    ticks: tuple[Tick, ...]
    shades: frozenset[str]
    merged: bool


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    tip: str


@dataclass(frozen=True)
class GrowthChart:
    series: dict[str, tuple[Dot, ...]]
    across: tuple[Tick, ...]
    down: tuple[Tick, ...]


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
    percent: float


def short_number(number: int) -> str:
    if number >= 10**12:
        return f"{number:.0e}".replace("+", "")
    for size, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if number >= size:
            return f"{number / size:.{1 if number < 10 * size else 0}f}".removesuffix(".0") + suffix
    return str(number)


def _shade(cell: Cell) -> str:
    if cell.state != "differs" or cell.max_ulp is None:
        return cell.state
    return f"ulp{sum(cell.max_ulp > limit for limit in _SHADES)}"


def _worst(cells: Sequence[Cell]) -> Cell:
    return max(cells, key=lambda cell: (_SEVERITY[cell.state], -1 if cell.max_ulp is None else cell.max_ulp))


def _blocks(cells: Sequence[Cell], steps: Sequence[int]) -> tuple[Block, ...]:
    blocks = []
    for cell, run in groupby(enumerate(cells), key=lambda item: item[1]):
        columns = [column for column, _ in run]
        first, last = steps[columns[0]], steps[columns[-1]]
        when = f"step {first}" if first == last else f"steps {first}–{last}"
        if cell.state != "absent":
            tip = "" if cell.state == "equal" else when if cell.max_ulp is None else f"{when}: {cell.max_ulp:,} ULP"
            blocks.append(Block(columns[0], len(columns), _shade(cell), tip))
    return tuple(blocks)


def _groups(sites: Sequence[tuple[str, str]], origin: int | None, equal_start: bool) -> list[list[int]]:
    """Neighbours of one phase share a row. The first divergent site and the next two keep their own.

    Initial weights that are all equal take one row, since they exist in one step only.
    """
    size = math.ceil(len(sites) / _ROWS)
    alone = range(0) if origin is None else range(origin, origin + 3)

    def grouped(phases: Sequence[str]) -> list[list[int]]:
        runs = (list(run) for _, run in groupby(range(len(sites)), lambda row: (phases[row], row in alone and row + 1)))
        groups = []
        for rows in runs:
            step = len(rows) if equal_start and phases[rows[0]] == "init" else size
            groups += [rows[start : start + step] for start in range(0, len(rows), step)]
        return groups

    groups = grouped([phase for phase, _ in sites])
    return groups if len(groups) <= 1.5 * _ROWS else grouped([""] * len(sites))  # many small models, taking turns


def _spaced(candidates: Sequence[Tick]) -> tuple[Tick, ...]:
    """Keeps the earlier of two labels that would touch on a narrow page."""
    kept: list[Tick] = []
    for tick in candidates:
        if all(abs(tick.at - other.at) > 4 + 1.6 * max(len(tick.label), len(other.label)) for other in kept):
            kept.append(tick)
    return tuple(kept)


def site_map(comparison: Comparison) -> MapChart | None:
    found, first = comparison.site_map, comparison.first_divergence
    if not found.sites or not found.steps:
        return None
    origin = origin_column = None
    if first and (first.phase, first.site) in found.sites and first.step in found.steps:
        origin, origin_column = found.sites.index((first.phase, first.site)), found.steps.index(first.step)

    start = [cell for (phase, _), row in zip(found.sites, found.cells, strict=True) if phase == "init" for cell in row]
    rows, above = [], None
    for group in _groups(found.sites, origin, all(cell.state in ("equal", "absent") for cell in start)):
        phase, name = found.sites[group[0]]
        cells = [_worst(column) for column in zip(*(found.cells[row] for row in group), strict=True)]
        label = name if len(group) == 1 else f"{name} +{len(group) - 1}"
        mark = origin_column if group[0] == origin else None
        rows.append(MapRow("" if phase == above else phase, label, _blocks(cells, found.steps), mark))
        above = phase

    count = len(found.steps)
    columns = [*([] if origin_column is None else [origin_column]), 0, count - 1, *(count * n // 4 for n in (2, 1, 3))]
    ticks = [Tick(100 * (at + 0.5) / count, str(found.steps[at]), at == origin_column) for at in columns]
    shades = frozenset(block.shade for row in rows for block in row.blocks)
    return MapChart(tuple(rows), count, _spaced(ticks), shades, len(rows) < len(found.sites))


def growth(comparison: Comparison) -> GrowthChart | None:
    """ULP on a logarithmic scale with zero at the bottom, from a little before the first divergence."""
    first = comparison.first_divergence
    if not first or len(comparison.growth) < 2:
        return None
    last = comparison.growth[-1].step
    start = max(comparison.growth[0].step, first.step - max(4, (last - first.step) // 10))
    points = [point for point in comparison.growth if point.step >= start]
    values = {
        "output": [(point, point.max_ulp) for point in points if point.max_ulp is not None],
        "loss": [(point, point.loss_ulp) for point in points if point.loss_ulp is not None],
    }
    largest = max((ulp for series in values.values() for _, ulp in series), default=0)
    if not largest or last == start:
        return None
    stride = math.ceil(len(str(largest)) / 4)
    decades = stride * math.ceil(len(str(largest)) / stride)

    def x(step: int) -> float:
        return round(100 * (step - start) / (last - start), 3)

    def y(ulp: int) -> float:
        return round(100 - 100 * (stride + math.log10(ulp)) / (stride + decades), 2) if ulp else 100.0

    def dot(name: str, point: GrowthPoint, ulp: int) -> Dot:
        losses = f" ({point.baseline_loss:.9g} → {point.candidate_loss:.9g})" if name == "loss" else ""
        return Dot(x(point.step), y(ulp), f"step {point.step}: {name} {ulp:,} ULP apart{losses}")

    steps = [first.step, last, start, *(start + (last - start) * n // 4 for n in (2, 1, 3))]
    levels = [0, *(10**power for power in range(0, decades + 1, stride))]
    return GrowthChart(
        {name: tuple(dot(name, *pair) for pair in series) for name, series in values.items() if series},
        _spaced([Tick(x(step), str(step), step == first.step) for step in steps]),
        tuple(Tick(y(level), short_number(level)) for level in levels),
    )


def histogram(counts: Sequence[int], nonfinite: int) -> tuple[Bar, ...]:
    """`counts[k]` is of the distances with k bits. Neighbouring bins are joined where there are many."""
    used = [bits for bits, count in enumerate(counts) if count]
    rows = []
    if used:
        size = math.ceil((used[-1] - used[0] + 1) / _BARS)
        for bits in range(used[0], used[-1] + 1, size):
            low, high = (1 << bits) >> 1, (1 << (bits + size - 1)) - 1
            label = str(low) if low == high else f"{short_number(low)}–{short_number(high)}"
            rows.append((label, sum(counts[bits : bits + size])))
    if nonfinite:
        rows.append(("NaN or ∞", nonfinite))
    tallest = max((count for _, count in rows), default=1)
    return tuple(Bar(label, count, round(100 * count / tallest, 2)) for label, count in rows)

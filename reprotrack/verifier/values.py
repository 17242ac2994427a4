"""Distances between values that are known only by their summaries."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reprotrack.observed.trial.probe.log import BY_HAND, Probed, coarser
from reprotrack.observed.trial.probe.summaries import FREQUENCIES
from reprotrack.schema.sites import site_label

_BAG_GAIN = np.sqrt((1 + np.square(FREQUENCIES)) / 2)  # by which a small change of a value changes the bag
_CLEARLY_REARRANGED = 1e-3  # the bags are this much nearer than the sketches
_WELL_FITTED = 1e-3  # the share of a difference that a factor may leave unexplained
_NOT_NOISE = 1e-6  # relative distance


def _rms(numbers: np.ndarray) -> float:
    return math.sqrt(float(np.mean(np.square(numbers))))


@dataclass(frozen=True, eq=False)
class Value:
    """One probed tensor, or several taken as one: micro-batches, the shards of ranks, the parts of a fused weight."""

    parts: tuple[Probed, ...]

    @property
    def first(self) -> Probed:
        return self.parts[0]

    @property
    def label(self) -> str:
        return site_label(self.first.name, "" if self.first.path == BY_HAND else self.first.path, self.first.file)

    @cached_property
    def is_loss(self) -> bool:
        """The losses of micro-batches add up, and those of ranks are averaged, as their gradients are."""
        return all(part.phase == "loss" and math.prod(part.shape) == 1 for part in self.parts)

    @cached_property
    def count(self) -> int:
        return 1 if self.is_loss else sum(math.prod(part.shape) for part in self.parts)

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        if self.is_loss:
            return ()
        return tuple(self.first.shape) if len(self.parts) == 1 else None

    @cached_property
    def sketch(self) -> np.ndarray | None:
        """None where the parts have no known arrangement."""
        if self.is_loss:
            return np.sum([part.summary.sketch for part in self.parts], 0) / len({part.trace for part in self.parts})
        return np.array(self.first.summary.sketch) if len(self.parts) == 1 else None

    @cached_property
    def bag(self) -> np.ndarray:
        return np.sum([part.summary.bag for part in self.parts], 0) / _BAG_GAIN

    @cached_property
    def norm(self) -> float:
        if self.is_loss:
            assert self.sketch is not None
            return _rms(self.sketch)
        return math.sqrt(sum(part.summary.squares for part in self.parts))

    @cached_property
    def nonfinite(self) -> int:
        total = sum(part.summary.nonfinite for part in self.parts)
        return min(total, 1) if self.is_loss else total

    @cached_property
    def declared(self) -> str:
        return coarsest(part.declared for part in self.parts)


def coarsest(formats: Iterable[str]) -> str:
    found = ""
    for number_format in formats:
        found = coarser(found, number_format)
    return found


@dataclass(frozen=True)
class Distance:
    absolute: float  # in the L2 norm
    relative: float
    rearranged: bool = False  # it is that of the values, whatever their order


def relative(absolute: float, norm: float) -> float:
    if absolute == 0:
        return 0.0
    return absolute / norm if norm else math.inf


def distance(one: Value, other: Value, *, may_rearrange: bool = True) -> Distance:
    """For values of one count. It is relative to the first, unless that is zero."""
    norm = one.norm or other.norm
    if one.nonfinite != other.nonfinite:
        return Distance(math.inf, math.inf)
    in_place = math.inf if one.sketch is None or other.sketch is None else _rms(one.sketch - other.sketch)
    if may_rearrange and in_place > _NOT_NOISE * norm and not one.is_loss:
        in_any_order = max(_rms(one.bag - other.bag), abs(one.norm - other.norm))
        is_reshaped = one.shape != other.shape and in_place > norm / 2
        if in_any_order < _CLEARLY_REARRANGED * in_place or is_reshaped:
            return Distance(in_any_order, relative(in_any_order, norm), rearranged=True)
    return Distance(in_place, relative(in_place, norm))


def sketch_distance(ones: Sequence[Probed], others: Sequence[Probed]) -> float:
    """Between the same tensors in two reruns."""
    squares = 0.0
    for one, other in zip(ones, others, strict=True):
        if one.shape != other.shape or one.summary.nonfinite != other.summary.nonfinite:
            return math.inf
        squares += _rms(np.subtract(one.summary.sketch, other.summary.sketch)) ** 2
    return math.sqrt(squares)


def fitted_factor(baseline: np.ndarray, candidate: np.ndarray) -> float | None:
    """For two sketches: the number that turns one into the other, if any does."""
    if not baseline.any():
        return None
    factor = float(baseline @ candidate / (baseline @ baseline))
    return factor if _rms(candidate - factor * baseline) <= _WELL_FITTED * _rms(candidate - baseline) else None


def common_factor(factors: Sequence[float | None]) -> float | None:
    """The one that all of these are, unless that is 1."""
    known = [factor for factor in factors if factor is not None]
    if not known or len(known) < len(factors):
        return None
    common = float(np.median(known))
    return common if all(abs(factor - common) < _WELL_FITTED * abs(common - 1) for factor in known) else None

"""The L2 error of one tensor against another: exactly from their values, or estimated from their sketches.

The functions with plural names take a row for each tensor. No row's result depends on the others, not even in its last
bit: MLflow would take such a value, logged again, for a new point.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import numpy as np

from reprotrack.numerics.difference import ErrorSource, L2Error
from reprotrack.numerics.ulp import Buffer, bits_of, tiles, widened

UNKNOWN, SAMPLE, PHASE, SKETCH, VALUES = range(5)  # from the worst source to the best
_SOURCES: dict[int, ErrorSource] = {SAMPLE: "sample", PHASE: "phase", SKETCH: "sketch", VALUES: "values"}

_SKETCH_RESOLUTION = 2.0**-48  # of a tensor's norm; a sketch's own float64 sums can be off by a part of this
_SMALLEST_SAFE_SUM = 1e-200  # beside it, the squares that vanish do not matter


class L2Errors(NamedTuple):
    """Many of L2Error, with an array for each field."""

    error: np.ndarray
    norm: np.ndarray
    source: np.ndarray
    tensors: np.ndarray
    at_most: np.ndarray

    @classmethod
    def filled(cls, shape: int | tuple[int, ...], source: int = UNKNOWN, value: float = 0.0) -> L2Errors:
        error, norm = np.full(shape, value), np.full(shape, value)
        return cls(error, norm, np.full(shape, source, np.int8), np.ones(shape, np.int32), np.zeros(shape, bool))

    def take(self, where: Any) -> L2Errors:
        return L2Errors(*(field[where] for field in self))

    def put(self, where: Any, errors: L2Errors) -> None:
        for field, values in zip(self, errors, strict=True):
            field[where] = values

    def listed(self) -> list[L2Error | None]:
        """Of errors with one axis."""
        errors: list[L2Error | None] = []
        for error, norm, source, tensors, at_most in zip(*(field.tolist() for field in self), strict=True):
            if math.isnan(error):  # values that hold NaN are equal only if it is the very same one
                error = norm = math.nan
            errors.append(L2Error(error, norm, _SOURCES[source], tensors, at_most) if source else None)
        return errors


def l2_error(baseline: Buffer, candidate: Buffer, dtype: str, candidate_dtype: str) -> L2Error:
    bits = bits_of(baseline, dtype)[None], bits_of(candidate, candidate_dtype)[None]
    return _only(l2_errors(*bits, dtype, candidate_dtype))


def sketched_error(baseline: np.ndarray, candidate: np.ndarray) -> L2Error:
    return _only(sketched_errors(baseline[None], candidate[None]))


def projected_error(baseline: np.ndarray, candidate: np.ndarray, norm: float, resolution: float) -> L2Error:
    return _only(projected_errors(baseline[None], candidate[None], np.array([norm]), np.array([resolution])))


def _only(errors: L2Errors) -> L2Error:
    return cast(L2Error, errors.listed()[0])


@np.errstate(all="ignore")
def l2_errors(baseline: np.ndarray, candidate: np.ndarray, dtype: str, candidate_dtype: str) -> L2Errors:
    """From their bits. A NaN or an infinity that both hold in one place is left out. Any other makes the error NaN."""
    found = L2Errors.filled(len(baseline), VALUES)
    is_spoiled = np.zeros(len(baseline), bool)
    for rows, columns in tiles(baseline):
        ours, theirs = widened(baseline[rows, columns], dtype), widened(candidate[rows, columns], candidate_dtype)
        errors = norms(ours - theirs)
        if not np.isfinite(errors).all():
            finite = np.isfinite(ours) & np.isfinite(theirs)
            is_spoiled[rows] |= ~(finite | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all(1)
            ours, theirs = np.where(finite, ours, 0), np.where(finite, theirs, 0)
            errors = norms(ours - theirs)
        found.error[rows] = np.hypot(found.error[rows], errors)
        found.norm[rows] = np.hypot(found.norm[rows], norms(ours))
    found.error[is_spoiled] = found.norm[is_spoiled] = math.nan
    return found


@np.errstate(all="ignore")
def sketched_errors(baseline: np.ndarray, candidate: np.ndarray) -> L2Errors:
    """From the tensors' own sketches."""
    norm = np.sqrt(baseline[:, -1])
    found = projected_errors(baseline[:, :-1], candidate[:, :-1], norm, _SKETCH_RESOLUTION * norm)
    is_sound = np.isfinite(baseline).all(1) & np.isfinite(candidate).all(1) & (baseline[:, -1] >= 0)
    found.put(~is_sound, L2Errors.filled(1, SKETCH, math.nan))
    return found


@np.errstate(all="ignore")
def projected_errors(baseline: np.ndarray, candidate: np.ndarray, norm: np.ndarray, resolution: np.ndarray) -> L2Errors:
    """From projections that cannot show an error below `resolution`."""
    error = norms(baseline - candidate) / math.sqrt(baseline.shape[1])
    at_most = error < resolution
    error = np.where(at_most, 2 * resolution, error)
    return L2Errors.filled(len(error), SKETCH)._replace(error=error, norm=norm, at_most=at_most)


@np.errstate(all="ignore")
def norms(values: np.ndarray) -> np.ndarray:
    """Of each row. One whose squares overflow or vanish is scaled."""
    sums = np.square(values, order="C").sum(1)  # in another layout, numpy would add in another order
    found = np.sqrt(sums)
    unsafe = ~((sums > _SMALLEST_SAFE_SUM) & (sums < math.inf))
    if unsafe.any():
        largest = np.abs(values[unsafe]).max(1, initial=0)
        scale = np.where((largest > 0) & (largest < math.inf), largest, 1)
        found[unsafe] = scale * np.sqrt(np.square(values[unsafe] / scale[:, None], order="C").sum(1))
    return found

"""ULP statistics with numpy alone.

Sort all the values of a dtype: the ULP distance of two values is how many places apart they are. It is computed from
their bits, so it also works for the dtypes that numpy lacks, such as bfloat16.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Union

import numpy as np

from reprotrack.numerics.difference import Difference, Tolerance
from reprotrack.numerics.dtypes import DTYPES, byte_values

Buffer = Union[bytes, bytearray, memoryview, np.ndarray]

_PIECE = 1 << 20  # values at a time, which bounds the float64 temporaries
_TILE = 1 << 15  # values whose temporaries stay in the cache
_POWERS_OF_TWO = np.uint64(1) << np.arange(64, dtype=np.uint64)
_BINS = 65  # a distance has 0 to 64 bits
_LARGEST_DISTANCE = (1 << 64) - 1


def bits_of(data: Buffer, dtype: str) -> np.ndarray:
    """The real components of native-order data, as a flat array of unsigned integers."""
    if not isinstance(data, np.ndarray):
        data = np.frombuffer(data, np.uint8)
    return np.ascontiguousarray(data).reshape(-1).view(f"u{DTYPES[dtype].size}")


def to_float64(data: Buffer, dtype: str) -> np.ndarray:
    """A flat array, with two values for each complex element."""
    return widened(bits_of(data, dtype), dtype)


def widened(bits: np.ndarray, dtype: str) -> np.ndarray:
    spec = DTYPES[dtype]
    if spec.kind == "float" and spec.size == 1:
        return np.array(byte_values(spec))[bits]
    with np.errstate(invalid="ignore"):  # signalling NaNs
        if dtype == "bfloat16":
            return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return bits.view(f"{spec.kind}{8 * spec.size}").astype(np.float64)


def narrowed(values: np.ndarray, dtype: str) -> np.ndarray:
    """Gives float64 values back the bits that they had as floats of 16 bits or more."""
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(dtype)


def holds_nan(data: Buffer, dtype: str) -> bool:
    """False for any dtype that is not a float of DTYPES."""
    if dtype not in DTYPES or DTYPES[dtype].kind != "float":
        return False
    bits = bits_of(data, dtype)[None]
    return any(np.isnan(widened(bits[tile], dtype)).any() for tile in tiles(bits))


def tiles(tensors: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Cuts an array with a row for each tensor. Where a row is cut does not depend on the number of rows."""
    count, width = tensors.shape
    rows = max(1, _TILE // max(1, width))
    for row in range(0, count, rows):
        for column in range(0, width, _TILE):
            yield slice(row, row + rows), slice(column, column + _TILE)


def _places(bits: np.ndarray, dtype: str) -> np.ndarray:
    """Each value's place among the sorted values of its dtype, as an integer of its size. +0 and -0 share one."""
    spec = DTYPES[dtype]
    if spec.kind == "uint" or spec.special == "unsigned":
        return bits
    signed = bits.view(f"i{spec.size}")
    if spec.kind == "int":
        return signed
    sign = signed >> (8 * spec.size - 1)  # -1 or 0
    magnitude = signed & ((1 << (8 * spec.size - 1)) - 1)
    return (magnitude ^ sign) - sign


def _distances(baseline: np.ndarray, candidate: np.ndarray, dtype: str) -> np.ndarray:
    """From bits, and of their type: a difference that overflows the signed integers is right as an unsigned one."""
    places = _places(baseline, dtype), _places(candidate, dtype)
    return (np.maximum(*places) - np.minimum(*places)).view(baseline.dtype)


def distances(baseline: Buffer, candidate: Buffer, dtype: str) -> np.ndarray:
    """Each pair's ULP distance, as uint64. It means nothing where either is NaN."""
    return _distances(bits_of(baseline, dtype), bits_of(candidate, dtype), dtype).astype(np.uint64)


class _Changes(NamedTuple):
    """Two tensors' values as float64, and what holds of each pair of them."""

    baseline: np.ndarray
    candidate: np.ndarray
    changed: np.ndarray
    finite: np.ndarray  # changed, and both are finite
    both_nan: np.ndarray


def _changes(baseline_bits: np.ndarray, candidate_bits: np.ndarray, dtype: str, candidate_dtype: str) -> _Changes:
    baseline, candidate = widened(baseline_bits, dtype), widened(candidate_bits, candidate_dtype)
    both_nan = np.isnan(baseline) & np.isnan(candidate)
    changed = baseline_bits != candidate_bits if dtype == candidate_dtype else (baseline != candidate) & ~both_nan
    return _Changes(baseline, candidate, changed, changed & np.isfinite(baseline) & np.isfinite(candidate), both_nan)


def max_distances(
    baseline: np.ndarray, candidate: np.ndarray, dtype: str, candidate_dtype: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row of bits: its largest distance, whether any pair differs that has one, and whether any differs."""
    largest = np.zeros(len(baseline), np.uint64)
    has_distance, differs = np.zeros((2, len(baseline)), bool)
    for rows, columns in tiles(baseline):
        bits = baseline[rows, columns], candidate[rows, columns]
        found = _changes(*bits, dtype, candidate_dtype)
        differs[rows] |= found.changed.any(1)
        if dtype == candidate_dtype:
            has_distance[rows] |= (found.finite | (found.changed & found.both_nan)).any(1)
            largest[rows] = np.maximum(largest[rows], (_distances(*bits, dtype) * found.finite).max(1))
    return largest, has_distance, differs


def difference(
    baseline: Buffer,
    candidate: Buffer,
    dtype: str,
    *,
    candidate_dtype: str | None = None,
    tolerance: Tolerance | None = None,
) -> Difference:
    """Compares equally many values. Both dtypes must be in DTYPES."""
    candidate_dtype = candidate_dtype or dtype
    baseline_bits = bits_of(baseline, dtype)
    candidate_bits = bits_of(candidate, candidate_dtype)
    if len(baseline_bits) != len(candidate_bits):
        raise ValueError(f"cannot compare {len(baseline_bits)} values with {len(candidate_bits)}")
    tally = _DifferenceTally(dtype, candidate_dtype, tolerance)
    for start in range(0, len(baseline_bits), _PIECE):
        tally.add(baseline_bits[start : start + _PIECE], candidate_bits[start : start + _PIECE])
    return tally.result()


class _DifferenceTally:
    """Gathers the figures of a `Difference`, one piece of the two tensors at a time."""

    def __init__(self, baseline_dtype: str, candidate_dtype: str, tolerance: Tolerance | None) -> None:
        self._baseline_dtype = baseline_dtype
        self._candidate_dtype = candidate_dtype
        self._same_dtype = baseline_dtype == candidate_dtype  # otherwise there are errors, but no ULP distance
        self._tolerance = tolerance
        self._total = self._differing = self._nonfinite = self._nans = self._beyond = self._max_ulp = 0
        self._ulp_sum = self._max_abs = self._max_rel = 0.0
        self._histogram = np.zeros(_BINS, np.int64)

    def add(self, baseline_bits: np.ndarray, candidate_bits: np.ndarray) -> None:
        dtypes = self._baseline_dtype, self._candidate_dtype
        baseline, candidate, changed, finite, both_nan = _changes(baseline_bits, candidate_bits, *dtypes)
        other_payloads = int((changed & both_nan).sum())  # they differ, by 0 ULP

        self._total += len(baseline)
        self._nans += int(both_nan.sum())
        self._differing += int(changed.sum())
        self._nonfinite += int((changed & ~finite).sum()) - other_payloads
        self._histogram[0] += other_payloads
        if not finite.any():
            return
        ulps = None
        if self._same_dtype:
            ulps = distances(baseline_bits[finite], candidate_bits[finite], self._baseline_dtype)
            self._add_distances(ulps)
        self._add_errors(baseline[finite], candidate[finite], ulps)

    def _add_distances(self, ulps: np.ndarray) -> None:
        self._max_ulp = max(self._max_ulp, int(ulps.max()))
        self._ulp_sum += float(ulps.sum(dtype=np.float64))
        bit_lengths = _POWERS_OF_TWO.searchsorted(ulps, side="right")
        self._histogram += np.bincount(bit_lengths, minlength=_BINS)

    def _add_errors(self, baseline: np.ndarray, candidate: np.ndarray, ulps: np.ndarray | None) -> None:
        if ulps is not None and DTYPES[self._baseline_dtype].kind != "float":
            errors = ulps.astype(np.float64)  # exact where float64 cannot tell large integers apart
        else:
            with np.errstate(over="ignore"):
                errors = np.abs(baseline - candidate)
        scale = np.maximum(np.abs(baseline), np.abs(candidate))
        largest_relative = float((errors / np.where(scale, scale, 1)).max())
        self._max_abs = max(self._max_abs, float(errors.max()))
        self._max_rel = max(self._max_rel, min(2.0, largest_relative))  # only an overflow gives more than 2

        tolerance = self._tolerance
        if tolerance is None:
            return
        passes = np.zeros(len(errors), bool)
        if tolerance.ulp is not None and ulps is not None:
            passes |= ulps <= np.uint64(min(tolerance.ulp, _LARGEST_DISTANCE))
        if tolerance.atol is not None or tolerance.rtol is not None:
            passes |= errors <= (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(baseline)
        self._beyond += int((~passes).sum())

    def result(self) -> Difference:
        without_ulp = Difference(
            total=self._total,
            differing=self._differing,
            max_ulp=None,
            mean_ulp=None,
            max_abs=self._max_abs,
            max_rel=self._max_rel,
            nonfinite=self._nonfinite,
            nans=self._nans,
            beyond=self._beyond + self._nonfinite if self._tolerance else None,
        )
        if not self._same_dtype:
            return without_ulp
        return replace(
            without_ulp,
            max_ulp=self._max_ulp,
            mean_ulp=self._ulp_sum / max(1, self._differing - self._nonfinite),
            histogram=tuple(np.trim_zeros(self._histogram, "b").tolist()),
        )

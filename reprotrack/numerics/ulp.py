"""ULP statistics with numpy alone: the distance on a dtype's ordered line of values."""

from __future__ import annotations

from functools import cache

import numpy as np

from reprotrack.numerics.difference import Difference, Tolerance
from reprotrack.numerics.dtypes import DTYPES, Dtype

Buffer = bytes | bytearray | memoryview | np.ndarray

_PIECE = 1 << 20  # values at a time, which bounds the float64 temporaries
_POWERS = np.uint64(1) << np.arange(64, dtype=np.uint64)


def bits_of(data: Buffer, dtype: str) -> np.ndarray:
    """The real components of native-order data, as a flat array of unsigned integers."""
    raw = np.ascontiguousarray(data).reshape(-1) if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
    return raw.view(f"u{DTYPES[dtype].size}")


@cache
def byte_values(dtype: Dtype) -> np.ndarray:
    """The value of each of an 8-bit float's 256 patterns."""
    codes = np.arange(256)
    if dtype.special == "unsigned":
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - dtype.bias))
    exponent, fraction = np.divmod(codes & 127, 1 << dtype.mantissa)
    values = np.ldexp(fraction / (1 << dtype.mantissa) + (exponent > 0), np.maximum(exponent, 1) - dtype.bias)
    if dtype.special == "ieee":
        values = np.where(exponent == exponent.max(), np.where(fraction, np.nan, np.inf), values)
    else:
        values[(codes & 127 == 127) if dtype.special == "fn" else (codes == 128)] = np.nan
    return np.where(codes & 128, -values, values)


def to_float64(data: Buffer, dtype: str) -> np.ndarray:
    kind, bits = DTYPES[dtype], bits_of(data, dtype)
    if kind.kind == "float" and kind.size == 1:
        return byte_values(kind)[bits]
    with np.errstate(invalid="ignore"):  # signalling NaNs
        if dtype == "bfloat16":
            return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        return bits.view(f"{kind.kind[0]}{kind.size}").astype(np.float64)


def _ordered(bits: np.ndarray, dtype: Dtype) -> np.ndarray:
    wide, sign = bits.astype(np.uint64), np.uint64(1 << (8 * dtype.size - 1))
    if dtype.kind == "uint" or dtype.special == "unsigned":
        return wide
    if dtype.kind == "int":
        return wide ^ sign
    magnitude = wide & (sign - np.uint64(1))
    return np.where(wide & sign, sign - magnitude, sign + magnitude)


def distances(a: Buffer, b: Buffer, dtype: str) -> np.ndarray:
    """Each pair's ULP distance, as uint64. It means nothing where either is NaN."""
    left, right = (_ordered(bits_of(data, dtype), DTYPES[dtype]) for data in (a, b))
    return np.maximum(left, right) - np.minimum(left, right)


def difference(
    baseline: Buffer,
    candidate: Buffer,
    dtype: str,
    *,
    candidate_dtype: str | None = None,
    tolerance: Tolerance | None = None,
) -> Difference:
    """Compares equally many values. Both dtypes must be in DTYPES."""
    other = candidate_dtype or dtype
    all_a, all_b = bits_of(baseline, dtype), bits_of(candidate, other)
    if len(all_a) != len(all_b):
        raise ValueError(f"cannot compare {len(all_a)} values with {len(all_b)}")
    differing = nonfinite = nans = beyond = max_ulp = 0
    ulp_sum = max_abs = max_rel = 0.0
    histogram = np.zeros(65, np.int64)
    for start in range(0, len(all_a), _PIECE):
        a, b = all_a[start : start + _PIECE], all_b[start : start + _PIECE]
        x, y = to_float64(a, dtype), to_float64(b, other)
        both_nan = np.isnan(x) & np.isnan(y)
        changed = a != b if other == dtype else (x != y) & ~both_nan
        finite = changed & np.isfinite(x) & np.isfinite(y)
        payloads = int((changed & both_nan).sum())
        nans += int(both_nan.sum())
        differing += int(changed.sum())
        nonfinite += int((changed & ~finite).sum()) - payloads
        histogram[0] += payloads
        if not finite.any():
            continue
        x, y = x[finite], y[finite]
        with np.errstate(over="ignore"):
            error = np.abs(x - y)
        passes = np.zeros(len(x), bool)
        if other == dtype:
            ulp = distances(a[finite], b[finite], dtype)
            if DTYPES[dtype].kind != "float":
                error = ulp.astype(np.float64)  # exact where float64 cannot tell large integers apart
            max_ulp = max(max_ulp, int(ulp.max()))
            ulp_sum += float(ulp.sum(dtype=np.float64))
            histogram += np.bincount(_POWERS.searchsorted(ulp, side="right"), minlength=65)
            if tolerance and tolerance.ulp is not None:
                passes = ulp <= np.uint64(min(tolerance.ulp, (1 << 64) - 1))
        scale = np.maximum(np.abs(x), np.abs(y))
        max_abs = max(max_abs, float(error.max()))
        max_rel = max(max_rel, min(2.0, float((error / np.where(scale, scale, 1)).max())))
        if tolerance and (tolerance.atol is not None or tolerance.rtol is not None):
            passes |= error <= (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(x)
        beyond += int((~passes).sum())
    same_line = other == dtype
    return Difference(
        total=len(all_a),
        differing=differing,
        max_ulp=max_ulp if same_line else None,
        mean_ulp=ulp_sum / max(1, differing - nonfinite) if same_line else None,
        max_abs=max_abs,
        max_rel=max_rel,
        nonfinite=nonfinite,
        nans=nans,
        beyond=beyond + nonfinite if tolerance else None,
        histogram=tuple(np.trim_zeros(histogram, "b").tolist()) if same_line else (),
    )

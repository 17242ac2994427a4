"""How far apart two tensors are."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    """A pair of finite values passes when it is within `ulp`, or within `atol + rtol * |baseline|`."""

    ulp: int | None = None
    atol: float | None = None
    rtol: float | None = None


@dataclass(frozen=True)
class Difference:
    """Counts are of real values, so a complex element counts twice.

    +0 and -0 differ, by 0 ULP; so do two NaNs with other payloads. A NaN or an infinity against anything else is
    `nonfinite`: it is left out of the ULP and error figures, and is beyond every tolerance.
    """

    total: int
    differing: int
    max_ulp: int | None  # None where the dtypes differ
    mean_ulp: float | None  # over the differing values that have a distance
    max_abs: float
    max_rel: float  # |a - b| / max(|a|, |b|)
    nonfinite: int
    nans: int  # NaN on both sides
    beyond: int | None = None  # values outside the tolerance, if one was given
    histogram: tuple[int, ...] = ()  # [k] counts differing values whose distance has k bits: 0, 1, 2-3, 4-7...

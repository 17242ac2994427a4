"""How far apart two tensors are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

# values: exact. sketch: an estimate for this tensor. phase: one for all that differ in its phase, as one tensor.
# sample: exact for the sampled values, which may miss the larger part of the error.
ErrorSource = Literal["values", "sketch", "phase", "sample"]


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


@dataclass(frozen=True)
class L2Error:
    """|a - b| and |a| in the L2 norm, where a is the baseline's. Both are NaN if a NaN or an infinity spoils them."""

    error: float
    norm: float
    source: ErrorSource
    tensors: int = 1
    at_most: bool = False  # the error is too small for the sketches to show, and this is a bound

    @property
    def relative(self) -> float:
        if self.norm:
            return self.error / self.norm
        return math.inf if self.error else 0.0

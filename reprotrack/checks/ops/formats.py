"""Float formats, and arrays in one of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from reprotrack.numerics.dtypes import DTYPES


@dataclass(frozen=True)
class FloatFormat:
    name: str

    @property
    def u(self) -> float:
        """The unit roundoff, by its usual letter: the largest relative error of one rounding, half an ULP at 1."""
        return 2.0 ** -(DTYPES[self.name].mantissa + 1)

    @property
    def working_u(self) -> float:
        """Inside one function, 16-bit formats are computed in float32."""
        return min(self.u, 2.0**-24)

    @property
    def largest(self) -> float:
        return (2 - 2 * self.u) * 2.0 ** DTYPES[self.name].bias

    @property
    def floor(self) -> float:
        """What underflow may lose. Many backends flush subnormals to zero, but none those of float16."""
        smallest_normal = 2.0 ** (1 - DTYPES[self.name].bias)
        if self.name == "float16":
            return smallest_normal * 2 * self.u
        return smallest_normal

    @property
    def wide(self) -> np.dtype:
        """The reference's dtype."""
        return np.dtype(np.longdouble if self.name == "float64" else np.float64)

    @property
    def reference_is_wider(self) -> bool:
        """False for float64 where long double is the same type, as on Windows and Apple silicon."""
        return bool(np.finfo(self.wide).eps < self.u)


@dataclass(frozen=True, eq=False)
class TypedArray:
    """An array with the name of its dtype, since numpy has no bfloat16."""

    stored: np.ndarray  # bfloat16 as 16-bit integers
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].kind == "float"

    def numbers(self) -> np.ndarray:
        """The values, in a dtype that numpy can compute with."""
        if self.dtype == "bfloat16":
            return np.asarray(self.stored.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
        return self.stored


def rounded(numbers: np.ndarray, dtype: str) -> TypedArray:
    with np.errstate(all="ignore"):
        if dtype != "bfloat16":
            return TypedArray(np.asarray(numbers).astype(dtype, order="C"), dtype)
        # Rounded once, in float64, to 8 bits or to the subnormals' spacing; the float32 is then exact.
        wide = np.asarray(numbers).astype(np.float64, order="C")
        spacing = np.maximum(np.frexp(wide)[1] - 8, -133)
        single = np.asarray(np.ldexp(np.rint(np.ldexp(wide, -spacing)), spacing), np.float32)
        return TypedArray(np.asarray(single.view(np.uint32) >> np.uint32(16), np.uint16), dtype)

"""Says whether one backend's result is ordinary rounding."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from reprotrack.checks.ops.cases import Case
from reprotrack.checks.ops.formats import Format, Values, rounded
from reprotrack.checks.ops.references import Expected, exact_result, expect
from reprotrack.numerics.difference import Difference
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import difference

# unclear: past the usual bound, but some order of additions could explain it.
Status = Literal["rounding", "unclear", "beyond"]
STATUSES: tuple[Status, ...] = ("rounding", "unclear", "beyond")


@dataclass(frozen=True)
class Example:
    index: tuple[int, ...]
    value: float
    expected: float
    bound: float


@dataclass(frozen=True)
class Judgement:
    status: Status
    outside: int = 0  # values past the usual bound
    bound_used: float | None = None  # the largest error, as a share of the usual bound
    mean_abs: float | None = None  # against the reference before it is rounded
    difference: Difference | None = None  # against the reference rounded to the result's dtype
    example: Example | None = None  # the worst value outside
    problem: str | None = None  # why values could not be compared


def apart(a: Values, b: Values) -> Difference:
    return difference(a.stored, b.stored, a.dtype, candidate_dtype=b.dtype)


def _grades(result: np.ndarray, expected: Expected, form: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each value its index in STATUSES, and its error as a share of the usual bound."""
    value = expected.value
    finite = np.isfinite(result) & np.isfinite(value)
    error = np.where(finite, np.abs(result - value), 0)
    same = (result == value) | (np.isnan(result) & np.isnan(value))
    out_of_range = (result == np.sign(value) * np.inf) & (np.abs(value) + expected.usual > form.largest)
    excused = same | out_of_range | (~np.isfinite(result) & expected.may_overflow)
    usual, possible = (finite & (error <= bound) for bound in (expected.usual, expected.worst))
    return np.where(excused | usual, 0, np.where(possible, 1, 2)), np.where(error > 0, error / expected.usual, 0)


class Judge:
    """Of one case. The reference is computed once, for all backends."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._inputs = [values.numbers() for values in case.inputs]
        self._expected: dict[tuple[bool, bool], Expected] = {}

    @cached_property
    def _exact(self) -> np.ndarray:
        return exact_result(self._case.op, self._inputs, self._case.axis, self._case.keepdim)

    @cached_property
    def _flushed(self) -> list[np.ndarray] | None:
        """The inputs as a backend sees them that reads subnormals as zero; None where that changes nothing."""
        small = [(np.abs(x) < Format(self._case.dtype).floor) & (x != 0) for x in self._inputs]
        return (
            [np.where(tiny, x * 0, x) for x, tiny in zip(self._inputs, small, strict=True)]
            if any(map(np.any, small))
            else None
        )

    def _expect(self, tf32: bool, flushed: list[np.ndarray] | None = None) -> Expected:
        case, key = self._case, (tf32 and self._case.op == "matmul", bool(flushed))
        if key not in self._expected:
            inputs = flushed or self._inputs
            self._expected[key] = expect(case.op, inputs, case.dtype, case.axis, case.keepdim, tf32=tf32)
        return self._expected[key]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._expect(False).value if self._case.inputs[0].is_float else self._exact).shape

    def judge(self, result: Values, *, tf32: bool = False) -> Judgement:
        of_floats, kind = self._case.inputs[0].is_float, DTYPES.get(result.dtype)
        # Jittor has no arrays without axes.
        if result.stored.shape != self.shape and (result.stored.shape, self.shape) != ((1,), ()):
            return Judgement("beyond", problem=f"its shape is {result.stored.shape}, not {self.shape}")
        if kind is None or kind.components > 1 or (of_floats and not result.is_float):
            return Judgement("beyond", problem=f"it gave {result.dtype} for {self._case.dtype}")
        result = Values(result.stored.reshape(self.shape), result.dtype)
        with np.errstate(all="ignore"):
            return self._judge_floats(result, tf32) if of_floats else self._judge_integers(result)

    def _judge_floats(self, result: Values, tf32: bool) -> Judgement:
        form, expected = Format(self._case.dtype), self._expect(tf32)
        numbers = result.numbers().astype(form.wide)
        grades, shares = _grades(numbers, expected, form)
        if grades.any() and self._flushed:
            other_grades, other_shares = _grades(numbers, self._expect(tf32, self._flushed), form)
            grades, shares = np.minimum(grades, other_grades), np.minimum(shares, other_shares)
        grade, example = int(grades.max(initial=0)), None
        if grade:
            at = np.unravel_index(np.where(grades == grade, shares, -1).argmax(), self.shape)
            example = Example(tuple(map(int, at)), *(float(x[at]) for x in (numbers, expected.value, expected.usual)))
        errors = np.abs(numbers - expected.value)
        return Judgement(
            STATUSES[grade],
            int(np.count_nonzero(grades)),
            float(shares.max(initial=0)),
            float(np.sum(errors, where=np.isfinite(errors)) / max(1, errors.size)),
            apart(rounded(expected.value, result.dtype), result),
            example,
        )

    def _judge_integers(self, result: Values) -> Judgement:
        """Exact, after wrapping to the result's type if that is no narrower than the input's."""
        wraps = not result.is_float and DTYPES[result.dtype].size >= DTYPES[self._case.dtype].size
        expected = rounded(self._exact, result.dtype) if wraps else Values(self._exact, self._exact.dtype.name)
        wrong, example = np.asarray(result.numbers() != expected.stored), None
        if wrong.any():
            at = np.unravel_index(wrong.argmax(), self.shape)
            example = Example(tuple(map(int, at)), result.numbers()[at].item(), expected.stored[at].item(), 0)
        status: Status = "beyond" if example else "rounding"
        return Judgement(status, int(wrong.sum()), difference=apart(expected, result), example=example)

"""Says whether one backend's result is ordinary rounding."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from reprotrack.checks.ops.cases import OpCase, Shape
from reprotrack.checks.ops.error_bounds import Expected, exact_result, expect
from reprotrack.checks.ops.formats import FloatFormat, TypedArray, rounded
from reprotrack.numerics.difference import Difference
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import difference
from reprotrack.results.checks import DifferenceFigures
from reprotrack.results.ops import GRADES, GradedResult, WrongValue


def difference_between(one: TypedArray, other: TypedArray) -> Difference:
    return difference(one.stored, other.stored, one.dtype, candidate_dtype=other.dtype)


class _ValueGrades(NamedTuple):
    grades: np.ndarray  # for each value, an index into GRADES
    shares: np.ndarray  # each value's error, as a share of the usual bound


def _grade_values(result: np.ndarray, expected: Expected, form: FloatFormat) -> _ValueGrades:
    truth = expected.value
    finite = np.isfinite(result) & np.isfinite(truth)
    error = np.where(finite, np.abs(result - truth), 0)

    same = (result == truth) | (np.isnan(result) & np.isnan(truth))
    rightly_infinite = (result == np.sign(truth) * np.inf) & (np.abs(truth) + expected.usual > form.largest)
    overflowed_on_the_way = ~np.isfinite(result) & expected.may_overflow
    rounding = same | rightly_infinite | overflowed_on_the_way | (finite & (error <= expected.usual))
    unclear = finite & (error <= expected.worst)

    grades = np.where(unclear, GRADES.index("unclear"), GRADES.index("beyond"))
    grades = np.where(rounding, GRADES.index("rounding"), grades)
    return _ValueGrades(grades, np.where(error > 0, error / expected.usual, 0))


def _index_of_largest(values: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(values.argmax(), values.shape)))


class Grader:
    """Grades the results of one case. The reference is computed once, for all backends.

    A result is as bad as its worst value. Floats are graded by the bounds of error_bounds.py; a value that fails gets
    a second chance against the reference for inputs whose subnormals read as zero. Integers must be exact.
    """

    def __init__(self, case: OpCase) -> None:
        self._case = case
        self._is_float = case.inputs[0].is_float
        self._inputs = [array.numbers() for array in case.inputs]
        self._references: dict[tuple[bool, bool], Expected] = {}

    @property
    def result_shape(self) -> Shape:
        if self._is_float:
            return self._reference().value.shape
        return self._exact.shape

    def grade(self, backend: str, result: TypedArray, *, tf32: bool = False) -> GradedResult:
        if problem := self._why_incomparable(result):
            return GradedResult(backend, "beyond", problem=problem)
        result = TypedArray(result.stored.reshape(self.result_shape), result.dtype)
        with np.errstate(all="ignore"):
            if self._is_float:
                return self._grade_floats(backend, result, tf32)
            return self._grade_integers(backend, result)

    def _why_incomparable(self, result: TypedArray) -> str | None:
        is_boxed_scalar = result.shape == (1,) and self.result_shape == ()  # Jittor has no arrays without axes
        if result.shape != self.result_shape and not is_boxed_scalar:
            return f"its shape is {result.shape}, not {self.result_shape}"
        is_real = result.dtype in DTYPES and DTYPES[result.dtype].components == 1
        if not is_real or (self._is_float and not result.is_float):
            return f"it gave {result.dtype} for {self._case.dtype}"
        return None

    @cached_property
    def _exact(self) -> np.ndarray:
        return exact_result(self._case.op, self._inputs, self._case.axis, self._case.keepdim)

    @cached_property
    def _flushed_inputs(self) -> list[np.ndarray]:
        """As a backend sees them that reads subnormals as zero. Empty where that changes nothing."""
        floor = FloatFormat(self._case.dtype).floor
        subnormal = [(np.abs(values) < floor) & (values != 0) for values in self._inputs]
        if not any(mask.any() for mask in subnormal):
            return []
        # Multiplying keeps the sign of the zero.
        return [np.where(mask, values * 0, values) for values, mask in zip(self._inputs, subnormal, strict=True)]

    def _reference(self, *, tf32: bool = False, flushed: bool = False) -> Expected:
        case = self._case
        tf32 = tf32 and case.op == "matmul"  # so that the other operations share one reference
        if (tf32, flushed) not in self._references:
            inputs = self._flushed_inputs if flushed else self._inputs
            self._references[tf32, flushed] = expect(case.op, inputs, case.dtype, case.axis, case.keepdim, tf32=tf32)
        return self._references[tf32, flushed]

    def _grade_floats(self, backend: str, result: TypedArray, tf32: bool) -> GradedResult:
        form = FloatFormat(self._case.dtype)
        expected = self._reference(tf32=tf32)
        numbers = result.numbers().astype(form.wide)
        grades, shares = _grade_values(numbers, expected, form)
        if grades.any() and self._flushed_inputs:
            flushed = _grade_values(numbers, self._reference(tf32=tf32, flushed=True), form)
            grades = np.minimum(grades, flushed.grades)
            shares = np.minimum(shares, flushed.shares)
        worst = int(grades.max(initial=0))
        example = None
        if worst:
            at = _index_of_largest(np.where(grades == worst, shares, -1))
            example = WrongValue(at, float(numbers[at]), float(expected.value[at]), float(expected.usual[at]))
        errors = np.abs(numbers - expected.value)
        return GradedResult(
            backend,
            GRADES[worst],
            outside=int(np.count_nonzero(grades)),
            bound_used=float(shares.max(initial=0)),
            mean_abs=float(np.sum(errors, where=np.isfinite(errors)) / max(1, errors.size)),
            error=DifferenceFigures.of(difference_between(rounded(expected.value, result.dtype), result)),
            example=example,
        )

    def _grade_integers(self, backend: str, result: TypedArray) -> GradedResult:
        """Exact, after wrapping to the result's type if that is no narrower than the input's."""
        if not result.is_float and DTYPES[result.dtype].size >= DTYPES[self._case.dtype].size:
            expected = rounded(self._exact, result.dtype)
        else:
            expected = TypedArray(self._exact, self._exact.dtype.name)
        error = DifferenceFigures.of(difference_between(expected, result))
        wrong = np.asarray(result.numbers() != expected.stored)
        if not wrong.any():
            return GradedResult(backend, "rounding", error=error)
        at = _index_of_largest(wrong)
        example = WrongValue(at, result.numbers()[at].item(), expected.stored[at].item(), bound=0)
        return GradedResult(backend, "beyond", outside=int(wrong.sum()), error=error, example=example)

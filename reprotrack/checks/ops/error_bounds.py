"""Each operation's true result, and how far from it rounding can take a backend. docs/checks.md states the bounds.

There are two bounds. `usual` covers the ways in which libraries are known to compute. `worst` covers any order of
additions in the input's own precision; for long sums it is too wide to clear a result, but it can still convict one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from reprotrack.checks.ops.catalogue import BINARY, REDUCTIONS
from reprotrack.checks.ops.formats import FloatFormat

Array = np.ndarray

_TF32_STEP = 2.0**-10  # tensor cores may truncate, so each factor can lose a whole step


@dataclass(frozen=True, eq=False)
class Expected:
    """A true result, with the two bounds on the absolute error of each value."""

    value: Array
    usual: Array
    worst: Array
    may_overflow: Array | bool = False  # on the way, in some order, although the result may be in range

    def then(self, value: Array, bound: Callable[[Array], Array]) -> Expected:
        """A result computed from this one, whose error is `bound` of this one's."""
        return Expected(value, bound(self.usual), bound(self.worst), self.may_overflow)


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def _function_error(form: FloatFormat) -> float:
    """Relative, of one library function: 8 ULP in float32 and float64, 2 ULP in the 16-bit formats."""
    return 4 * form.u + 12 * form.working_u


def _accumulated(
    form: FloatFormat, value: Array, *, count: Array | int, total: Array, peak: Array, length: Array, drift: Array
) -> Expected:
    """The bounds of `value`, a sum of `count` terms.

    `total` adds their magnitudes, `peak` is the largest partial sum, `length` their 2-norm, and `drift` the error that
    a plain loop really makes.
    """
    size = np.abs(_finite(value))
    worst = np.expm1(np.minimum((count + 2) * form.u, 50)) * total
    usual = form.u * ((np.log2(np.maximum(count, 1)) + 4) * total + 2 * np.sqrt(count) * peak) + drift
    # A result with no digits left is never cleared, whatever made it so.
    usual = np.minimum(np.minimum(usual, worst), np.maximum(size, length) / 8)
    underflow = count * form.floor
    terms_of_one_sign = total / 2 + size / 2  # what some order of additions reaches
    return Expected(value, usual + underflow, worst + underflow, terms_of_one_sign + usual > form.largest)


def _loop_errors(form: FloatFormat, terms: Array, partial: Array, axis: int) -> Array:
    """Where roundings all go one way, as with equal terms, a loop's error grows faster than chance would have it."""
    if form.name == "bfloat16":
        return np.zeros_like(partial)
    return np.abs(_finite(np.add.accumulate(terms.astype(form.name), axis) - partial))


def _sum(form: FloatFormat, terms: Array, axis: int) -> Expected:
    finite = _finite(terms)
    partial = finite.cumsum(axis)
    return _accumulated(
        form,
        terms.sum(axis, keepdims=True),
        count=terms.shape[axis],
        total=np.abs(finite).sum(axis, keepdims=True),
        peak=np.abs(partial).max(axis, keepdims=True, initial=0),
        length=np.sqrt(np.square(finite).sum(axis, keepdims=True)),
        drift=_loop_errors(form, finite, partial, axis).max(axis, keepdims=True, initial=0),
    )


def _cumsum(form: FloatFormat, terms: Array, axis: int) -> Expected:
    finite = _finite(terms)
    partial = finite.cumsum(axis)
    later_axes = tuple(range(1, terms.ndim - axis))
    return _accumulated(
        form,
        terms.cumsum(axis),
        count=np.expand_dims(np.arange(1, terms.shape[axis] + 1), later_axes),
        total=np.abs(finite).cumsum(axis),
        peak=np.maximum.accumulate(np.abs(partial), axis),
        length=np.sqrt(np.square(finite).cumsum(axis)),
        drift=np.maximum.accumulate(_loop_errors(form, finite, partial, axis), axis),
    )


def _matmul(form: FloatFormat, a: Array, b: Array, tf32: bool) -> Expected:
    left, right = np.abs(_finite(a)), np.abs(_finite(b))
    value = np.asarray(a @ b)
    total = np.asarray(left @ right)
    count = a.shape[-1]
    # The partial sums are too many to compute, so the drift is that of a sum that grows evenly and always rounds up.
    drift = form.u * count * np.abs(_finite(value)) / 2
    length = np.sqrt(left**2 @ right**2)
    product = _accumulated(form, value, count=count, total=total, peak=total, length=length, drift=drift)
    if tf32 and form.name == "float32":
        return product.then(value, lambda error: error + 2 * _TF32_STEP * total)
    return product


def _mean(form: FloatFormat, x: Array, axis: int) -> Expected:
    total = _sum(form, x, axis)
    count = x.shape[axis]
    mean = total.value / count
    return total.then(mean, lambda error: error / count + _function_error(form) * np.abs(mean) + form.floor)


def _var(form: FloatFormat, x: Array, axis: int) -> Expected:
    mean = _mean(form, x, axis)
    spread = _mean(form, np.square(x - mean.value), axis)

    def bound(of_spread: Array, of_mean: Array) -> Array:
        """A one-pass method carries the mean's error into every deviation."""
        return of_spread + of_mean * (2 * np.sqrt(spread.value) + of_mean)

    overflow = spread.may_overflow | mean.may_overflow | np.isinf(spread.value)
    return Expected(spread.value, bound(spread.usual, mean.usual), bound(spread.worst, mean.worst), overflow)


def _norm(form: FloatFormat, x: Array, axis: int) -> Expected:
    squares = _sum(form, np.square(x), axis)
    norm = np.sqrt(squares.value)
    return squares.then(norm, lambda error: np.fmin(error / norm, np.sqrt(error)) + _function_error(form) * norm)


def _exponentials(form: FloatFormat, shifted: Array, axis: int) -> tuple[Array, Array, Expected]:
    """exp(shifted), each one's error, and their sum. These errors are of the logarithm, so relative while small."""
    powers = np.exp(shifted)
    each = _function_error(form) + (form.u + 4 * form.working_u) * np.abs(_finite(shifted))
    total = _sum(form, powers, axis)
    carried = _finite(powers * each).sum(axis, keepdims=True)

    def bound(error: Array) -> Array:
        relative = np.fmin((error + carried) / total.value, 1)
        return -np.log1p(-relative)

    return powers, each, total.then(total.value, bound)


def _softmax(form: FloatFormat, x: Array, axis: int) -> Expected:
    powers, each, total = _exponentials(form, x - x.max(axis, keepdims=True, initial=-np.inf), axis)
    shares = powers / total.value

    def bound(error: Array) -> Array:
        relative = np.expm1(each + error + 4 * form.u)
        return np.where(shares > 0, np.fmin(shares * relative, 1), 0) + form.floor

    return total.then(shares, bound)


def _logsumexp(form: FloatFormat, x: Array, axis: int) -> Expected:
    top = _finite(x.max(axis, keepdims=True, initial=-np.inf))
    _, _, total = _exponentials(form, x - top, axis)
    rest = np.log(total.value)
    return total.then(top + rest, lambda error: error + _function_error(form) * np.abs(rest) + 2 * form.u * np.abs(top))


def _within(form: FloatFormat, value: Array, relative: float, absolute: Array | float = 0) -> Expected:
    bound = relative * np.abs(value) + absolute + form.floor
    return Expected(value, bound, bound)


_WITH_AXIS: dict[str, Callable[[FloatFormat, Array, int], Expected]] = {
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "norm": _norm,
    "max": lambda form, x, axis: _within(form, x.max(axis, keepdims=True), 0),
    "min": lambda form, x, axis: _within(form, x.min(axis, keepdims=True), 0),
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "softmax": _softmax,
}
# Each function f, and |x f'(x)| from x and f(x): what a relative error in the argument becomes. For sin and cos it is
# capped, or any result would pass for a large angle.
_ELEMENTWISE: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "exp": (np.exp, lambda x, f: x * f),
    "log": (np.log, lambda x, f: np.ones_like(x)),
    "sqrt": (np.sqrt, lambda x, f: f / 2),
    "tanh": (np.tanh, lambda x, f: x * (1 - f * f)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda x, f: x * f * (1 - f)),
    "sin": (np.sin, lambda x, f: np.clip(x, -1024, 1024)),
    "cos": (np.cos, lambda x, f: np.clip(x, -1024, 1024)),
}
# Each operator, and its error in units of u. Division is often done by a reciprocal.
_OPERATORS: dict[str, tuple[np.ufunc, int]] = {"add": (np.add, 2), "mul": (np.multiply, 2), "div": (np.divide, 6)}


def _elementwise(form: FloatFormat, op: str, x: Array) -> Expected:
    function, slope = _ELEMENTWISE[op]
    value = function(x)
    absolute = 4 * form.working_u * np.abs(_finite(slope(x, value)))
    if op == "sigmoid":
        absolute += 2 / form.largest  # 1 / (1 + exp(-x)) is 0 once the power overflows
    return _within(form, value, _function_error(form), absolute)


def expect(op: str, inputs: Sequence[Array], dtype: str, axis: int, keepdim: bool, *, tf32: bool = False) -> Expected:
    """For float input, with `axis` counted from 0."""
    form = FloatFormat(dtype)
    with np.errstate(all="ignore"):
        x, *others = (values.astype(form.wide) for values in inputs)
        if op == "matmul":
            expected = _matmul(form, x, others[0], tf32)
        elif op in BINARY:
            operator, roundings = _OPERATORS[op]
            expected = _within(form, operator(x, others[0]), roundings * form.u)
        elif op in _ELEMENTWISE:
            expected = _elementwise(form, op, x)
        else:
            expected = _WITH_AXIS[op](form, x, axis)
        if not form.reference_is_wider:
            expected = expected.then(expected.value, lambda error: 2 * error)
    if op in REDUCTIONS and not keepdim:
        parts = np.broadcast_arrays(expected.value, expected.usual, expected.worst, expected.may_overflow)
        return Expected(*(part.squeeze(axis) for part in parts))
    return expected


def exact_result(op: str, inputs: Sequence[Array], axis: int, keepdim: bool) -> Array:
    """For integer input. Sums and products wrap at 64 bits, so they are right in every narrower type too."""
    wide = np.uint64 if inputs[0].dtype.kind == "u" else np.int64
    x, *others = (values.astype(wide) for values in inputs)
    if op == "matmul":
        return np.asarray(x @ others[0])
    if op in BINARY:
        operator, _ = _OPERATORS[op]
        return np.asarray(operator(x, others[0]))
    if op == "cumsum":
        return x.cumsum(axis)
    return np.asarray(getattr(x, op)(axis, keepdims=keepdim))

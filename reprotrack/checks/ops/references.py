"""Each operation's true result, and how far from it rounding can take a backend. docs/checks.md states the bounds.

There are two bounds. `usual` covers the ways in which libraries are known to compute. `worst` covers any order of
additions in the input's own precision; for long sums it is too wide to clear a result, but it can still convict one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from reprotrack.checks.ops.formats import Format
from reprotrack.checks.ops.table import BINARY, REDUCTIONS

Array = np.ndarray

_TF32_STEP = 2.0**-10  # tensor cores may truncate, so each factor can lose a whole step


@dataclass(frozen=True, eq=False)
class Expected:
    value: Array
    usual: Array
    worst: Array
    may_overflow: Array | bool = False  # on the way, in some order, although the result may be in range

    def then(self, value: Array, bound: Callable[[Array], Array]) -> Expected:
        """A result computed from this one, whose error is `bound` of this one's."""
        return Expected(value, bound(self.usual), bound(self.worst), self.may_overflow)


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def _function_error(form: Format) -> float:
    """Relative, of one library function: 8 ULP in float32 and float64, 2 ULP in the 16-bit formats."""
    return 4 * form.u + 12 * form.working_u


def _accumulated(
    form: Format, value: Array, count: Array | int, total: Array, peak: Array, length: Array, drift: Array | float = 0
) -> Expected:
    """For a sum of `count` terms: `total` adds their magnitudes, `length` is their 2-norm, `peak` the largest partial
    sum, and `drift` the error that a plain loop really makes."""
    size, underflow = np.abs(_finite(value)), count * form.floor
    worst = np.expm1(np.minimum((count + 2) * form.u, 50)) * total
    usual = form.u * ((np.log2(np.maximum(count, 1)) + 4) * total + 2 * np.sqrt(count) * peak) + drift
    # A result with no digits left is never cleared, whatever made it so.
    usual = np.minimum(np.minimum(usual, worst), np.maximum(size, length) / 8)
    return Expected(value, usual + underflow, worst + underflow, total / 2 + size / 2 + usual > form.largest)


def _loop_errors(form: Format, terms: Array, partial: Array, axis: int) -> Array:
    """Where roundings all go one way, as with equal terms, a loop's error grows faster than chance would have it."""
    if form.name == "bfloat16":
        return np.zeros_like(partial)
    return np.abs(_finite(np.add.accumulate(terms.astype(form.name), axis) - partial))


def _sum(form: Format, terms: Array, axis: int) -> Expected:
    finite = _finite(terms)
    partial = finite.cumsum(axis)
    return _accumulated(
        form,
        terms.sum(axis, keepdims=True),
        terms.shape[axis],
        np.abs(finite).sum(axis, keepdims=True),
        np.abs(partial).max(axis, keepdims=True, initial=0),
        np.sqrt(np.square(finite).sum(axis, keepdims=True)),
        _loop_errors(form, finite, partial, axis).max(axis, keepdims=True, initial=0),
    )


def _cumsum(form: Format, terms: Array, axis: int) -> Expected:
    finite = _finite(terms)
    partial = finite.cumsum(axis)
    return _accumulated(
        form,
        terms.cumsum(axis),
        np.arange(1, terms.shape[axis] + 1).reshape(-1, *[1] * (terms.ndim - 1 - axis)),
        np.abs(finite).cumsum(axis),
        np.maximum.accumulate(np.abs(partial), axis),
        np.sqrt(np.square(finite).cumsum(axis)),
        np.maximum.accumulate(_loop_errors(form, finite, partial, axis), axis),
    )


def _matmul(form: Format, a: Array, b: Array, tf32: bool) -> Expected:
    left, right = np.abs(_finite(a)), np.abs(_finite(b))
    value, total, count = np.asarray(a @ b), np.asarray(left @ right), a.shape[-1]
    # The partial sums are too many to compute, so the drift is that of a sum that grows evenly and always rounds up.
    drift = form.u * count * np.abs(_finite(value)) / 2
    product = _accumulated(form, value, count, total, total, np.sqrt(left**2 @ right**2), drift)
    lost = 2 * _TF32_STEP * total if tf32 and form.name == "float32" else 0
    return product.then(product.value, lambda error: error + lost)


def _mean(form: Format, x: Array, axis: int) -> Expected:
    total, count = _sum(form, x, axis), x.shape[axis]
    mean = total.value / count
    return total.then(mean, lambda error: error / count + _function_error(form) * np.abs(mean) + form.floor)


def _var(form: Format, x: Array, axis: int) -> Expected:
    mean = _mean(form, x, axis)
    spread = _mean(form, np.square(x - mean.value), axis)

    def bound(of_spread: Array, of_mean: Array) -> Array:
        """A one-pass method carries the mean's error into every deviation."""
        return of_spread + of_mean * (2 * np.sqrt(spread.value) + of_mean)

    overflow = spread.may_overflow | mean.may_overflow | np.isinf(spread.value)
    return Expected(spread.value, bound(spread.usual, mean.usual), bound(spread.worst, mean.worst), overflow)


def _norm(form: Format, x: Array, axis: int) -> Expected:
    squares = _sum(form, np.square(x), axis)
    norm = np.sqrt(squares.value)
    return squares.then(norm, lambda error: np.fmin(error / norm, np.sqrt(error)) + _function_error(form) * norm)


def _exponentials(form: Format, shifted: Array, axis: int) -> tuple[Array, Array, Expected]:
    """exp(shifted), each one's error, and their sum. These errors are of the logarithm, so relative while small."""
    powers = np.exp(shifted)
    each = _function_error(form) + (form.u + 4 * form.working_u) * np.abs(_finite(shifted))
    total = _sum(form, powers, axis)
    carried = _finite(powers * each).sum(axis, keepdims=True)
    return powers, each, total.then(total.value, lambda error: -np.log1p(-np.fmin((error + carried) / total.value, 1)))


def _softmax(form: Format, x: Array, axis: int) -> Expected:
    powers, each, total = _exponentials(form, x - x.max(axis, keepdims=True, initial=-np.inf), axis)
    shares = powers / total.value

    def bound(error: Array) -> Array:
        return np.where(shares > 0, np.fmin(shares * np.expm1(each + error + 4 * form.u), 1), 0) + form.floor

    return total.then(shares, bound)


def _logsumexp(form: Format, x: Array, axis: int) -> Expected:
    top = _finite(x.max(axis, keepdims=True, initial=-np.inf))
    total = _exponentials(form, x - top, axis)[2]
    rest = np.log(total.value)
    return total.then(top + rest, lambda error: error + _function_error(form) * np.abs(rest) + 2 * form.u * np.abs(top))


def _within(form: Format, value: Array, relative: float, absolute: Array | float = 0) -> Expected:
    bound = relative * np.abs(value) + absolute + form.floor
    return Expected(value, bound, bound)


_ALONG_AXIS: dict[str, Callable[[Format, Array, int], Expected]] = {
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


def _elementwise(form: Format, op: str, x: Array) -> Expected:
    function, slope = _ELEMENTWISE[op]
    value = function(x)
    absolute = 4 * form.working_u * np.abs(_finite(slope(x, value)))
    if op == "sigmoid":
        absolute += 2 / form.largest  # 1 / (1 + exp(-x)) is 0 once the power overflows
    return _within(form, value, _function_error(form), absolute)


def expect(op: str, inputs: Sequence[Array], dtype: str, axis: int, keepdim: bool, *, tf32: bool = False) -> Expected:
    """For float input, with `axis` counted from 0."""
    form = Format(dtype)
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
            expected = _ALONG_AXIS[op](form, x, axis)
        if not form.reference_is_wider:
            expected = expected.then(expected.value, lambda error: 2 * error)
    if op in REDUCTIONS and not keepdim:
        parts = np.broadcast_arrays(expected.value, expected.usual, expected.worst, expected.may_overflow)
        return Expected(*(part.squeeze(axis) for part in parts))
    return expected


def exact_result(op: str, inputs: Sequence[Array], axis: int, keepdim: bool) -> Array:
    """For integer input. Sums and products wrap at 64 bits, so they are right in every narrower type too."""
    x, *others = (values.astype(np.uint64 if values.dtype.kind == "u" else np.int64) for values in inputs)
    if op in BINARY:
        return np.asarray((np.matmul if op == "matmul" else _OPERATORS[op][0])(x, others[0]))
    return x.cumsum(axis) if op == "cumsum" else np.asarray(getattr(x, op)(axis, keepdims=keepdim))

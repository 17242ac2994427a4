"""Turns the user's arrays, or generated ones, into the cases to run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from reprotrack.checks.ops.formats import Values, rounded
from reprotrack.checks.ops.table import ALONG_AXIS, BINARY, EXACT_ON_INTEGERS, FLOATS, OPERATIONS, REDUCTIONS
from reprotrack.diff.arrays import read_arrays
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.dtypes import DTYPES

MAX_VALUES = 1 << 26  # of one input or result; the reference holds several float64 copies
MAX_ARRAYS = 16
DEFAULT_SHAPE = (32, 48, 64)


@dataclass(frozen=True)
class OpsPlan:
    file: str | None = None
    arrays: tuple[str, ...] = ()  # all, if empty
    operations: tuple[str, ...] = ()  # all, if empty
    axis: int | None = -1  # None flattens
    keepdim: bool = False
    dtype: str | None = None
    shape: tuple[int, ...] = DEFAULT_SHAPE
    seed: int = 0
    tf32: bool = False


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    label: str  # of the inputs
    inputs: tuple[Values, ...]
    axis: int = 0  # counted from 0
    keepdim: bool = False

    @property
    def dtype(self) -> str:
        return self.inputs[0].dtype


class _Unfit(Exception):
    """This operation cannot run on this array."""


def _refuse(message: str) -> ReprotrackError:
    return ReprotrackError(message, "bad-ops-input")


def _generate(plan: OpsPlan) -> dict[str, Values]:
    if math.prod(filter(None, plan.shape)) > MAX_VALUES or len(plan.shape) > 8:
        raise _refuse(f"--shape {plan.shape} is too large. Use at most 8 axes and {MAX_VALUES:,} values.")
    return {"x": rounded(np.random.default_rng(plan.seed).standard_normal(plan.shape), plan.dtype or "float32")}


def _read(plan: OpsPlan, path: str, notes: list[str]) -> dict[str, Values]:
    arrays = read_arrays(path)
    usable: dict[str, Values] = {}
    for name in plan.arrays:
        if name not in arrays:
            names = get_close_matches(name, arrays, 5, 0)
            raise _refuse(f'{path} has no array "{name}". Choose with --array, from: {", ".join(names)}.')
    for name in plan.arrays or arrays:
        array = arrays[name]
        kind = DTYPES.get(array.dtype)
        problem = None
        if kind is None or kind.components > 1:
            problem = f'"{name}" has dtype {array.dtype}; ops takes real numbers'
        elif array.dtype.startswith("float8") and not plan.dtype:
            problem = f'"{name}" has dtype {array.dtype}; convert it with --dtype'
        elif math.prod(array.shape) > MAX_VALUES:
            problem = f'"{name}" has more than {MAX_VALUES:,} values; save a part of it'
        if problem and plan.arrays:
            raise _refuse(f"{problem}.")
        if problem:
            notes.append(problem)
            continue
        if len(usable) == MAX_ARRAYS:
            raise _refuse(f"{path} has {len(arrays)} arrays. Choose at most {MAX_ARRAYS} with --array.")
        dtype = plan.dtype or ("uint8" if array.dtype == "bool" else array.dtype)
        usable[name] = rounded(np.atleast_1d(array.to_numpy()), dtype)
    if not usable:
        raise _refuse(f"{path} has no array to compute with. {'; '.join(notes[:3]) or 'It is empty'}.")
    return usable


def _for_operation(op: str, inputs: Sequence[Values]) -> tuple[Values, ...]:
    """Frameworks promote integers each in their own way, so those that need a float get the same one here."""
    if inputs[0].dtype in FLOATS or op in EXACT_ON_INTEGERS:
        return tuple(inputs)
    exact = all(np.array_equal(values.stored.astype(np.float32), values.stored) for values in inputs)
    return tuple(rounded(values.stored, "float32" if exact else "float64") for values in inputs)


def _unary(plan: OpsPlan, op: str, name: str, x: Values) -> Case:
    if op not in (*REDUCTIONS, *ALONG_AXIS):
        if op in ("log", "sqrt") and plan.file is None:
            name, x = f"|{name}|", rounded(np.abs(x.numbers()), x.dtype)
        return Case(op, name, _for_operation(op, [x]))
    axis = plan.axis
    if axis is None:
        x, axis = Values(x.stored.reshape(-1), x.dtype), 0
    shape = x.stored.shape
    if not -len(shape) <= axis < len(shape):
        raise _Unfit(f'"{name}" of shape {shape} has no axis {axis}')
    if op in ("max", "min") and not shape[axis]:
        raise _Unfit(f'"{name}" has no {op}: its axis {axis} is empty')
    if math.prod(filter(None, shape)) > MAX_VALUES:
        raise _Unfit(f'"{name}" is empty, but its result would have more than {MAX_VALUES:,} values')
    return Case(op, name, _for_operation(op, [x]), axis % len(shape), plan.keepdim and op in REDUCTIONS)


def _result_size(op: str, a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if op != "matmul":
        return math.prod(np.broadcast_shapes(a, b))
    a, b = (a if len(a) > 1 else (1, *a)), (b if len(b) > 1 else (*b, 1))
    if a[-1] != b[-2]:
        raise ValueError("the inner sizes differ")
    return math.prod(np.broadcast_shapes(a[:-2], b[:-2])) * a[-2] * b[-1]


def _binary(op: str, label: str, a: Values, b: Values) -> Case:
    shapes = a.stored.shape, b.stored.shape
    if a.dtype != b.dtype:
        raise _Unfit(f"{op} of {label} mixes {a.dtype} and {b.dtype}; convert them with --dtype")
    try:
        size = _result_size(op, *shapes)
    except ValueError:
        raise _Unfit(f"{op} does not fit {label}, of shapes {shapes[0]} and {shapes[1]}") from None
    if size > MAX_VALUES:
        raise _Unfit(f"{op} of {label} would have more than {MAX_VALUES:,} values")
    return Case(op, label, _for_operation(op, [a, b]))


def _with_itself(op: str, name: str, x: Values) -> Case:
    if op != "matmul" or x.stored.ndim == 1:
        return _binary(op, f"{name}, reversed {name}", x, Values(np.flip(x.stored).copy(), x.dtype))
    transposed = Values(x.stored.swapaxes(-1, -2).copy(), x.dtype)
    if x.stored.shape[-1] >= x.stored.shape[-2]:  # whichever gives the smaller result
        return _binary(op, f"{name}, {name}.T", x, transposed)
    return _binary(op, f"{name}.T, {name}", transposed, x)


def _cases_of(plan: OpsPlan, op: str, arrays: dict[str, Values], unfit: list[str]) -> list[Case]:
    if op in BINARY and len(arrays) == 2:
        try:
            return [_binary(op, ", ".join(arrays), *arrays.values())]
        except _Unfit as problem:
            if plan.arrays:  # otherwise the two may be unrelated
                unfit.append(str(problem))
                return []
    cases = []
    for name, x in arrays.items():
        try:
            cases.append(_with_itself(op, name, x) if op in BINARY else _unary(plan, op, name, x))
        except _Unfit as problem:
            unfit.append(str(problem))
    return cases


def make_cases(plan: OpsPlan) -> tuple[list[Case], list[str]]:
    """The cases, and notes on what was left out."""
    notes: list[str] = []
    arrays = _generate(plan) if plan.file is None else _read(plan, plan.file, notes)
    deepest = max(x.stored.ndim for x in arrays.values())
    if plan.axis is not None and not -deepest <= plan.axis < deepest:
        raise _refuse(f"there is no axis {plan.axis}. Use --axis with {-deepest} to {deepest - 1}, or all.")
    cases = []
    for op in plan.operations or OPERATIONS:
        of_operation = _cases_of(plan, op, arrays, notes)
        if plan.operations and not of_operation:
            raise _refuse(f"{notes[-1]}. Choose other arrays or another operation.")
        cases += of_operation
    return cases, list(dict.fromkeys(notes))

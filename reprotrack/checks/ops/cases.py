"""Turns the user's arrays, or generated ones, into the cases to run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from reprotrack.checks.ops.catalogue import BINARY, EXACT_ON_INTEGERS, FLOATS, OPERATIONS, REDUCTIONS, WITH_AXIS
from reprotrack.checks.ops.formats import TypedArray, rounded
from reprotrack.diff.arrays import read_arrays
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.dtypes import DTYPES

MAX_VALUES = 1 << 26  # of one input or result; the reference holds several float64 copies
MAX_ARRAYS = 16
MAX_GENERATED_AXES = 8

Shape = tuple[int, ...]


@dataclass(frozen=True)
class OpsPlan:
    file: str | None = None  # None generates the input
    arrays: tuple[str, ...] = ()  # all, if empty
    operations: tuple[str, ...] = ()  # all, if empty
    axis: int | None = -1  # None flattens
    keepdim: bool = False
    dtype: str | None = None
    shape: Shape = (32, 48, 64)
    seed: int = 0
    tf32: bool = False


@dataclass(frozen=True, eq=False)
class OpCase:
    """One operation on one set of operands."""

    op: str
    label: str  # of the operands
    inputs: tuple[TypedArray, ...]
    axis: int = 0  # counted from 0
    keepdim: bool = False

    @property
    def dtype(self) -> str:
        return self.inputs[0].dtype


@dataclass(frozen=True)
class Misfit:
    """Stands in for a case whose operation cannot run on its operands."""

    reason: str


def make_cases(plan: OpsPlan) -> tuple[list[OpCase], list[str]]:
    """The cases, and notes on what was left out."""
    notes: list[str] = []
    if plan.file is None:
        arrays = {"x": _generate(plan)}
    else:
        arrays, notes = _read(plan, plan.file)
    deepest = max(len(array.shape) for array in arrays.values())
    if plan.axis is not None and not -deepest <= plan.axis < deepest:
        raise _bad_input(f"there is no axis {plan.axis}. Use --axis with {-deepest} to {deepest - 1}, or all.")
    cases = []
    for op in plan.operations or OPERATIONS:
        tried = cases_of(op, arrays, plan)
        notes += [misfit.reason for misfit in tried if isinstance(misfit, Misfit)]
        fitting = [case for case in tried if isinstance(case, OpCase)]
        if plan.operations and not fitting:
            raise _bad_input(f"{notes[-1]}. Choose other arrays or another operation.")
        cases += fitting
    return cases, list(dict.fromkeys(notes))


def cases_of(op: str, arrays: Mapping[str, TypedArray], plan: OpsPlan) -> list[OpCase | Misfit]:
    if op in WITH_AXIS:
        return [_along_axis(op, name, array, plan) for name, array in arrays.items()]
    if op not in BINARY:
        return [_elementwise(op, name, array, plan) for name, array in arrays.items()]
    if len(arrays) == 2:
        together = _binary(op, ", ".join(arrays), *arrays.values())
        if isinstance(together, OpCase) or plan.arrays:  # two that the user did not name may be unrelated
            return [together]
    return [_with_itself(op, name, array) for name, array in arrays.items()]


def _bad_input(message: str) -> ReprotrackError:
    return ReprotrackError(message, "bad-ops-input")


def _is_too_large(shape: Shape) -> bool:
    """An empty axis is left out, since reducing over it gives values where there were none."""
    return math.prod(filter(None, shape)) > MAX_VALUES


def _generate(plan: OpsPlan) -> TypedArray:
    if _is_too_large(plan.shape) or len(plan.shape) > MAX_GENERATED_AXES:
        limits = f"{MAX_GENERATED_AXES} axes and {MAX_VALUES:,} values"
        raise _bad_input(f"--shape {plan.shape} is too large. Use at most {limits}.")
    return rounded(np.random.default_rng(plan.seed).standard_normal(plan.shape), plan.dtype or "float32")


def _read(plan: OpsPlan, path: str) -> tuple[dict[str, TypedArray], list[str]]:
    """The arrays to compute with, and why the others are left out."""
    in_file = read_arrays(path)
    for name in plan.arrays:
        if name not in in_file:
            nearest = ", ".join(get_close_matches(name, in_file, n=5, cutoff=0))
            raise _bad_input(f'{path} has no array "{name}". Choose with --array, from: {nearest}.')
    usable: dict[str, TypedArray] = {}
    notes = []
    for name in plan.arrays or in_file:
        array = in_file[name]
        problem = _why_unusable(name, array.dtype, array.shape, plan)
        if problem and plan.arrays:
            raise _bad_input(f"{problem}.")
        if problem:
            notes.append(problem)
            continue
        if len(usable) == MAX_ARRAYS:
            raise _bad_input(f"{path} has {len(in_file)} arrays. Choose at most {MAX_ARRAYS} with --array.")
        own_dtype = "uint8" if array.dtype == "bool" else array.dtype
        usable[name] = rounded(np.atleast_1d(array.to_numpy()), plan.dtype or own_dtype)
    if not usable:
        raise _bad_input(f"{path} has no array to compute with. {'; '.join(notes[:3]) or 'It is empty'}.")
    return usable, notes


def _why_unusable(name: str, dtype: str, shape: Shape, plan: OpsPlan) -> str | None:
    if dtype not in DTYPES or DTYPES[dtype].components > 1:
        return f'"{name}" has dtype {dtype}; ops takes real numbers'
    if dtype.startswith("float8") and not plan.dtype:
        return f'"{name}" has dtype {dtype}; convert it with --dtype'
    if math.prod(shape) > MAX_VALUES:
        return f'"{name}" has more than {MAX_VALUES:,} values; save a part of it'
    return None


def _operands(op: str, *inputs: TypedArray) -> tuple[TypedArray, ...]:
    """Frameworks promote integers each in their own way, so those that need a float get the same one here."""
    if inputs[0].dtype in FLOATS or op in EXACT_ON_INTEGERS:
        return inputs
    fit_float32 = all(np.array_equal(array.stored.astype(np.float32), array.stored) for array in inputs)
    dtype = "float32" if fit_float32 else "float64"
    return tuple(rounded(array.stored, dtype) for array in inputs)


def _elementwise(op: str, name: str, array: TypedArray, plan: OpsPlan) -> OpCase:
    if op in ("log", "sqrt") and plan.file is None:  # or half of the generated values would give NaN
        return OpCase(op, f"|{name}|", (rounded(np.abs(array.numbers()), array.dtype),))
    return OpCase(op, name, _operands(op, array))


def _along_axis(op: str, name: str, array: TypedArray, plan: OpsPlan) -> OpCase | Misfit:
    if plan.axis is None:
        array = TypedArray(array.stored.reshape(-1), array.dtype)
    axis = plan.axis or 0
    shape = array.shape
    if not -len(shape) <= axis < len(shape):
        return Misfit(f'"{name}" of shape {shape} has no axis {axis}')
    if op in ("max", "min") and not shape[axis]:
        return Misfit(f'"{name}" has no {op}: its axis {axis} is empty')
    if _is_too_large(shape):
        return Misfit(f'"{name}" is empty, but its result would have more than {MAX_VALUES:,} values')
    return OpCase(op, name, _operands(op, array), axis % len(shape), keepdim=plan.keepdim and op in REDUCTIONS)


def _with_itself(op: str, name: str, array: TypedArray) -> OpCase | Misfit:
    if op != "matmul" or len(array.shape) == 1:
        return _binary(op, f"{name}, reversed {name}", array, TypedArray(np.flip(array.stored).copy(), array.dtype))
    transposed = TypedArray(array.stored.swapaxes(-1, -2).copy(), array.dtype)
    if array.shape[-1] >= array.shape[-2]:  # whichever gives the smaller result
        return _binary(op, f"{name}, {name}.T", array, transposed)
    return _binary(op, f"{name}.T, {name}", transposed, array)


def _binary(op: str, label: str, left: TypedArray, right: TypedArray) -> OpCase | Misfit:
    if left.dtype != right.dtype:
        return Misfit(f"{op} of {label} mixes {left.dtype} and {right.dtype}; convert them with --dtype")
    try:
        size = _result_size(op, left.shape, right.shape)
    except ValueError:
        return Misfit(f"{op} does not fit {label}, of shapes {left.shape} and {right.shape}")
    if size > MAX_VALUES:
        return Misfit(f"{op} of {label} would have more than {MAX_VALUES:,} values")
    return OpCase(op, label, _operands(op, left, right))


def _result_size(op: str, left: Shape, right: Shape) -> int:
    """Raises ValueError, as numpy does, if the shapes do not fit."""
    if op != "matmul":
        return math.prod(np.broadcast_shapes(left, right))
    if len(left) == 1:
        left = (1, *left)
    if len(right) == 1:
        right = (*right, 1)
    if left[-1] != right[-2]:
        raise ValueError("the inner sizes differ")
    return math.prod(np.broadcast_shapes(left[:-2], right[:-2])) * left[-2] * right[-1]

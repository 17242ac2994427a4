"""Honest backends are cleared, and planted faults are not. The backends run in this process, for speed."""

from pathlib import Path

import numpy as np
import pytest

from reprotrack.checks.ops.backends import open_backend
from reprotrack.checks.ops.cases import OpCase, OpsPlan, cases_of
from reprotrack.checks.ops.catalogue import FLOATS, OPERATIONS
from reprotrack.checks.ops.formats import FloatFormat, TypedArray, rounded
from reprotrack.checks.ops.grading import Grader
from reprotrack.checks.ops.survey import write_requests

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (4, 300)


def normal(shape=SHAPE):
    return np.random.default_rng(0).standard_normal(shape)


def with_nonfinite(form):
    x = normal()
    x[0, 3], x[1, 5], x[2, 7], x[3, 1:3] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    return x


INPUTS = {
    "normal": lambda form: normal(),
    "constant": lambda form: np.full(SHAPE, 0.1),
    "far from zero": lambda form: normal() + 1000,
    "cancelling": lambda form: 100 * np.concatenate([normal()[:, :150], -normal()[:, :150]], 1),
    "alternating": lambda form: normal() + np.resize([1e3, -1e3], SHAPE),
    "overflowing": lambda form: np.clip(normal() / 4, -1, 1) * form.largest,
    "underflowing": lambda form: normal() * form.floor,
    "not finite": with_nonfinite,
    "empty": lambda form: np.zeros((3, 0)),
}


@pytest.fixture(scope="module")
def frameworks():
    return {"numpy": open_backend("numpy", tf32=False), "torch": open_backend("torch-cpu", tf32=False)}


def cases(op, x, axis=-1):
    return [case for case in cases_of(op, {"x": x}, OpsPlan(file="user.npz", axis=axis)) if isinstance(case, OpCase)]


def compute(backend, case):
    (request,) = write_requests([case], Path())
    return TypedArray(*backend.compute(request))


def grade(case, result, **options):
    return Grader(case).grade("backend", result, **options)


def status(op, x, result, dtype="float32", axis=-1, **options):
    (case,) = cases(op, rounded(x, dtype), axis)
    return grade(case, rounded(result, dtype), **options).status


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", INPUTS)
def test_numpy_and_torch_are_within_the_bounds(frameworks, kind, dtype):
    x = INPUTS[kind](FloatFormat(dtype))
    # numpy adds pairwise along the last axis and in a plain loop along any other.
    of_axes = [(rounded(x, dtype), 1), (rounded(x.T, dtype), 0)]
    names = ["torch"] if dtype == "bfloat16" or kind == "empty" else ["torch", "numpy"]
    graded = [
        (op, name, grade(case, compute(frameworks[name], case)))
        for op in OPERATIONS
        for values, axis in of_axes
        for case in cases(op, values, axis)
        for name in names
    ]
    assert len(graded) >= 36
    assert [entry for entry in graded if entry[2].status != "rounding"] == []


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-12), ("float32", 1e-3), ("float16", 0.2), ("bfloat16", 4)])
@pytest.mark.parametrize("op", OPERATIONS)
def test_one_wrong_value_is_found(frameworks, op, dtype, error):
    (case,) = cases(op, rounded(np.abs(normal((6, 16))), dtype))
    result = compute(frameworks["torch"], case).numbers().astype(np.float64)
    at = np.unravel_index(np.abs(result).argmax(), result.shape)
    result[at] *= 1 + error
    graded = grade(case, rounded(result, dtype))
    assert (graded.status, graded.outside, graded.example.index) == ("beyond", 1, at)


def test_typical_bugs_are_beyond_rounding():
    x = normal((64, 64)).astype(np.float32)
    far = x + 10_000
    assert status("sum", x, x[:, :-1].sum(1)) == "beyond"
    assert status("sum", x, x.sum(0)) == "beyond"
    assert status("sum", x, x.sum(1, keepdims=True)) == "beyond"
    assert status("sum", x, x.astype(np.float16).sum(1)) == "beyond"
    assert status("sum", x, np.full(64, np.nan)) == "beyond"
    assert status("sum", x, x.sum(0), "bfloat16") == "beyond"
    assert status("var", x, x.var(1, ddof=1)) == "beyond"
    assert status("var", far, (far**2).mean(1) - far.mean(1) ** 2) == "beyond"
    assert status("softmax", far, np.exp(far) / np.exp(far).sum(1, keepdims=True)) == "beyond"
    assert status("exp", x, np.exp(x) * (1 + 1e-5)) == "beyond"
    assert status("exp", [100, 1], [-np.inf, np.e]) == "beyond"
    assert status("max", [[1, np.nan]], [1]) == "beyond"


def test_cancellation_gives_huge_ulp_and_is_still_rounding():
    x = np.array([[1e8, 1, -1e8]], np.float32)
    graded = grade(OpCase("sum", "x", (TypedArray(x, "float32"),), 1), TypedArray(x.sum(1), "float32"))
    assert graded.status == "rounding"
    assert graded.error.max_ulp > 10**9


def test_a_long_sum_is_not_cleared_by_its_wide_worst_case():
    x = normal((1, 1 << 20)).astype(np.float32)
    assert status("sum", x, np.cumsum(x, 1)[:, -1]) == "rounding"
    assert status("sum", x, x.sum(1) * 1.1) == "unclear"


def test_a_sum_that_stalled_is_neither_cleared_nor_called_a_bug():
    ones = np.ones((10_000, 2), np.float16)
    assert ones.sum(0)[0] == 2048
    assert status("sum", ones, ones.sum(0), "float16", axis=0) == "unclear"


def test_tf32_is_allowed_for_only_when_it_is_on():
    x = normal((16, 64)).astype(np.float32)
    cut = (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    assert status("matmul", x, cut @ cut.T, tf32=True) == "rounding"
    assert status("matmul", x, cut @ cut.T) == "beyond"
    assert status("matmul", x, 1.01 * x @ x.T, tf32=True) == "beyond"


def test_reading_subnormals_as_zero_is_allowed():
    assert status("log", [1e-40, 1], [-np.inf, 0]) == "rounding"
    assert status("log", [1e-30, 1], [-np.inf, 0]) == "beyond"


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_wrap_and_are_otherwise_exact(frameworks, dtype):
    limits = np.iinfo(dtype)
    x = TypedArray(np.random.default_rng(0).integers(limits.min, limits.max, (4, 9), dtype), dtype)
    for case in (case for op in OPERATIONS for case in cases(op, x)):
        for backend in frameworks.values():
            assert grade(case, compute(backend, case)).status == "rounding", case.op
    (case,) = cases("sum", x)
    off_by_one = x.stored.sum(1) ^ 1
    assert grade(case, TypedArray(off_by_one, off_by_one.dtype.name)).status == "beyond"


def test_rounding_to_bfloat16_agrees_with_torch():
    import torch

    bits = np.random.default_rng(0).integers(0, 1 << 32, 20_000, np.uint32)
    x = np.concatenate([bits, bits & np.uint32(0xFFFF8000)]).view(np.float32)  # the second half are ties
    np.testing.assert_array_equal(rounded(x, "bfloat16").numbers(), torch.from_numpy(x).bfloat16().float().numpy())

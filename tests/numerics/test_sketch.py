import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.l2 import l2_error, sketched_error
from reprotrack.numerics.sketch import COLUMNS, TILE, Sketcher
from reprotrack.numerics.ulp import to_float64
from reprotrack.schema.sketch_block import REAL_DTYPES

SKETCHER = Sketcher(np)


def sketch(array):
    return SKETCHER.sketch(array.tobytes(), array.dtype.name)


def sign(stream, number, bit):
    mixed = (4 * number + stream) * 0x9E3779B1 % 2**32
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B % 2**32
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35 % 2**32
    return -1 if (mixed ^ mixed >> 16) >> bit & 1 else 1


def as_documented(values):
    """docs/record-format.md, word for word. `values` has those that are not zero, by their index."""
    sums = [0] * 251
    for index, value in values.items():
        row, column = divmod(index, 251)
        sums[column] += value * sign(1, row // 32 % 4 * 251 + column, row % 32) * sign(2, row // 128 * 251 + column, 0)
    projections = [sum(sums[c] * sign(3, c // 32 * 24 + p, c % 32) for c in range(251)) for p in range(24)]
    return [*projections, sum(total**2 for total in sums)]


@pytest.mark.parametrize("size", [1, 7, COLUMNS, COLUMNS + 1, 3 * COLUMNS, TILE, TILE + 1, 2 * TILE, 9 * TILE + 300])
def test_a_sketch_is_what_the_format_says(size):
    places = {*np.random.default_rng(size).integers(size, size=500).tolist(), 0, size - 1}
    values = {place: place % 17 + 1 for place in places}
    array = np.zeros(size, np.float32)
    array[list(values)] = list(values.values())
    assert sketch(array).tolist() == as_documented(values)


def test_the_documented_signs_are_the_released_ones():
    assert sketch(np.arange(100_000, dtype=np.int32))[[0, 23]].tolist() == [11786104, 5869540]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sketch_depends_on_the_values_and_not_on_their_dtype(dtype):
    data = np.random.default_rng(0).integers(0, 120, 600 * DTYPES[dtype].itemsize, np.uint8)
    data[:: 3 * DTYPES[dtype].size + 1] |= 128 * (dtype != "float8_e8m0fnu") * (DTYPES[dtype].size == 1)
    data[data == 128] = 0
    if DTYPES[dtype].size == 8:
        data[7::8] = 63
    widened = sketch(to_float64(data, dtype))
    assert np.isfinite(widened).all()
    assert SKETCHER.sketch(data.tobytes(), dtype).tolist() == widened.tolist()


def test_every_dtype_has_its_real_components_among_the_kernels():
    assert {dtype._replace(components=1) for dtype in DTYPES.values()} == {DTYPES[name] for name in REAL_DTYPES}


@given(st.integers(1, 9000), st.integers(2, 12))
def test_a_tensor_has_the_same_bits_alone_and_among_others(size, count):
    tensors = np.random.default_rng(size).standard_normal((count, size))
    together = SKETCHER.sketch_many(tensors.tobytes(), "float64", count)
    assert together.tobytes() == b"".join(sketch(tensor).tobytes() for tensor in tensors)


def one_ulp(array, where):
    array.view(np.uint32)[where] += 1


def changes(rng, rows, width):
    """Each works in place."""
    yield "one value", lambda b: one_ulp(b, (rng.integers(rows), rng.integers(width)))
    yield "five values", lambda b: one_ulp(b, (rng.integers(rows, size=5), rng.integers(width, size=5)))
    yield "a column", lambda b: one_ulp(b, (slice(None), rng.integers(width)))
    yield "a row", lambda b: one_ulp(b, rng.integers(rows))
    yield "every value", lambda b: one_ulp(b, ...)
    yield "an offset", lambda b: np.add(b, 0.25, out=b)
    yield "a factor", lambda b: np.multiply(b, 2, out=b)
    yield "two rows swapped", lambda b: np.copyto(b[:2], b[1::-1].copy())


@pytest.mark.parametrize("shape", [(2, 5), (32, 32), (64, 256), (200, 768), (1000, 100)], ids=str)
def test_an_estimate_is_within_a_factor_of_two(shape):
    rng = np.random.default_rng(0)
    for a in (rng.standard_normal(shape, np.float32), rng.uniform(1, 1.001, shape).astype(np.float32)):
        for name, change in changes(rng, *shape):
            b = a.copy()
            change(b)
            true = np.linalg.norm(a.astype(float) - b) / np.linalg.norm(a.astype(float))
            assert 0.5 < sketched_error(sketch(a), sketch(b)).relative / true < 2, name


def test_an_error_too_small_for_a_sketch_gives_a_bound_and_never_zero():
    a = np.random.default_rng(0).standard_normal(50_000)
    b = a.copy()
    b.view(np.uint64)[5] += 1
    error = sketched_error(sketch(a), sketch(b))
    assert error.at_most and abs(a[5] - b[5]) < error.error < 1e-14 * error.norm


@pytest.mark.parametrize("size", [3, 3 * TILE])
def test_values_that_are_not_finite_give_no_estimate_and_raise_nothing(size):
    a, b = np.ones((2, size), np.float32)
    b[:3] = np.inf, -np.inf, np.nan
    with np.errstate(all="raise"):
        assert math.isnan(sketched_error(sketch(a), sketch(b)).relative)


@pytest.mark.parametrize(
    ("a", "b", "relative"),
    [
        ([3, 4], [3, 5], 0.2),
        ([3e200, 4e200], [3e200, 5e200], 0.2),
        ([3e-200, 4e-200], [3e-200, 5e-200], 0.2),
        ([3, 4, -np.inf, np.nan], [3, 5, -np.inf, np.nan], 0.2),
        ([0.0], [-0.0], 0),
        ([0, 0], [0, 1], math.inf),
        ([3, 4], [3, np.inf], math.nan),
    ],
)
def test_the_exact_error(a, b, relative):
    error = l2_error(np.float64(a), np.float64(b), "float64", "float64")
    assert error.relative == pytest.approx(relative, nan_ok=True)

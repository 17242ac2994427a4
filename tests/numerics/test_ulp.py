import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import bits_of, difference, distances, max_distances, to_float64
from reprotrack.observed.torch.tensors import tensor_difference

NARROW = [name for name, d in DTYPES.items() if d.kind == "float" and d.itemsize <= 2]


@pytest.mark.parametrize("dtype", NARROW)
def test_distance_is_the_rank_among_all_values_as_torch_decodes_them(dtype):
    size = DTYPES[dtype].size
    codes = np.arange(256**size).astype(f"u{size}")
    values = torch.from_numpy(codes.view(np.uint8)).view(getattr(torch, dtype)).float().double().numpy()
    np.testing.assert_array_equal(to_float64(codes, dtype), values)

    codes, values = codes[np.isfinite(values)], values[np.isfinite(values)]
    rank = np.unique(values).searchsorted(values)
    other = np.random.default_rng(0).permutation(len(codes))
    np.testing.assert_array_equal(distances(codes, codes[other], dtype), np.abs(rank - rank[other]))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@given(data=st.data(), steps=st.integers(1, 40), up=st.booleans())
def test_distance_counts_nextafter_steps(dtype, data, steps, up):
    real = np.dtype(f"f{DTYPES[dtype].size}").type
    bound = float(np.finfo(real).max) / 2
    start = moved = real(data.draw(st.floats(-bound, bound, width=8 * DTYPES[dtype].size)))
    for _ in range(steps):
        moved = np.nextafter(moved, real(math.inf if up else -math.inf))
    result = difference(np.array([1, start], real), np.array([1, moved], real), dtype)
    assert (result.total, result.differing, result.max_ulp, result.mean_ulp) == (2, 1, steps, steps)
    assert result.max_abs == abs(float(moved) - float(start))
    assert result.histogram == (0,) * steps.bit_length() + (1,)


def test_the_extremes_of_float64_do_not_overflow():
    largest = np.finfo(np.float64).max
    result = difference(np.array([largest]), np.array([-largest]), "float64")
    assert (result.max_ulp, result.max_rel) == (2 * 0x7FEFFFFFFFFFFFFF, 2)


def test_zeros_nans_and_infinities():
    a = np.float32([0.0, np.nan, np.nan, np.inf, np.inf, np.nan])
    b = np.float32([-0.0, np.nan, 1, np.inf, np.finfo(np.float32).max, -np.nan])
    result = difference(a, b, "float32", tolerance=Tolerance(ulp=1 << 70, atol=1e300))
    assert (result.differing, result.max_ulp, result.nonfinite, result.nans, result.beyond) == (4, 0, 2, 2, 2)


@pytest.mark.parametrize(
    ("tolerance", "beyond"),
    [(Tolerance(), 2), (Tolerance(ulp=1), 1), (Tolerance(atol=1e-6), 1), (Tolerance(ulp=1, atol=1e-6), 0)],
)
def test_a_value_passes_by_either_rule(tolerance, beyond):
    a, b = np.float32([1e-9, 1e9, 5]), np.float32([2e-9, np.nextafter(np.float32(1e9), np.float32(2e9)), 5])
    assert difference(a, b, "float32", tolerance=tolerance).beyond == beyond


def test_integers_and_mixed_dtypes():
    assert difference(np.int64([-(2**62), 2**62]), np.int64([2**62, 2**62 + 1]), "int64").max_ulp == 2**63
    mixed = difference(np.float32([0.1, 1]), np.float64([0.1, 1]), "float32", candidate_dtype="float64")
    assert (mixed.differing, mixed.max_ulp, mixed.max_abs) == (1, None, float(np.float32(0.1)) - 0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("size", [0, 1, 7, 4099, 3_000_001])
def test_the_kernel_agrees_with_the_reference(dtype, size):
    torch.manual_seed(size)
    a = torch.randn(size + 1, dtype=dtype)
    b = torch.where(torch.rand(size + 1) < 0.5, a, a + torch.randn_like(a) / 100)
    if size > 100:
        a[1:6] = torch.tensor([math.nan, math.nan, math.inf, 0.0, math.inf])
        b[1:6] = torch.tensor([math.nan, 1, math.inf, -0.0, -math.inf])
    got, expected = tensor_difference(a.cuda()[1:], b.cuda()[1:]), tensor_difference(a[1:], b[1:])
    for name in ("total", "differing", "max_ulp", "nonfinite", "nans"):
        assert getattr(got, name) == getattr(expected, name)
    for name in ("mean_ulp", "max_abs", "max_rel"):
        assert getattr(got, name) == pytest.approx(getattr(expected, name), rel=1e-6)
    assert got.histogram == ()  # the kernel ran, not the fallback


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_kernel_agrees_over_the_whole_range_of_16_bit_values(dtype):
    torch.manual_seed(0)
    codes = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    for other in (codes ^ 3, codes.flip(0), codes[torch.randperm(1 << 16)]):
        for a, b in zip(codes.view(dtype).split(512), other.view(dtype).split(512), strict=True):
            got, expected = tensor_difference(a.cuda(), b.cuda()), tensor_difference(a, b)
            assert (got.differing, got.max_ulp, got.nans) == (expected.differing, expected.max_ulp, expected.nans)
            assert (got.nonfinite, got.mean_ulp) == (expected.nonfinite, expected.mean_ulp)
            if expected.max_abs < torch.finfo(torch.float32).max:
                assert got.max_abs == pytest.approx(expected.max_abs, rel=1e-6, abs=0)
                assert got.max_rel == pytest.approx(expected.max_rel, rel=1e-6, abs=0)


@pytest.mark.cuda
def test_many_pairs_share_launches():
    from reprotrack.observed.torch.cuda.differences import Differences

    ones = [torch.ones(100 * count + 1, device="cuda") for count in range(70)]
    pairs = [(a, (a.view(torch.int32) + count).view(torch.float32)) for count, a in enumerate(ones)]
    assert [found.max_ulp for found in Differences(torch, pairs, "float32").result()] == list(range(70))


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
def test_the_largest_distance_alone_is_that_of_the_whole_difference(dtype, data):
    size = 3 * DTYPES[dtype].itemsize
    bytes_ = st.lists(st.sampled_from([0, 1, 0x7F, 0x80, 0xF0, 0xFF]), min_size=size, max_size=size).map(bytes)
    baseline, candidate = data.draw(bytes_), data.draw(bytes_)
    whole = difference(baseline, candidate, dtype)
    found = max_distances(bits_of(baseline, dtype)[None], bits_of(candidate, dtype)[None], dtype, dtype)
    assert [each.item() for each in found] == [whole.max_ulp, whole.differing > whole.nonfinite, whole.differing > 0]

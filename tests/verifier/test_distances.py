"""What summaries say of the distance between tensors."""

import math

import numpy as np
import pytest
import torch

from reprotrack.observed.trial.probe.log import Probed
from reprotrack.observed.trial.probe.summaries import Summariser
from reprotrack.verifier.values import Value, distance, fitted_factor

SUMMARISER = Summariser(torch)


def value(*tensors):
    summaries = [SUMMARISER.summarise(tensor, with_bag=True) for tensor in tensors]
    parts = [
        Probed("0", 0, "forward", "x", "", False, call, 1, list(tensor.shape), "float64", summary)
        for call, (tensor, summary) in enumerate(zip(tensors, summaries, strict=True))
    ]
    return Value(tuple(parts))


def noise(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def one_element(x, seed):
    change = torch.zeros_like(x)
    change.view(-1)[seed * 7919 % x.numel()] = 1
    return change


CHANGES = {
    "spread": lambda x, seed: noise(100 + seed, *x.shape),
    "one element": one_element,
    "one column": lambda x, seed: (torch.arange(x.shape[1]) == seed).expand_as(x).double(),
    "a shift": lambda x, seed: torch.ones_like(x),
    "a factor": lambda x, seed: x,
}


@pytest.mark.parametrize("size", [1e-11, 1e-3])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_distance_is_known_within_a_factor_of_two(kind, size):
    for seed in range(6):
        x = noise(seed, 300, 256)
        change = CHANGES[kind](x, seed)
        found = distance(value(x), value(x + change * (size * x.norm() / change.norm())))
        assert not found.rearranged
        assert size / 2 < found.relative < size * 2


@pytest.mark.parametrize("positive", [False, True])
def test_rearranged_values_are_equal_and_a_change_among_them_shows(positive):
    x = noise(0, 96, 200).relu() if positive else noise(0, 96, 200)
    changed = x * (1 + 1e-6 * noise(1, 96, 200))
    for arranged in (lambda y: [y.T], lambda y: [y[::2], y[1::2]], lambda y: [y.flip(0)]):
        assert distance(value(x), value(*arranged(x))).relative < 1e-12
        assert 2e-7 < distance(value(x), value(*arranged(changed))).relative < 5e-6


def test_infinities_are_counted_and_the_rest_still_measured():
    x = noise(0, 1000)
    x[3] = -math.inf
    assert distance(value(x), value(x * 1.01)).relative == pytest.approx(0.01, rel=0.5)
    assert distance(value(x), value(x.nan_to_num(neginf=0))).relative == math.inf
    assert SUMMARISER.distance(x, x) == 0
    assert SUMMARISER.distance(x, x.nan_to_num(neginf=0)) == math.inf


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_mask_does_not_drown_the_other_values(mask):
    x, is_masked = noise(0, 1000), noise(1, 1000) > 1
    masked = x.masked_fill(is_masked, -1e9)
    assert distance(value(masked), value(x.masked_fill(is_masked, mask))).relative == 0
    assert SUMMARISER.distance(masked, x.masked_fill(is_masked, mask)) == 0
    assert distance(value(masked), value((x * 1.01).masked_fill(is_masked, mask))).relative == pytest.approx(
        0.01, rel=0.5
    )


def test_values_that_are_huge_throughout_are_no_masks():
    for x in (noise(0, 1000) * 1e10, -1e10 - noise(0, 1000).abs() * 1e9):
        assert distance(value(x), value(torch.where(x < 0, x * 1.01, x))).relative > 0.003


def test_a_factor_is_given_only_if_it_accounts_for_the_difference():
    x = noise(0, 500)
    assert fitted_factor(value(x).sketch, value(x * 1.0001).sketch) == pytest.approx(1.0001, abs=1e-12)
    assert fitted_factor(value(x).sketch, value(2 * x + 0.01 * noise(1, 500)).sketch) is None


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_summary():
    x = noise(0, 5_000_001)
    ours, theirs = (SUMMARISER.summarise(tensor, with_bag=True) for tensor in (x, x.cuda()))
    np.testing.assert_allclose(ours.sketch + ours.bag, theirs.sketch + theirs.bag, atol=1e-8)

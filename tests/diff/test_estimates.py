import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprotrack.diff.compare import compare_records
from reprotrack.errors import DamagedRecord
from reprotrack.numerics.difference import Tolerance
from reprotrack.report.wording import size_text
from reprotrack.schema.sites import Site
from reprotrack.schema.trace_writer import TraceWriter
from tests.support.made_up_runs import LOSS, nudged, opened

LARGE, SMALL, OTHER = (Site("gradient", name) for name in ("large", "small", "other"))
SUMS, OWN = 0, 1 << 20  # budgets with which a record has only the sums of sketches, and also each tensor's own


def normal(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size).astype(np.float32)


def compared(baseline, candidate, budget=SUMS, tolerance=None, **options):
    """Each is one step, as a dict. No value is kept."""
    records = (opened([list(step.items())], keep=False, sketches=budget, **options) for step in (baseline, candidate))
    return compare_records(*records, tolerance=tolerance)


@pytest.mark.parametrize("row_size", [None, 1, 2])
def test_the_only_differing_tensor_of_a_phase_gets_its_own_error(row_size):
    step = {LARGE: normal(50_000), OTHER: normal(9), SMALL: normal(10) / 1000}
    first = compared(step, {**step, SMALL: step[SMALL] * np.float32(1.01)}, row_size=row_size).first_divergence
    assert (first.l2.source, first.relative_error) == ("sketch", pytest.approx(0.01, rel=0.5))


def test_sums_do_not_depend_on_where_a_step_was_cut_into_rows():
    step = {LARGE: normal(500), OTHER: normal(9), SMALL: normal(10)}
    other = {**step, LARGE: nudged(step[LARGE])}
    records = (
        opened([list(step.items())], keep=False, sketches=0),
        opened([list(other.items())], sketches=0, row_size=2),
    )
    assert compare_records(*records).first_divergence.l2.error == pytest.approx(np.spacing(step[LARGE][0]), rel=0.01)


def test_opposite_errors_in_two_tensors_do_not_cancel():
    values, error = normal(100), normal(100, 1) / 1000
    first = compared({LARGE: values, OTHER: values}, {LARGE: values + error, OTHER: values - error}).first_divergence
    assert (first.l2.source, first.l2.tensors, first.relative_error) == ("phase", 2, pytest.approx(1e-3, rel=0.5))


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_a_mask_does_not_spoil_its_phase(masked):
    step = {OTHER: np.float32([0, masked]), LARGE: normal(100)}
    first = compared(step, {**step, LARGE: step[LARGE] * 2}).first_divergence
    assert first.relative_error == pytest.approx(1, rel=0.5)


@pytest.mark.parametrize("other", [{}, {OTHER: normal(8)}, {OTHER: normal(9) * np.nan}], ids=["absent", "shape", "NaN"])
def test_sums_of_different_tensors_are_not_set_against_each_other(other):
    baseline = {LARGE: normal(100), OTHER: normal(9)}
    candidate = {LARGE: nudged(baseline[LARGE]), **other}
    assert compared(baseline, candidate).first_divergence.l2 is None
    assert compared(baseline, candidate, OWN).first_divergence.relative_error < 1e-7


def test_a_sketch_is_set_against_values_that_the_other_run_kept():
    values = normal(1000)
    sketched = opened([[(LARGE, values.astype(np.float16))]], keep=False, sketches=OWN)
    first = compare_records(opened([[(LARGE, values)]]), sketched).first_divergence
    assert "about one float16 rounding (estimated); float32[1000] → float16[1000]" in size_text(first)


def test_a_loss_is_measured_exactly():
    loss = np.float32(0.3)
    first = compared({LOSS: loss}, {LOSS: nudged(loss, 3)}).first_divergence
    assert (first.max_ulp, first.l2.source) == (3, "values")


@pytest.mark.parametrize("budget", [SUMS, OWN])
def test_an_error_below_the_resolution_is_given_as_a_bound(budget):
    values = normal(1000).astype(np.float64)
    first = compared({LARGE: values}, {LARGE: nudged(values)}, budget).first_divergence
    assert size_text(first).startswith("under ") and first.relative_error < 1e-12


@settings(max_examples=60)
@given(st.sampled_from([SUMS, OWN]), st.integers(0, 10_000), st.floats(-3, 1), st.sampled_from([LARGE, SMALL]))
def test_a_tensor_beyond_the_tolerance_never_passes_and_one_far_within_does(budget, seed, power, site):
    step = {LARGE: normal(2000, seed), SMALL: normal(20, seed + 1) / 100}
    other = {key: nudged(values) for key, values in step.items()}
    other[site] = step[site] + step[site][::-1] * np.float32(1e-2 * 10**power)
    verdict = compared(step, other, budget, Tolerance(rtol=1e-2)).verdict
    if power > 0:
        assert verdict == "diverged"
    elif power < -1 and (budget == OWN or site == SMALL):
        assert verdict == "within_tolerance"


@pytest.mark.parametrize(
    ("tolerance", "words"),
    [
        (Tolerance(rtol=1e-4), "by estimates of the L2 error for 1 of the 1 tensors"),
        (Tolerance(atol=1e-2), "by estimates"),
        (Tolerance(ulp=2000), "by estimates"),
        (Tolerance(rtol=1.5e-5), "cannot be checked"),
        (Tolerance(rtol=1e-6), "by an estimate, the tolerance is exceeded"),
        (Tolerance(atol=1e-5), "exceeded"),
        (Tolerance(ulp=10), "exceeded"),
    ],
)
@pytest.mark.parametrize("budget", [SUMS, OWN])
def test_an_estimate_has_to_pass_with_a_margin(tolerance, words, budget):
    values = normal(10_000)
    result = compared({LARGE: values}, {LARGE: values * np.float32(1 + 1e-5)}, budget, tolerance)
    assert words in result.reason
    assert (result.verdict == "within_tolerance") == bool(result.tensors_estimated) == ("by estimates" in words)


@pytest.mark.parametrize("budget", [SUMS, OWN])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_never_pass(budget, value):
    step = {LARGE: normal(100), OTHER: normal(9)}
    spoilt = {**step, LARGE: np.append(step[LARGE][1:], np.float32(value))}
    for baseline, candidate in ((step, spoilt), (spoilt, step), (spoilt, {**spoilt, LARGE: nudged(spoilt[LARGE])})):
        result = compared(baseline, candidate, budget, Tolerance(atol=math.inf))
        assert result.verdict == "diverged" and math.isnan(result.first_divergence.relative_error)


@pytest.mark.parametrize("budget", [SUMS, OWN])
def test_one_wrong_token_is_no_small_error(budget):
    tokens = np.arange(50_000)
    assert compared({LARGE: tokens}, {LARGE: nudged(tokens)}, budget, Tolerance(rtol=0.1)).verdict == "diverged"


def test_kept_values_overrule_an_estimate_that_passes():
    values = normal(1000)
    values[0] = 1e-9
    records = (opened([[(LARGE, array)]], sketches=SUMS) for array in (values, np.abs(values) * np.sign(values - 1e-8)))
    assert "1 of the values" in compare_records(*records, tolerance=Tolerance(rtol=1e-3)).reason


def test_the_error_by_layer_comes_from_the_first_and_the_last_step_that_can_tell():
    def run(factor):
        sites = [Site("forward", f"layer{number}", detail=True) for number in range(3)]
        return [[(site, normal(50) * factor ** (step * n)) for n, site in enumerate(sites)] for step in range(5)]

    layers = compare_records(*(opened(run(factor), keep=False, sketches=OWN) for factor in (1, 1.001))).layers
    assert [errors.step for errors in layers] == [1, 4]
    assert [layer.relative_error for layer in layers[1].layers] == pytest.approx([0, 4e-3, 8e-3], rel=0.5)
    assert compare_records(*(opened(run(factor), keep=False, sketches=SUMS) for factor in (1, 1.001))).layers == ()


def test_a_block_that_does_not_fit_its_sites_is_damage(monkeypatch):
    append = TraceWriter.append
    monkeypatch.setattr(TraceWriter, "append", lambda *given, block, **rest: append(*given, block=block[8:], **rest))
    with pytest.raises(DamagedRecord, match="sketches of step 0"):
        compared({LARGE: normal(9)}, {LARGE: normal(9, 1)})

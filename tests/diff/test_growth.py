"""The figures of a step cover all its losses and outputs, and thinning meets every turn of a run."""

import numpy as np
import pytest

from reprotrack.diff.compare import compare_records
from reprotrack.diff.thinning import scattered
from reprotrack.publish.metrics import DistanceSeries, OutputSeries, is_sampled
from reprotrack.report.comparison import comparison_text
from reprotrack.store import keys
from tests.support.made_up_runs import LOSS, OUTPUT, nudged, opened

ONE = np.float32(1)


def accumulating(steps, second_losses, **options):
    """Each step has two losses, which are 1 unless the second is given."""
    run = [[(LOSS, ONE), (LOSS, np.float32(second_losses.get(step, 1)))] for step in range(steps)]
    return opened(run, **{"keep": False, "sketches": 0, **options})


def curve(points, key):
    return {point.step: point.value for point in points if point.key == key}


def distances(baseline, candidate):
    return list(DistanceSeries("0", "base", True).new_points(baseline, candidate, final=True))


@pytest.mark.parametrize("row_size", [None, 1])
def test_nan_in_a_later_backward_pass_is_noted(row_size):
    comparison = compare_records(*(accumulating(9, {7: np.nan}, row_size=row_size) for _ in range(2)))
    assert [note.text for note in comparison.notes] == ["The loss is NaN at step 7 in both runs, with the same bits."]


def test_the_peak_of_a_later_backward_pass_is_in_the_growth_and_in_the_total():
    spike = 2100 + int(np.flatnonzero(~is_sampled(np.arange(2100, 2104)))[0])
    drift = dict.fromkeys(range(2090, 2200), nudged(ONE, 2))
    baseline, candidate = accumulating(2200, {}), accumulating(2200, {10: 1.5, **drift, spike: 3})
    peak = max(compare_records(baseline, candidate).growth, key=lambda point: point.loss_ulp)
    assert (peak.step, peak.loss_ulp) == (spike, 2**23)  # from 2 to 4
    assert curve(distances(baseline, candidate), keys.MAX_ULP_SO_FAR)[2199] == 2**23


def test_without_sketches_the_first_losses_stand_for_their_steps():
    losses = accumulating(3, {1: np.nan}, sketches=None).traces["0"].losses(1, 3)
    assert [each.tolist() for each in losses] == [[2, 2], [1, 1], [False, False], [False, False]]


def test_sums_that_differ_are_not_called_equal():
    comparison = compare_records(accumulating(3, {}), accumulating(3, {1: nudged(ONE, 8), 2: nudged(ONE)}))
    assert "loss was 4 ULP apart at step 1 and is under 1 ULP apart at step 2" in comparison_text(comparison)


@pytest.mark.parametrize("period", [2, 3, 4, 5, 6, 8, 16])
def test_thinning_meets_every_turn_of_a_period(period):
    def is_even(steps):
        return np.bincount(np.array(steps) % period, minlength=period).min() > len(steps) / period / 2

    for start in (2000, 4000, 64_000):
        steps = np.arange(start, 2 * start)
        assert is_even(steps[is_sampled(steps)])
    chosen = scattered(range(499 * 2 * period + 1), 500)
    assert is_even(chosen) and (len(set(chosen)), chosen[0], chosen[-1]) == (500, 0, 499 * 2 * period)


def test_the_thinned_curves_show_both_of_two_optimizers():
    baseline, candidate = (
        opened([[(OUTPUT, nudged(ONE, ulp)), (LOSS, nudged(ONE, ulp) if n % 2 else ONE * 2)] for n in range(2200)])
        for ulp in (0, 5)
    )
    losses = curve(OutputSeries("0", "loss").new_points(baseline, final=True), "loss")
    for points, values in (losses, {1, 2}), (curve(distances(baseline, candidate), keys.LOSS_ULP), {0, 5}):
        assert {value for step, value in points.items() if 2000 <= step < 2199} == values


def test_a_step_and_its_cell_have_the_size_of_the_worst_call():
    values = np.float32([1, 1])
    ulps = [0, *[1] * 30, 2**20, 1]
    comparison = compare_records(
        opened([[(OUTPUT, values)] * len(ulps)]), opened([[(OUTPUT, nudged(values, ulp)) for ulp in ulps]])
    )
    ((cell,),) = comparison.site_map.cells
    assert comparison.growth[0].max_ulp == cell.max_ulp == 2**20
    assert cell.l2.relative == pytest.approx(2**-3 / 2**0.5)


def with_returned_losses(calls, logits_scale, loss_scale, **options):
    logits = np.random.default_rng(0).normal(0, 0.1, (25, calls, 8)).astype(np.float32) * np.float32(logits_scale)
    returned = OUTPUT._replace(path="loss"), np.float32(5 * loss_scale)
    return opened([[entry for each in step for entry in (returned, (OUTPUT, each))] for step in logits], **options)


@pytest.mark.parametrize("calls", [1, 4, 16])
@pytest.mark.parametrize("loss_scale", [1.00001, 1.5])
@pytest.mark.parametrize(("keep", "within"), [(True, 1e-3), (False, 0.15)], ids=["values", "sums"])
def test_a_returned_loss_is_no_part_of_the_error_of_the_logits(calls, loss_scale, keep, within):
    scales = (1, 1), (1.01, loss_scale)
    records = (with_returned_losses(calls, *each, keep=keep, sketches=0, row_size=5) for each in scales)
    errors = [point.output_error for point in compare_records(*records).growth]
    assert np.median(errors) == pytest.approx(0.01, rel=within)


@pytest.mark.parametrize("keep", [True, False])
def test_a_scalar_counts_where_no_other_output_differs(keep):
    records = (with_returned_losses(1, 1, scale, keep=keep, sketches=0) for scale in (1, 1.5))
    assert compare_records(*records).growth[0].output_error == pytest.approx(0.5, rel=0.1)

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprotrack.diff.align import trace_pairs
from reprotrack.diff.compare import compare_records
from reprotrack.diff.divergence import scan
from reprotrack.diff.growth import step_growth
from reprotrack.diff.replicas import replica_mismatch
from reprotrack.numerics.difference import Tolerance
from reprotrack.schema.record import open_record
from reprotrack.schema.run import Note
from reprotrack.schema.sites import JUDGED_PHASES, Site
from reprotrack.schema.trace_writer import TraceWriter
from tests.support.made_up_runs import (
    GRADIENT,
    INIT,
    INNER,
    INPUT,
    LOSS,
    OUTPUT,
    PARAMETER,
    VALIDATION,
    changed,
    compare,
    nudged,
    opened,
    training,
    values,
)
from tests.support.records import write_record


def test_equal_runs_are_identical():
    result = compare(training(), training())
    assert (result.verdict, result.exit_code, result.first_divergence, result.notes) == ("identical", 0, None, ())


def test_a_divergence_is_located_and_sized():
    result = compare(training(), changed(training(), 3, INNER, lambda array: nudged(array, 7)))
    first = result.first_divergence
    assert (result.verdict, first.step, first.phase, first.site, first.max_ulp) == ("diverged", 3, "forward", "fc", 7)
    assert (first.difference.differing, first.difference.total, first.sampled) == (1, 6, False)
    assert (first.inputs_equal, first.weights_equal, result.steps_differing) == (True, True, 1)
    cells = result.site_map.cells[result.site_map.sites.index(("forward", "fc"))]
    assert [cell.state for cell in cells] == ["equal", "equal", "equal", "differs", "equal"]
    assert cells[3].max_ulp == 7


@pytest.mark.parametrize(("site", "inputs", "weights"), [(INIT, True, False), (INPUT, False, True)])
def test_it_says_whether_inputs_and_weights_were_equal(site, inputs, weights):
    first = compare(training(), changed(training(), 0, site)).first_divergence
    assert (first.inputs_equal, first.weights_equal) == (inputs, weights)


SITES = st.builds(
    Site, st.sampled_from(JUDGED_PHASES), st.sampled_from("ab"), st.sampled_from(["", "[0]"]), st.booleans()
)
FAULTS = {
    "bit": lambda array, n: (array.view(np.uint32) ^ (np.arange(6) == n % 6) << n).astype(np.uint32).view(np.float32),
    "swap": lambda array, n: array[[1, 0, 2, 3, 4, 5]],
    "reshape": lambda array, n: array.reshape(2, 3),
    "dtype": lambda array, n: array.view(np.int32),
}


@settings(max_examples=120)
@given(st.lists(st.lists(SITES, min_size=1, max_size=8), min_size=1, max_size=4), st.data())
def test_any_planted_divergence_is_found_at_its_site(layout, data):
    run = [
        [
            (site, values(step, n) if site.phase != "loss" else values(step, n)[:1].reshape(()))
            for n, site in enumerate(sites)
        ]
        for step, sites in enumerate(layout)
    ]
    step = data.draw(st.integers(0, len(run) - 1))
    index = data.draw(st.integers(0, len(run[step]) - 1))
    site, array = run[step][index]
    fault = FAULTS[data.draw(st.sampled_from(sorted(FAULTS)))]
    other = [list(entries) for entries in run]
    other[step][index] = site, nudged(array) if site.phase == "loss" else fault(array, data.draw(st.integers(0, 31)))
    for later in other[step + 1 :]:
        later[0] = later[0][0], nudged(later[0][1])
    for entries in other:
        entries.insert(data.draw(st.integers(0, len(entries))), (Site("forward", "extra"), values(7)))

    result = compare(run, other)
    first = result.first_divergence
    assert result.verdict == "diverged"
    assert (first.step, first.phase, first.site, first.path, first.no_grad) == (step, *site.identity)
    assert first.call == [earlier.identity for earlier in layout[step][:index]].count(site.identity)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"status": "killed"}, "killed"),
        ({"status": "failed", "exit_code": 1}, "failed"),
        ({"ended": False}, "stops before the end"),
        ({"notes": (Note("x", "some tensors were missed", gap=True),)}, "some tensors were missed"),
    ],
)
def test_an_incomplete_record_is_never_identical_or_within_tolerance(options, words):
    for candidate in (training(), changed(training(), 1, OUTPUT)):
        result = compare_records(opened(training()), opened(candidate, **options), tolerance=Tolerance(ulp=5))
        assert (result.verdict, result.exit_code) == ("inconclusive", 3)
        assert words in result.reason


@pytest.mark.parametrize("run", [[], [[]], {}, [[(Site("generator", "torch"), values(1))]]])
def test_records_without_tensors_are_inconclusive(run):
    assert compare(run, run).verdict == "inconclusive"
    assert compare(training(), run).verdict == "inconclusive"


def test_another_length_is_inconclusive_unless_a_digest_differs():
    assert "after 5 steps and the candidate after 3" in compare(training(5), training(3)).reason
    assert compare(training(5), changed(training(3), 2, LOSS)).verdict == "diverged"


def test_an_extra_layer_is_a_gap_and_no_divergence():
    longer = [[*entries[:2], (Site("forward", "extra"), values(1)), *entries[2:]] for entries in training()]
    result = compare(training(), longer)
    assert result.verdict == "inconclusive"
    assert [(gap.side, gap.first.site, gap.sites) for gap in result.gaps] == [("candidate", "extra", 5)]


def test_an_extra_call_does_not_shift_the_others_into_a_divergence():
    def validating(*seeds):
        run = training()
        run[2][:0] = [(VALIDATION, values(seed)) for seed in seeds]
        return run

    assert compare(validating(1, 2), validating(9, 1, 2)).verdict == "inconclusive"
    assert compare(validating(9, 1, 2), validating(1, 2)).verdict == "inconclusive"
    assert compare(validating(1, 2), validating(1, 3, 4)).first_divergence.call == 1
    assert compare(validating(1, 2), validating(2, 9, 1)).verdict == "diverged"  # the same bits in another order


def with_epilogue(monkeypatch, run, epilogue, **options):
    append = TraceWriter.append

    def unfinished(self, step, *arguments, flags, **rest):
        append(self, step, *arguments, flags=flags * (step < len(run)), **rest)

    with monkeypatch.context() as patch:
        patch.setattr(TraceWriter, "append", unfinished)
        return opened([*run, epilogue], **options)


def test_final_validation_is_not_set_against_a_longer_runs_training(monkeypatch):
    final = [(INPUT, values(50)), (OUTPUT, values(51))]
    short = with_epilogue(monkeypatch, training(3), final)
    assert compare_records(opened(training(5)), short).verdict == "inconclusive"
    assert compare_records(short, opened(training(5))).verdict == "inconclusive"
    assert "after its last optimizer step" in compare_records(short, opened(training(3))).reason
    other = with_epilogue(monkeypatch, training(3), [(INPUT, values(50)), (OUTPUT, values(52))])
    assert compare_records(short, other).first_divergence.step == 3


def test_the_step_in_which_a_run_crashed_is_compared(monkeypatch):
    crashed = with_epilogue(monkeypatch, training(3), [(INPUT, values(50))], status="failed")
    assert compare_records(opened(training(5)), crashed).first_divergence.step == 3


def test_a_generator_is_noted_only_if_it_was_used():
    def with_generator(start, end):
        run = training(2)
        run[0].insert(0, (Site("generator", "python", "start"), values(start)))
        return [[*entries, (Site("generator", "python"), values(end))] for entries in run]

    unused, used = (
        compare(with_generator(1, 1), with_generator(2, 2)),
        compare(with_generator(1, 2), with_generator(1, 3)),
    )
    assert (unused.verdict, unused.notes) == ("identical", ())
    assert (used.verdict, [note.slug for note in used.notes]) == ("identical", ["generator-state"])


@pytest.mark.parametrize("site", [LOSS, OUTPUT])
def test_identical_nans_are_equal_and_pointed_out(site):
    run = changed(training(), 4, site, lambda array: array * np.float32("nan"))
    result = compare(run, run)
    assert (result.verdict, [note.slug for note in result.notes]) == ("identical", ["nan"])


@pytest.mark.parametrize(
    ("tolerance", "verdict"),
    [
        (Tolerance(ulp=9), "within_tolerance"),
        (Tolerance(ulp=8), "diverged"),
        (Tolerance(atol=2e-6), "within_tolerance"),
        (Tolerance(rtol=1e-7), "diverged"),
        (Tolerance(), "diverged"),
    ],
)
def test_a_tolerance_covers_every_differing_site(tolerance, verdict):
    candidate = changed(changed(training(), 1, OUTPUT), 4, PARAMETER, lambda array: nudged(array, 9))
    result = compare(training(), candidate, tolerance=tolerance)
    assert (result.verdict, result.first_divergence.step) == (verdict, 1)


def keeping(monkeypatch, run, keep):
    append = TraceWriter.append

    def thinned(self, step, slots, digests, kept, **rest):
        append(
            self, step, slots, digests, [keep(slot.site, data) for slot, data in zip(slots, kept, strict=True)], **rest
        )

    with monkeypatch.context() as patch:
        patch.setattr(TraceWriter, "append", thinned)
        return opened(run)


@pytest.mark.parametrize("keep", [lambda site, data: None, lambda site, data: data[:4]], ids=["none", "sample"])
def test_what_was_not_kept_whole_never_passes_a_tolerance(monkeypatch, keep):
    candidate = keeping(monkeypatch, changed(training(), 1, OUTPUT), keep)
    result = compare_records(opened(training()), candidate, tolerance=Tolerance(atol=1e9))
    assert result.verdict == "diverged"
    assert "cannot be checked" in result.reason and "--keep" in result.reason


def test_a_sample_gives_a_lower_bound_from_the_right_elements(monkeypatch):
    def wide(shift):
        array = np.arange(1, 10, dtype=np.float32)
        array.view(np.uint32)[[1, 4]] += np.uint32([100, 3]) * shift
        return [[(OUTPUT, array)]]

    sampled = keeping(monkeypatch, wide(1), lambda site, data: np.frombuffer(data, np.float32)[:8:2].tobytes())
    first = compare_records(opened(wide(0)), sampled).first_divergence
    assert (first.sampled, first.max_ulp, first.difference.total) == (True, 3, 4)


def test_the_nearest_measured_site_stands_in_for_one_that_was_not_kept(monkeypatch):
    run = changed(changed(training(), 2, GRADIENT), 3, OUTPUT, lambda array: nudged(array, 4))
    result = compare_records(opened(training()), keeping(monkeypatch, run, lambda site, data: data * (site == OUTPUT)))
    assert (result.first_divergence.phase, result.first_divergence.max_ulp) == ("gradient", None)
    assert (result.nearest_measured.step, result.nearest_measured.max_ulp) == (3, 4)


def test_the_rank_where_it_began_is_named_before_those_it_spread_to():
    spread = changed(training(), 2, GRADIENT)
    result = compare({"0": training(), "1": training()}, {"0": spread, "1": changed(spread, 2, INPUT)})
    assert (result.first_divergence.rank, result.first_divergence.phase, result.replicas) == (1, "input", ())


def test_a_missing_rank_is_inconclusive():
    assert "only the baseline has rank 1" in compare({"0": training(), "1": training()}, training()).reason


def test_replicas_that_disagree_are_found_at_their_first_step(monkeypatch):
    monkeypatch.setattr("reprotrack.diff.replicas._PROBES", 8)
    drifting = changed(training(60), 3, INPUT)
    for step in range(37, 60):
        drifting = changed(drifting, step, PARAMETER)
    record = opened({"0": training(60), "1": training(60), "2": drifting})
    found = replica_mismatch(record)
    assert (found.at.step, found.at.rank, found.at.phase, found.other_rank) == (37, 2, "parameter", 0)
    assert [found.side for found in compare_records(opened(training()), record).replicas] == ["candidate"]


def test_a_search_can_stop_at_a_step():
    a, b = opened(training()), opened(changed(training(), 3, LOSS))
    assert scan(trace_pairs(a, b), stop=3).first is None
    assert scan(trace_pairs(a, b), stop=4).first.step == 3


def test_growth_shows_a_spike_of_one_step_in_a_long_run():
    run = [[(LOSS, np.float32(step + 1))] for step in range(3_000)]
    other = changed(changed(run, 100, LOSS), 1_777, LOSS, lambda array: nudged(array, 500))
    a, b = opened(run), open_record(write_record("other", other))
    assert {point.step: point.loss_ulp for point in compare_records(a, b).growth if point.differs} == {
        100: 1,
        1777: 500,
    }
    assert [point.loss_ulp for point in step_growth(a, b)][1_776:1_779] == [0, 500, 0]

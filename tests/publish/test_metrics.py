import numpy as np
import pytest

from reprotrack.publish import metrics
from reprotrack.publish.metrics import DistanceSeries, OutputSeries, is_sampled
from reprotrack.publish.record_copy import RecordCopy
from reprotrack.publish.target_run import attach
from reprotrack.schema.record import open_record
from reprotrack.schema.sites import Site
from reprotrack.store import keys
from reprotrack.store.tracking import connect
from tests.support.live import LiveRun
from tests.support.records import write_record
from tests.support.tracked import history, run_folder, steps


def by_key(points):
    found = {}
    for point in points:
        assert point.step not in found.setdefault(point.key, {})
        found[point.key][point.step] = point.value
    return found


def distances(base, record):
    return by_key(DistanceSeries("0", "base", True).new_points(base, record, final=True))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return open_record(run_folder("base", 5000, folder=tmp_path_factory.mktemp("series") / "base"))


def test_the_volume_grows_with_the_logarithm_of_the_steps():
    assert is_sampled(np.arange(metrics.EVERY_STEP_UNTIL)).all()
    for doublings in (1, 6, 12):
        assert is_sampled(np.arange(2000 << doublings)).sum() == 2000 + 500 * doublings


def test_one_differing_step_between_samples_is_marked_and_stays_in_the_totals(base):
    assert not is_sampled(np.array([4321]))[0]
    found = distances(base, open_record(run_folder("new", 5000, off=[4321])))
    assert {step: ulp for step, ulp in found[keys.ULP].items() if ulp} == {4321: 3}
    for key, value in ((keys.MAX_ULP_SO_FAR, 3), (keys.DIFFERING_STEPS, 1)):
        assert {total for step, total in found[key].items() if step < 4321} == {0}
        assert {total for step, total in found[key].items() if step >= 4321} == {value}
        assert found[key][4999] == value


@pytest.mark.parametrize("off", [range(2500, 5000), range(2001, 5000, 2)])
def test_every_differing_step_is_counted(base, off):
    found = distances(base, open_record(run_folder("new", 5000, off=off)))
    assert found[keys.DIFFERING_STEPS][4999] == len(off)
    assert len(found[keys.ULP]) <= is_sampled(np.arange(5000)).sum() + metrics.MARKED_CHANGES


def test_an_extra_site_is_no_differing_step(base):
    watched = [[*step, (Site("watch", "extra"), np.float32(1))] for step in steps(2100, off=[2050])]
    found = distances(base, open_record(write_record("new", watched)))
    assert found[keys.DIFFERING_STEPS][2099] == 1


def test_a_divergence_between_samples_is_measured_after_steps_that_only_had_other_sites(base):
    assert not is_sampled(np.array([2050]))[0]
    renamed = [[output, (site._replace(name="other"), loss)] for output, (site, loss) in steps(2100, off=[2050])]
    found = distances(base, open_record(write_record("new", renamed)))
    assert {step: ulp for step, ulp in found[keys.ULP].items() if ulp} == {2050: 3}


def test_following_a_live_run_gives_the_same_points_as_reading_it_whole(base):
    record = open_record(run_folder("new", 2503, off=[7, 2401]))
    trace = record.traces["0"]
    whole = trace.steps
    for make, records in (
        (lambda: OutputSeries("0", "loss"), [record]),
        (lambda: DistanceSeries("0", "base", True), [base, record]),
    ):
        live, points = make(), []
        for count in (0, 1, 8, 8, 2402, 2503):
            trace.steps = whole[:count]
            points += live.new_points(*records, final=False)
        points += live.new_points(*records, final=True)
        assert points == list(make().new_points(*records, final=True))
        assert points[-1].step == 2502


@pytest.mark.slow
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_live_run_whose_tensors_lag_behind_its_digests_gets_the_curves_of_its_record(is_restarted):
    base, off = open_record(run_folder("base", 125)), range(3, 125)
    live = LiveRun("new", off=off, mlflow=False)
    with connect() as store:
        copy = RecordCopy(attach(store, live.folder, live.info, None), live.info)
        for count, charted in ((4, 3), (6, 8), (80, 62), (35, 93)):
            live.train(count)
            copy.follow(base, files=False)
            assert len(history(live.run_id(), keys.ULP)) == charted
        live.finish()
        record = open_record(live.folder)
        if is_restarted:
            copy = RecordCopy(attach(store, live.folder, live.info, None), live.info)
        copy.complete(record, base, None)
    wanted = by_key(DistanceSeries("0", f"base-{base.info.id[:8]}", True).new_points(base, record, final=True))
    assert wanted[keys.DIFFERING_STEPS][124] == len(off) and len(wanted[keys.ULP]) == 125
    assert {key: history(live.run_id(), key) for key in wanted} == {
        key: [*points.items()] for key, points in wanted.items()
    }


def test_steps_of_which_the_baseline_kept_nothing_are_charted_at_once():
    base = LiveRun("base", mlflow=False).train(6, keeps=False)
    base.finish()
    live = LiveRun("new", off=[1, 2], mlflow=False).train(4)
    points = DistanceSeries("0", "base", True).new_points(open_record(base.folder), open_record(live.folder), False)
    assert by_key(points)[keys.DIFFERING_STEPS] == {0: 0, 1: 1, 2: 2, 3: 2}
    live.finish()

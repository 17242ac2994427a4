import shutil
from pathlib import Path

import pytest

from reprotrack.audit import baselines
from reprotrack.audit.bless import bless_run
from reprotrack.audit.context import AuditContext, AuditOptions
from reprotrack.audit.history import read_history
from reprotrack.audit.verdicts import judge
from reprotrack.errors import ReprotrackError
from reprotrack.results.audit import BaselineKey
from reprotrack.schema.facts import Fact
from reprotrack.store.tracking import connect
from tests.support.audits import CRASHED, made_up_run
from tests.support.commands import reprotrack, reprotrack_json

KEY = BaselineKey("suite", "job", "cpu")


def judged(record, key=KEY, **options):
    context = AuditContext(key.suite, "suite.yaml", ".", "tonight", "a parent run", AuditOptions(**options))
    return judge([record], key, None, context)


def blessed(record, **options):
    return bless_run(str(record.folder), **options)


def test_a_baseline_moves_only_by_a_blessing_and_keeps_its_history(own_store, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTOR", "someone")
    monkeypatch.setattr("reprotrack.store.client.PAGE", 2)
    old, new = made_up_run(1), made_up_run(2)
    first = blessed(old, reason="first")
    for _ in range(2):
        judgement = judged(new)
        assert (judgement.verdict, judgement.blessing.run_id) == ("diverged", first.run_id)

    second = reprotrack_json("bless", new.folder, "-m", "the new scale is right", code=0)
    assert (second["hash"], second["replaces"]["run_id"]) == (new.hash, first.run_id)
    assert judged(made_up_run(2)).verdict == "identical"

    assert reprotrack("bless", first.run_id).stdout.splitlines() == [
        f"BLESSED  {old.info.name}",
        "Job       job of the suite suite, on cpu",
        "By        someone: no reason given",
        f"Replaces  {new.info.name}, blessed by someone on {second['when'][:10]}: the new scale is right",
    ]
    assert judged(new).verdict == "diverged"
    with connect() as store:
        assert [(blessing.number, blessing.who, blessing.why) for blessing in baselines.all_blessings(store)] == [
            (1, "someone", "first"),
            (2, "someone", "the new scale is right"),
            (3, "someone", "no reason given"),
        ]


def test_any_finished_run_is_blessed_once_its_job_is_named(project):
    by_hand = made_up_run(tags={})
    for options, message in (
        ({}, "was not run by an audit"),
        ({"job": "job"}, "Name the suite"),
        ({"job": "jbo", "suite": "suite.yaml"}, 'Did you mean "job"'),
    ):
        with pytest.raises(ReprotrackError, match=message):
            blessed(by_hand, **options)
    key = blessed(by_hand, job="job", suite="suite.yaml").key
    assert key == BaselineKey("suite", "job", "unknown CPU")
    assert judged(made_up_run(), key).verdict == "identical"
    assert blessed(by_hand, job="job").key == key
    (job,) = read_history("job").jobs
    assert [run.name for span in job.spans for run in span.runs] == [by_hand.info.name]

    with pytest.raises(ReprotrackError, match="cannot be a baseline: it failed"):
        blessed(made_up_run(**CRASHED))


def test_each_suite_job_and_platform_has_its_own_baseline(own_store):
    names = ["""it's "a" \\ 100%""", """it's "b" \\ 100%""", "Job", "job"]
    runs = {name: made_up_run(scale) for scale, name in enumerate(names, 1)}
    for name, run in runs.items():
        blessed(run, job=name)
    assert {judged(run, BaselineKey("suite", name, "cpu")).verdict for name, run in runs.items()} == {"identical"}

    for key in (BaselineKey("suite", "job", "gpu"), BaselineKey("other", "job", "cpu")):
        judgement = judged(runs["job"], key)
        assert judgement.verdict == "no_baseline"
        assert judgement.notes == ("This job has a baseline only on cpu (suite suite).",)


def test_the_platform_is_the_model_of_the_device_that_computed():
    def platform(device):
        values = {"observed.device": device, "cpu.model": "A CPU", "gpu.model": "A GPU", "gpu.driver": "580"}
        return baselines.platform_of({name: Fact(name, "environment", value) for name, value in values.items()})

    assert [platform(device) for device in ("cpu", "cuda", "cpu, cuda")] == ["A CPU", "A GPU", "A GPU"]


def test_a_lost_baseline_is_reported_and_never_replaced_by_the_one_before(own_store):
    baseline, tonight = made_up_run(), made_up_run()
    blessed(made_up_run())
    run_id = blessed(baseline).run_id
    with connect() as store:
        client = store.client
        artifacts = Path(store.run(run_id).info.artifact_uri.removeprefix("file://"))
        (blessing_run,) = store.runs(f"tags.reprotrack.blessing.run_id = '{run_id}'")
    client.delete_run(blessing_run.info.run_id)
    assert judged(tonight).blessing.run_id == run_id

    client.delete_run(run_id)
    judgement = judged(tonight)
    assert judgement.verdict == "baseline_lost"
    assert f"mlflow runs restore --run-id {run_id}" in judgement.summary

    client.restore_run(run_id)
    shutil.rmtree(baseline.folder)
    trace = artifacts / "record" / "trace-0.bin"
    trace.write_bytes(trace.read_bytes()[:-9] + b"damaged!!")
    judgement = judged(tonight)
    assert judgement.verdict == "baseline_lost"
    assert "trace-0.bin" in judgement.summary

    assert judged(tonight, bless=True).verdict == "blessed"
    blessed(tonight)
    assert judged(made_up_run()).verdict == "identical"


def test_a_new_blessing_says_how_it_differs_from_the_one_before(own_store):
    blessed(made_up_run())
    judgement = judged(made_up_run(2), bless=True)
    assert (judgement.verdict, judgement.next) == ("blessed", None)
    assert judgement.summary.startswith("now the baseline on cpu; against the one before: diverged: first at step 2")


def test_a_store_that_fails_in_the_search_for_blessings_counts_as_down(own_store, monkeypatch):
    def search_runs(*arguments, **options):
        raise ConnectionResetError("Connection reset by peer")  # a driver's error, which MLflow does not wrap

    blessed(made_up_run())
    monkeypatch.setattr("mlflow.MlflowClient.search_runs", search_runs)
    assert judged(made_up_run()).verdict == "tracking_down"

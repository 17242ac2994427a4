import shutil
import sys
from pathlib import Path

import pytest

from reprotrack.audit import baselines
from reprotrack.audit.bless import bless_run
from reprotrack.audit.history import history
from reprotrack.errors import ReprotrackError
from reprotrack.launch.recorded_command import Launch
from reprotrack.observed.plan import Plan
from reprotrack.publish.push import push
from reprotrack.schema.facts import Fact
from reprotrack.store.tracking import connect
from tests.support.commands import reprotrack_json
from tests.support.servers import dead_server


def recorded(name):
    launch = Launch([sys.executable, "job.py"], Plan(out=name))
    with open("log", "wb") as log:
        launch.run_contained(log)
    return name


def test_a_baseline_moves_only_by_a_blessing_and_keeps_its_history(audit, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTOR", "someone")
    (first,) = audit(bless=True, reason="first").jobs
    monkeypatch.setenv("SCALE", "2")
    changed = [audit().jobs[0] for _ in range(2)]
    assert [(job.verdict, job.baseline.run_id) for job in changed] == [("diverged", first.run_id)] * 2

    ref = changed[1].next.split()[2]
    answer = reprotrack_json("bless", ref, "-m", "the new scale is right", code=0)
    assert (answer["run_id"], answer["replaces"]["run_id"]) == (changed[1].run_id, first.run_id)
    assert audit().verdict == "passed"

    bless_run(first.run_id)
    assert audit().verdict == "failed"
    with connect() as store:
        found = baselines.blessings(store)
    assert [(item.who, item.why) for item in found] == [
        ("someone", "first"),
        ("someone", "the new scale is right"),
        ("someone", "no reason given"),
    ]


def test_any_finished_run_is_blessed_once_its_job_is_named(audit, monkeypatch):
    recorded("by-hand")
    for options, message in (
        ({}, "was not run by an audit"),
        ({"job": "job"}, "Name the suite"),
        ({"job": "jbo", "suite": "suite.yaml"}, 'Did you mean "job"'),
    ):
        with pytest.raises(ReprotrackError, match=message):
            bless_run("by-hand", **options)
    bless_run("by-hand", job="job", suite="suite.yaml")
    assert audit().verdict == "passed"
    assert bless_run("by-hand", job="job")[0].key.suite == "suite"
    assert len(history("job")[0].spans[0].runs) == 2

    monkeypatch.setenv("CODE", "1")
    with pytest.raises(ReprotrackError, match="cannot be a baseline: it failed"):
        bless_run(recorded("crashed"), job="job")


def test_each_suite_job_and_platform_has_its_own_baseline(audit):
    names = ["""it's "a" \\ 100%""", """it's "b" \\ 100%""", "Job", "job"]
    quoted = ["'" + name.replace("'", "''") + "'" for name in names]
    jobs = "".join(f"  - {{name: {name}, env: {{SCALE: {n}}}}}\n" for n, name in enumerate(quoted, 1))
    suite = f"command: python job.py\njobs:\n{jobs}"
    audit(suite, bless=True, platform="one")
    assert [job.verdict for job in audit(platform="one").jobs] == ["identical"] * 4

    (job,) = audit("jobs: [{name: job, command: python job.py}]", platform="two").jobs
    assert (job.verdict, job.notes) == ("no_baseline", ("This job has a baseline only on one (suite suite).",))
    assert audit("name: other\njobs: [{name: job, command: python job.py}]", platform="one").verdict == "inconclusive"


def test_the_platform_is_the_model_of_the_device_that_computed():
    def platform(device):
        values = {"observed.device": device, "cpu.model": "A CPU", "gpu.model": "A GPU", "gpu.driver": "580"}
        return baselines.platform_of({name: Fact(name, "environment", value) for name, value in values.items()})

    assert [platform(device) for device in ("cpu", "cuda", "cpu, cuda")] == ["A CPU", "A GPU", "A GPU"]


def test_a_lost_baseline_is_a_finding_and_never_the_one_before(audit):
    audit(bless=True)
    (blessed,) = audit(bless=True).jobs
    with connect() as store:
        client = store.client
        artifacts = Path(store.run(blessed.run_id).info.artifact_uri.removeprefix("file://"))
        entries = store.runs(f"tags.reprotrack.blessing.run_id = '{blessed.run_id}'")
    client.delete_run(entries[0].info.run_id)
    assert audit().jobs[0].baseline.run_id == blessed.run_id

    client.delete_run(blessed.run_id)
    (job,) = audit().jobs
    assert (job.status, job.verdict) == ("inconclusive", "baseline_lost")
    assert f"mlflow runs restore --run-id {blessed.run_id}" in job.summary

    client.restore_run(blessed.run_id)
    shutil.rmtree(blessed.runs[0])
    trace = artifacts / "record" / "trace-0.bin"
    trace.write_bytes(trace.read_bytes()[:-9] + b"damaged!!")
    (job,) = audit().jobs
    assert job.verdict == "baseline_lost"
    assert "trace-0.bin" in job.summary

    assert audit(bless=True).verdict == audit().verdict == "passed"


def test_with_the_server_down_it_says_so_first_and_loses_nothing(audit, monkeypatch):
    audit(bless=True)
    said = []
    with dead_server() as url, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//user:" + "hunter2hunter2@"))
        night, blessing = audit(progress=said.append), audit(bless=True)
    assert "cannot reach the MLflow store" in said[0]
    assert "hunter2" not in repr((said, night))
    assert (night.verdict, blessing.verdict) == ("inconclusive", "inconclusive")

    assert night.jobs[0].next == f"reprotrack push {night.jobs[0].runs[0]}"
    push(night.jobs[0].runs[0])
    assert blessing.jobs[0].next == f"reprotrack bless {blessing.jobs[0].runs[0]}"
    bless_run(blessing.jobs[0].runs[0])
    (timeline,) = history("job")
    assert ([len(span.runs) for span in timeline.spans], len(timeline.blessings)) == ([3], 2)

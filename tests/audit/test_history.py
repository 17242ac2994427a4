import re
import shutil

import pytest

from reprotrack.audit.bless import bless_run
from reprotrack.audit.history import read_history
from reprotrack.errors import ReprotrackError
from reprotrack.publish.push import push
from reprotrack.report.history import history_text
from reprotrack.store import client, keys
from reprotrack.store.tracking import connect
from tests.support.audits import CRASHED, JOB_TAGS, made_up_run
from tests.support.commands import reprotrack, reprotrack_json


def store_runs_without_files(tags_of_each):
    """Opening such a run shows as a problem."""
    with connect() as store:
        experiment = store.experiment()
        for number, own in enumerate(tags_of_each):
            tags = {**JOB_TAGS, keys.ID: f"{number:032x}", keys.UPLOADED: "yes", **own}
            store.create_run(experiment, f"run{number}", 1e9 + number, tags)


def in_outline(text):
    """Without times, ids and padding."""
    text = re.sub(r"\d{4}-\d\d-\d\d( \d\d:\d\d)?", "TIME", text)
    return [" ".join(line.split()) for line in re.sub(r"\b[0-9a-f]{8}\b", "ID", text).splitlines()]


def test_spans_of_identical_bits_and_what_changed_between_them(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTOR", "someone")
    runs = [made_up_run(1), made_up_run(1, **CRASHED), made_up_run(1), made_up_run(2), made_up_run(2), made_up_run(1)]
    run_ids = [push(run.folder) for run in runs]
    bless_run(run_ids[0], reason="first")
    with connect() as store:
        store.log(run_ids[3], tags={keys.BASELINE_ID: runs[0].info.id, keys.CAUSE: "env.SCALE"})
    shutil.rmtree("runs")  # as on another machine

    (job,) = reprotrack_json("history", "job", code=0)["jobs"]
    assert [[run["run_id"] for run in span["runs"]] for span in job["spans"]] == [
        [run_ids[0], run_ids[2]],
        run_ids[3:5],
        run_ids[5:],
    ]
    assert [span["same_as"] for span in job["spans"]] == [None, None, 1]
    assert [(run["run_id"], run["status"]) for run in job["incomplete"]] == [(run_ids[1], "failed")]
    suspects = [suspect for span in job["spans"][1:] for suspect in span["change"]["suspects"]]
    assert [(suspect["id"], suspect["baseline"], suspect["candidate"]) for suspect in suspects] == [
        ("env.SCALE", "1", "2"),
        ("env.SCALE", "2", "1"),
    ]

    whole = in_outline(reprotrack("history").stdout)
    assert whole == [
        "job (suite, on cpu): 5 runs in 3 spans",
        "1 TIME to TIME 2 runs ID to ID the baseline's bits",
        "↓ first at step 2, forward, net",
        "↓ confirmed cause: env.SCALE",
        "↓ changed: env.SCALE 1 → 2",
        "2 TIME to TIME 2 runs ID to ID",
        "↓ first at step 2, forward, net",
        "↓ changed: env.SCALE 2 → 1",
        "3 TIME 1 run ID the baseline's bits; back to the bits of span 1",
        "1 incomplete run, the last on TIME (ID)",
        "baseline ID, blessed by someone on TIME: first",
    ]
    newest = read_history(boundaries=1)
    assert [span.change is not None for span in newest.jobs[0].spans] == [False, False, True]
    assert in_outline(history_text(newest, 1)) == [whole[0], "1 earlier span (--all shows them)", *whole[5:]]


def test_jobs_are_chosen_by_suite_name_matrix_and_platform(project):
    store_runs_without_files(
        [
            {"reprotrack.job": "mlp[seed=0]"},
            {"reprotrack.job": "mlp[seed=0]", "reprotrack.platform": "gpu"},
            {"reprotrack.job": "mlp[seed=0]", "reprotrack.platform": ""},  # it died before its first tensor
            {"reprotrack.job": "mlp-wide", "reprotrack.suite": "other"},
        ]
    )

    def chosen(*job, **options):
        return [(job.job, job.platform, len(job.incomplete)) for job in read_history(*job, **options).jobs]

    on_cpu, on_gpu = ("mlp[seed=0]", "cpu", 2), ("mlp[seed=0]", "gpu", 2)
    assert chosen() == [("mlp-wide", "cpu", 1), on_cpu, on_gpu]
    assert chosen("mlp") == chosen(suite="suite") == chosen(suite="suite.yaml") == [on_cpu, on_gpu]
    assert chosen(platform="gpu") == [on_gpu]
    with pytest.raises(ReprotrackError, match='Did you mean "mlp-wide"'):
        chosen("mlp-wdie")


def test_more_runs_than_a_page_are_read_whole_and_only_a_boundary_is_opened(own_store, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 4)
    store_runs_without_files([{keys.HASH: "old"}] * 9 + [{keys.HASH: "new"}] * 2)
    (job,) = read_history().jobs
    assert [len(span.runs) for span in job.spans] == [9, 2]
    assert job.spans[0].problem is None
    assert '"run8"' in job.spans[1].problem


def test_no_history_is_an_error_that_creates_no_store(tmp_path):
    assert "holds no audited run" in reprotrack("history", code=2).stderr
    assert list(tmp_path.iterdir()) == []

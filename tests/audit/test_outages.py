import math
import signal
from dataclasses import replace

import pytest

from reprotrack.audit import tags
from reprotrack.audit.bless import bless_run
from reprotrack.audit.history import read_history
from reprotrack.audit.parent_run import complete_audit, open_parent_run, postponed_audits, write_summaries
from reprotrack.publish.push import push, unfinished_uploads
from reprotrack.results.audit import Audit, JobResult
from reprotrack.results.explanation import Explanation, Operator, OperatorSide
from reprotrack.store import keys
from reprotrack.store.tracking import connect
from tests.support.commands import reprotrack, reprotrack_process, write
from tests.support.servers import Proxy, dead_server
from tests.support.stores import own_experiment, session_server

SUITE = """
    command: python job.py
    jobs: [{name: one}, {name: two}, {name: three}]
"""


@pytest.fixture
def proxy(project, request, monkeypatch):
    with Proxy(session_server(request)) as proxy:
        for name, value in own_experiment(proxy.url).items():
            monkeypatch.setenv(name, value)
        yield proxy


def test_with_the_server_down_it_says_so_first_and_loses_nothing(audit, monkeypatch):
    audit(bless=True)
    said = []
    with dead_server() as url, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//user:" + "hunter2hunter2@"))
        night, blessing = audit(tell=said.append), audit(bless=True)
    assert "cannot reach the MLflow store" in said[0]
    assert "hunter2" not in repr((said, night))
    assert (night.verdict, blessing.verdict) == ("inconclusive", "inconclusive")
    (to_push,), (to_bless,) = night.jobs[0].runs, blessing.jobs[0].runs
    assert {str(run.folder) for run in unfinished_uploads()} == {to_push, to_bless}

    assert night.jobs[0].next == f"reprotrack push {to_push}"
    push(to_push)
    assert blessing.jobs[0].next == f"reprotrack bless {to_bless}"
    bless_run(to_bless)
    (job,) = read_history("job").jobs
    assert ([len(span.runs) for span in job.spans], len(job.blessings)) == ([3], 2)


def test_a_postponed_audit_is_completed_from_its_summary_even_one_with_nan(own_store, tmp_path):
    call = OperatorSide("mm", error=math.nan)
    operator = Operator(0, "output", call, call, None, None, False, (), max_abs=math.inf)
    job = JobResult("job", "diverged", "why", explanation=Explanation("confirmed", "", "a", "b", operator=operator))
    night = open_parent_run(Audit(suite="suite", started="", folder=str(tmp_path)), "night", 0)
    write_summaries(replace(night, jobs=(job,)))
    assert complete_audit(tmp_path, own_store) == night.run_id
    with connect() as store:
        parent = store.run(night.run_id)
    assert (parent.info.status, parent.data.tags[tags.STATUS]) == ("FAILED", "failed")
    assert parent.data.tags[keys.DESCRIPTION].startswith("**FAILED** suite: 1 failed\n\n- **failed** job: why\n")


@pytest.mark.slow
def test_push_completes_an_audit_whose_server_died_midway(audit, proxy):
    audit(SUITE, bless=True)

    def die_before_the_second_job(line):
        if line == "[2/3] two ...":
            proxy.mode = "drop"
            proxy.requests.clear()

    night = audit(tell=die_before_the_second_job)
    assert [job.verdict for job in night.jobs] == ["identical", "tracking_down", "tracking_down"]
    assert night.verdict == "inconclusive"
    assert "`reprotrack push`" in night.notes[0]
    assert len(proxy.requests) == 3  # one for each job, and one for the summary

    proxy.requests.clear()
    refused = reprotrack("push", code=2).stderr
    assert len(proxy.requests) == 1
    assert all(name in refused for name in ('"two-', '"three-', "the audit "))

    proxy.mode = "pass"
    assert reprotrack("push").stdout.count("Uploaded") == 3
    assert (unfinished_uploads(), postponed_audits()) == ([], [])
    with connect() as store:
        parent = store.run(night.run_id)
        children = store.runs(keys.equals(keys.tag(tags.PARENT), night.run_id))
        files = {found.path for found in store.client.list_artifacts(night.run_id)}
    assert (parent.info.status, parent.data.tags[tags.STATUS]) == ("FAILED", "inconclusive")
    assert files == {"audit.json", "junit.xml", "summary.md"}
    assert [run.data.tags[tags.STATUS] for run in children] == ["passed", "inconclusive", "inconclusive"]


@pytest.mark.slow
def test_the_next_audit_ends_a_killed_one_but_none_that_lives(audit):
    write("fatal.yaml", "jobs: [{name: fatal, command: [sh, -c, 'kill -9 $PPID'], check: true}]")
    reprotrack_process("audit", "fatal.yaml", code=-signal.SIGKILL)
    assert len(postponed_audits()) == 1

    meanwhile = []
    audit(bless=True, tell=lambda line: meanwhile.extend(postponed_audits()))
    assert meanwhile == postponed_audits() == []
    with connect() as store:
        (killed,) = store.runs(keys.equals(keys.tag(tags.SUITE), "fatal"), [store.experiment()])
    assert (killed.info.status, killed.data.tags[tags.STATUS]) == ("KILLED", "inconclusive")

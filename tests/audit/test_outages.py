import signal

import pytest

from reprotrack.audit import tags
from reprotrack.audit.postponed import postponed_audits
from reprotrack.publish.push import unfinished_uploads
from reprotrack.store import keys
from reprotrack.store.tracking import connect
from tests.support.commands import reprotrack, write
from tests.support.servers import Proxy, dead_server, mlflow_server

SUITE = """
    command: python job.py
    jobs: [{name: one}, {name: two}, {name: three}]
"""


@pytest.fixture
def proxy(project, tmp_path, monkeypatch):
    with mlflow_server(tmp_path / "server") as url, Proxy(url) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        yield proxy


def test_an_audit_that_never_reached_its_store_leaves_unfinished_uploads(audit, monkeypatch):
    with dead_server() as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        (job,) = audit().jobs
    assert [str(run.folder) for run in unfinished_uploads()] == list(job.runs)


def test_push_completes_an_audit_whose_server_died_midway(audit, proxy):
    audit(SUITE, bless=True)

    def die_before_the_second_job(line):
        if line == "[2/3] two ...":
            proxy.mode = "drop"
            proxy.requests.clear()

    night = audit(progress=die_before_the_second_job)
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


def test_the_next_audit_ends_a_killed_one_but_none_that_lives(audit):
    write("fatal.yaml", "jobs: [{name: fatal, command: [sh, -c, 'kill -9 $PPID'], check: true}]")
    reprotrack("audit", "fatal.yaml", code=-signal.SIGKILL)
    assert len(postponed_audits()) == 1

    meanwhile = []
    audit(bless=True, progress=lambda line: meanwhile.extend(postponed_audits()))
    assert meanwhile == postponed_audits() == []
    with connect() as store:
        (killed,) = store.runs(keys.equals(keys.tag(tags.SUITE), "fatal"), [store.experiment()])
    assert (killed.info.status, killed.data.tags[tags.STATUS]) == ("KILLED", "inconclusive")

"""Jobs that crash, hang, disagree with themselves or print secrets, each in a real process."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from reprotrack.audit import baselines
from reprotrack.results.audit import BaselineKey
from reprotrack.store.tracking import connect
from tests.support.commands import environment, write
from tests.support.servers import wait_for

# Leaves a grandchild in a session of its own, which ignores SIGTERM and has lost its parent.
ESCAPE = """
    import os, signal, sys, time

    name, ending = sys.argv[1:]
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            open(f"{name}.tmp", "w").write(str(os.getpid()))
            os.rename(f"{name}.tmp", f"{name}.pid")
            time.sleep(900)
        os._exit(0)
    while not os.path.exists(f"{name}.pid"):
        time.sleep(0.01)
    time.sleep(900) if ending == "hang" else os.kill(os.getpid(), signal.SIGSEGV)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="orphans are adopted on Linux only")


def verdicts(audit):
    return {job.name: job.verdict for job in audit.jobs}


def is_alive(name):
    return psutil.pid_exists(int(Path(f"{name}.pid").read_text()))


def test_only_whole_runs_that_agree_with_themselves_are_blessed(audit):
    write("noisy.py", "import os, numpy, reprotrack; reprotrack.watch('x', numpy.frombuffer(os.urandom(16), 'u1'))")
    result = audit(
        """
        jobs:
          - {name: crash, command: python job.py, env: {CODE: 7}}
          - {name: second, command: python job.py && mkdir once, repeats: 2}
          - {name: empty, command: echo done}
          - {name: absent, command: no-such-program}
          - {name: nowhere, command: python job.py, cwd: no-such-folder}
          - {name: noisy, command: python noisy.py, repeats: 2}
          - {name: good, command: python job.py, repeats: 2}
        """,
        bless=True,
    )
    assert verdicts(result) == {
        **dict.fromkeys(("crash", "second", "absent", "nowhere"), "crashed"),
        "empty": "inconclusive",
        "noisy": "repeats_differ",
        "good": "blessed",
    }
    assert result.verdict == "failed"
    assert result.jobs[1].summary == "repeat 2 exited with code 1"
    assert "once" in result.jobs[1].output
    with connect() as store:
        assert [blessing.job for blessing in baselines.all_blessings(store)] == ["good"]
        children = store.runs(f"tags.mlflow.parentRunId = '{result.run_id}'")
        assert store.run(result.run_id).info.status == "FAILED"
    statuses = {run.data.tags["reprotrack.job"]: run.data.tags["reprotrack.audit"] for run in children}
    assert (len(children), statuses) == (7, {job.name: job.status for job in result.jobs})
    assert "RUNNING" not in {run.info.status for run in children}


def test_repeats_that_disagree_are_explained_without_a_baseline(audit):
    write("noisy.py", "import numpy, reprotrack; reprotrack.watch('x', numpy.random.rand(4))")
    result = audit("jobs: [{name: noisy, command: python noisy.py, repeats: 2}]", explain=True)
    (job,) = result.jobs
    assert (job.verdict, job.explanation.outcome) == ("repeats_differ", "nondeterministic")
    assert (job.notes, job.next) == ((), None)
    assert "nondeterministic" in Path(result.folder, "1-noisy.html").read_text(encoding="utf-8")


def test_equal_bits_do_not_pass_a_run_that_crashed(audit, monkeypatch):
    audit(bless=True)
    monkeypatch.setenv("CODE", "1")
    assert verdicts(audit()) == {"job": "crashed"}


def test_a_jobs_own_name_tolerance_and_the_given_platform_reach_its_verdict(audit, monkeypatch):
    name = "a\t" + "é" * 400  # unfit for a run's name or a file's
    audit(f"jobs: [{{name: '{name}', command: python job.py, tolerance: {{rtol: 1e-3}}}}]", bless=True, platform="one")
    monkeypatch.setenv("SCALE", "1.00001")
    (job,) = audit(platform="one").jobs
    assert (job.verdict, job.baseline.key) == ("within_tolerance", BaselineKey("suite", name, "one"))


def test_checks_are_judged_by_exit_code_and_need_no_baseline(audit):
    result = audit(
        """
        jobs:
          - {name: ops, command: reprotrack ops --help}
          - {name: bad, command: exit 1, check: true}
          - {name: unsure, command: exit 3, check: true}
          - {name: slow, command: sleep 900, check: true, timeout: 0.1}
        """
    )
    assert list(verdicts(result).values()) == ["check_passed", "check_failed", "inconclusive", "timed_out"]


@pytest.mark.slow
@on_linux
def test_a_hung_or_crashed_job_fails_alone_and_leaves_no_process(audit):
    write("escape.py", ESCAPE)
    bystander = subprocess.Popen(["sleep", "900"])
    try:
        result = audit(
            """
            jobs:
              - {name: crash, command: python escape.py crash crash}
              - {name: hang, command: python escape.py hang hang, timeout: 15}
              - {name: good, command: python job.py}
            """,
            bless=True,
        )
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    assert verdicts(result) == {"crash": "crashed", "hang": "timed_out", "good": "blessed"}
    assert "signal 11" in result.jobs[0].summary
    assert not is_alive("crash")
    assert not is_alive("hang")


@pytest.mark.slow
@on_linux
def test_a_cancelled_audit_ends_its_job_and_does_not_pass(project):
    write("escape.py", ESCAPE)
    write("suite.yaml", "jobs: [{name: a, command: 'true', check: on}, {name: b, command: python escape.py b hang}]")
    command = [sys.executable, "-m", "reprotrack", "audit", "suite.yaml", "--junit", "junit.xml"]
    with subprocess.Popen(command, env=environment()) as process:
        wait_for(lambda: os.path.exists("b.pid") or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 3
    assert not is_alive("b")
    assert [case[0].get("type") for case in ElementTree.parse("junit.xml").iter("testcase")] == [None, "not_run"]
    with connect() as store:
        assert store.runs("", [store.experiment()])[0].info.status == "KILLED"


def test_secrets_reach_no_output(audit, monkeypatch, own_store):
    secrets = ("s3cr3t-" + "from-the-shell", "s3cr3t-" + "in-the-suite", "s3cr3t-" + "in-a-command")
    monkeypatch.setenv("SERVICE_TOKEN", secrets[0])
    write(
        "loud.py", "import os, sys; sys.exit(' '.join([os.environ['SERVICE_TOKEN'], os.environ['API_KEY'], *sys.argv]))"
    )
    result = audit(
        f"jobs: [{{name: job, command: python loud.py --password {secrets[2]}, env: {{API_KEY: {secrets[1]}}}}}]"
    )
    assert "loud.py --password" in result.jobs[0].output
    store = Path(own_store.removeprefix("sqlite:///")).parent
    files = [path for folder in (Path(".reprotrack"), store) for path in folder.rglob("*") if path.is_file()]
    assert {"1-job.log", "audit.json", "output.txt", "mlflow.db"} <= {path.name for path in files}
    assert [path for path in files if b"s3cr3t-" in path.read_bytes()] == []
    assert "s3cr3t-" not in repr(result)

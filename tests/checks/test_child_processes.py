import psutil
import pytest

from reprotrack.checks.child import Call, run_calls
from tests.support.commands import write


@pytest.fixture
def run(tmp_path):
    write(
        "probes.py",
        """
        import os, subprocess, sys, time

        def chatty(channel, value):
            print("{not json")
            channel.send(value=value)

        def raises(channel):
            raise ValueError("no\\ngood")

        def aborts(channel):
            channel.send(value="before")
            print("last words", flush=True)
            os.abort()

        def exits(channel):
            sys.exit(0)

        def hangs(channel):
            channel.send(value=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
            time.sleep(600)
        """,
    )
    return lambda name, arguments=None, **options: run_calls(
        [Call(f"probes:{name}", arguments or {}, {"PYTHONPATH": str(tmp_path)}, **options)]
    )[0]


def test_printing_does_not_disturb_the_answer(run):
    answer = run("chatty", {"value": "é"})
    assert (answer.get("value"), answer.problem) == ("é", None)


def test_each_way_of_not_returning_is_a_problem(run):
    assert run("raises").problem == "ValueError: no good"
    assert run("exits").problem == "ended early with exit code 0"
    assert "could not start" in run("exits", python="/no/such/python").problem
    crashed = run("aborts")
    assert (crashed.get("value"), crashed.problem) == ("before", "crashed (Aborted): last words")


def test_a_hang_is_ended_with_its_children(run):
    answer = run("hangs", timeout=8)
    assert answer.problem == "gave no answer within 8 s"
    try:
        child = psutil.Process(answer.get("value"))
        psutil.wait_procs([child], timeout=5)
        assert child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass

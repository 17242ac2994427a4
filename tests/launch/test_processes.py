"""Real processes. Each one sleeps for a minute at most, so a failing test leaves nothing behind for long."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from reprotrack.launch import processes
from reprotrack.launch.processes import end_now, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")

# Each script prints the id of the process of interest, once that is as the name says.
SLEEPER = "echo $$; exec sleep 60"
WORKER_IN_OWN_SESSION = f"setsid sh -c '{SLEEPER}' & wait"
DAEMON = f"setsid sh -c '{SLEEPER}' &"
ORPHAN = f"sh -c '{SLEEPER}' &"
IGNORES_SIGTERM = f"trap '' TERM; {SLEEPER}"


@contextlib.contextmanager
def shell(script, **options):
    """Yields the shell's process, and the one whose id was printed."""
    with running(["sh", "-c", script], stdout=subprocess.PIPE, **options) as process, process.stdout:
        yield process, psutil.Process(int(process.stdout.readline()))


@contextlib.contextmanager
def bystander(*command, **options):
    with subprocess.Popen(command or ["sleep", "60"], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def is_sleeping(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.fixture(params=[True, False], ids=["own session", "our session"])
def own_session(request):
    return request.param


def test_a_worker_in_a_session_of_its_own_is_ended(own_session):
    with shell(WORKER_IN_OWN_SESSION, own_session=own_session) as (process, worker):
        assert os.getsid(worker.pid) == worker.pid
        assert (os.getsid(process.pid) == process.pid) == own_session
    assert not worker.is_running()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("script", [DAEMON, ORPHAN], ids=["daemon", "orphan"])
def test_what_outlives_the_command_is_ended_and_collected(script, own_session):
    with shell(f"{script} exit 7", own_session=own_session) as (process, left):
        process.wait()
        assert left.ppid() == os.getpid()
    assert not left.is_running()
    assert process.returncode == 7


def test_the_exit_code_survives_although_nobody_waited():
    with running(["sh", "-c", "exit 7"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert process.returncode == 7


def test_a_command_gets_time_to_clean_up():
    with shell("trap 'exit 5' TERM; echo $$; while :; do sleep 0.05; done") as (process, _):
        pass
    assert process.returncode == 5


def test_a_command_that_ignores_sigterm_is_killed(monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.5)
    with shell(IGNORES_SIGTERM) as (process, _):
        pass
    assert process.returncode == -signal.SIGKILL


def test_ctrl_c_during_the_grace_kills_at_once(monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 60)
    script = "trap 'kill -INT $PPID; exec sleep 60' TERM; echo $$; while :; do sleep 0.05; done"
    with pytest.raises(KeyboardInterrupt), shell(script) as (process, _):
        pass
    assert process.returncode == -signal.SIGKILL


def test_end_now_ends_one_of_several_commands(own_session):
    with (
        shell(WORKER_IN_OWN_SESSION, own_session=own_session) as (first, first_worker),
        shell(WORKER_IN_OWN_SESSION, own_session=own_session) as (second, second_worker),
    ):
        end_now(first)
        assert (first.returncode, is_sleeping(first_worker)) == (-signal.SIGTERM, False)
        assert (second.poll(), is_sleeping(second_worker)) == (None, True)
    assert not first_worker.is_running()
    assert not second_worker.is_running()


@pytest.mark.parametrize("leaving", [0, 1], ids=["older first", "newer first"])
def test_overlapping_blocks_end_only_their_own_processes(leaving, own_session):
    with contextlib.ExitStack() as older, contextlib.ExitStack() as newer:
        blocks = [older, newer]
        commands, daemons = [], []
        for block in blocks:
            command, daemon = block.enter_context(shell(f"({DAEMON}); exec sleep 60", own_session=own_session))
            commands.append(command)
            daemons.append(daemon)
        blocks[leaving].close()
        staying = 1 - leaving
        assert (commands[leaving].returncode, daemons[leaving].is_running()) == (-signal.SIGTERM, False)
        assert (commands[staying].poll(), is_sleeping(daemons[staying])) == (None, True)
    assert not daemons[staying].is_running()


def test_commands_of_several_threads_keep_their_exit_codes():
    all_started = threading.Barrier(4)

    def exit_code(number):
        with running(["sh", "-c", f"sleep 0.{number}; exit {number}"]) as process:
            all_started.wait(60)
            return process.wait()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(exit_code, range(4))) == [0, 1, 2, 3]


def test_an_earlier_process_is_spared_even_if_it_is_orphaned_meanwhile(own_session):
    with bystander("sh", "-c", WORKER_IN_OWN_SESSION, stdout=subprocess.PIPE) as parent, bystander() as other:
        worker = psutil.Process(int(parent.stdout.readline()))
        with shell(SLEEPER, own_session=own_session):
            parent.kill()
            parent.wait()
        assert (other.poll(), is_sleeping(worker)) == (None, True)
        worker.kill()
        worker.wait()


def test_a_process_that_is_started_meanwhile_is_spared_and_keeps_its_exit_code():
    with contextlib.ExitStack() as bystanders:
        with shell(SLEEPER):
            sleeping = bystanders.enter_context(bystander())
            ended = bystanders.enter_context(bystander("sh", "-c", "exit 9"))
            os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        assert (sleeping.poll(), ended.poll()) == (None, 9)


def test_a_command_that_cannot_start_raises():
    with pytest.raises(FileNotFoundError), running(["/no/such/program"]):
        pass


def test_adoption_ends_with_the_last_block_and_a_healthy_end_is_quiet():
    script = f"""
import contextlib, subprocess
from reprotrack.launch.processes import _adopt_orphans, running
with contextlib.ExitStack() as older, contextlib.ExitStack() as newer:
    for block in (older, newer):
        block.enter_context(running(["sh", "-c", {WORKER_IN_OWN_SESSION!r}], stdout=subprocess.PIPE)).stdout.readline()
    older.close()
    print(_adopt_orphans(True))
print(_adopt_orphans(False))
"""
    environ = {**os.environ, "REPROTRACK_DEBUG": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\nFalse\n", "")

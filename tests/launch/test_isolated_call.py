import importlib
import math
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from reprotrack.launch.isolated_call import CallOutcome, IsolatedCall, run_call, run_calls, started
from tests.support.commands import write

PROBES = """
import importlib.util, os, subprocess, sys, time
from dataclasses import dataclass

@dataclass(frozen=True)
class Said:
    words: tuple[str, ...] = ()
    number: float = 0

def echoes(channel, message):
    print("{not json")
    channel.send(message)

def raises(channel):
    raise ValueError("no\\ngood at https://me:hunter2secret@example.org")

def aborts(channel):
    channel.send(Said(("before",)))
    print("last words", flush=True)
    os.abort()

def exits(channel):
    sys.exit(0)

def hangs(channel):
    channel.send(Said(number=subprocess.Popen(["sleep", "60"], start_new_session=True).pid))
    time.sleep(60)

def waits_for_the_stop(channel):
    channel.send(Said(("waiting",)))
    while not channel.asked_to_stop():
        time.sleep(0.01)
    channel.send(Said(("stopping",)))

def lists_packages(channel):
    from reprotrack import text
    channel.send(Said(tuple(filter(importlib.util.find_spec, ("json", "psutil", "msgspec", "processes")))))
"""


@pytest.fixture
def probes(tmp_path, monkeypatch):
    """A module that this process and its children can import."""
    write("isolated_probes.py", PROBES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    yield importlib.import_module("isolated_probes")
    del sys.modules["isolated_probes"]


@pytest.fixture
def call(probes):
    return lambda function, **options: IsolatedCall(function, sends=(probes.Said,), **options)


def first_message(running_call):
    while True:
        has_ended = running_call.exit_code is not None
        if messages := list(running_call.receive()):
            return messages[0]
        assert not has_ended, running_call.problem()
        time.sleep(0.01)


def test_a_message_arrives_as_its_type_whatever_is_printed(probes, call):
    message = probes.Said(("é", "undecodable \udcff"), math.inf)
    assert run_call(call(partial(probes.echoes, message=message))) == CallOutcome((message,), None)


def test_each_way_of_not_returning_is_a_problem(probes, call):
    calls = [call(probes.raises), call(probes.exits), call(probes.exits, python="/no/python"), call(probes.aborts)]
    raised, exited, unstarted, aborted = run_calls(calls, at_once=2)
    assert raised.problem.startswith("ValueError: no good at https://")
    assert "hunter2secret" not in raised.problem
    assert exited.problem == "ended early with exit code 0"
    assert unstarted.problem == "could not start /no/python: No such file or directory"
    assert aborted == CallOutcome((probes.Said(("before",)),), "crashed (Aborted): last words")


def test_a_hang_is_ended_after_its_time(probes, call):
    assert run_call(call(probes.hangs, timeout=0.2)).problem == "gave no answer within 0.2 s"


def test_leaving_the_block_ends_what_the_function_started(probes, call):
    with started(call(probes.hangs)) as running_call:
        sleeper = psutil.Process(int(first_message(running_call).number))
    assert not sleeper.is_running()


def test_messages_come_once_each_while_the_function_runs(probes, call):
    with started(call(probes.waits_for_the_stop)) as running_call:
        assert first_message(running_call).words == ("waiting",)
        assert list(running_call.receive()) == []
        running_call.ask_to_stop()
        assert first_message(running_call).words == ("stopping",)


def test_another_interpreter_needs_neither_reprotrack_nor_its_dependencies(probes, call, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    outcome = run_call(call(probes.lists_packages, python=str(tmp_path / "bare/bin/python")))
    assert outcome == CallOutcome((probes.Said(("json",)),), None)


def test_debugging_shows_the_childs_traceback(probes, call, monkeypatch, capsys):
    monkeypatch.setenv("REPROTRACK_DEBUG", "1")
    run_call(call(probes.raises))
    said = capsys.readouterr().err
    assert "in raises" in said
    assert "hunter2secret" not in said

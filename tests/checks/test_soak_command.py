import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import environment, reprotrack, reprotrack_json, write

SMALL = ("-bs", "1", "--blocks", "3", "--channels", "4", "--size", "8")


def faulty_torch(condition, action="result.mul_(1 + 2**-20)"):
    """Spoils torch.cat, which each block calls once, whenever `condition` holds. `calls` counts from 0."""
    write(
        "site/sitecustomize.py",
        f"""
        import itertools, os, sys

        if sys.orig_argv[1].endswith("child_main.py"):
            import torch

            cat, counter = torch.cat, itertools.count()
            try:
                os.mkdir("first")
                first = True
            except FileExistsError:
                first = False

            def spoilt(*args, **kwargs):
                result, calls = cat(*args, **kwargs), next(counter)
                if {condition}:
                    {action}
                return result

            torch.cat = spoilt
        """,
    )
    return {"PYTHONPATH": os.path.abspath("site")}


def test_two_healthy_workers_pass_and_are_compared():
    soak = reprotrack_json("soak", "-i", "-1,-1", "-t", "0.005", *SMALL, code=0)
    assert soak["rounds_compared"] >= 1
    assert all(device["trips"] >= 2 and 0 < device["max_error"] < 1e-5 for device in soak["devices"])
    assert not Path(".reprotrack").exists()


def test_the_self_test_passes_by_catching_its_bit():
    done = reprotrack("soak", "-i", "-1", "--self-test", *SMALL)
    assert re.match(r"PASSED  self-test: one bit flipped in block \d \(\w+\) was caught", done.stdout)


def test_the_self_test_fails_when_the_digest_is_blind():
    blind = "from reprotrack.numerics import tensors; tensors.Digests.result = lambda self: [0]"
    soak = reprotrack_json("soak", "-i", "-1", "--self-test", *SMALL, env=faulty_torch("True", blind), code=1)
    assert soak["reason"].endswith("was not caught")


def test_a_fault_exits_1_and_its_replay_tells_passing_from_lasting():
    (fault,) = reprotrack_json("soak", "-i", "-1", *SMALL, env=faulty_torch("calls == 6 * 4 + 1"), code=1)["faults"]
    assert (fault["trip"], fault["direction"], fault["block"], fault["lasting"]) == (4, "forward", 1, False)
    assert sorted(os.listdir(fault["kept"])) == ["fault.json", "tensors.safetensors"]
    replay = ("soak", "-i", "-1", "--replay", fault["kept"])
    assert "the fault did not come back" in reprotrack(*replay).stdout
    assert "it gave the faulty bits again" in reprotrack(*replay, env=faulty_torch("calls % 6 == 1"), code=1).stdout
    os.truncate(Path(fault["kept"], "tensors.safetensors"), 100)
    assert "cut short" in reprotrack(*replay, code=2).stderr


def test_a_device_that_is_steadily_wrong_is_found_by_its_peer():
    soak = reprotrack_json("soak", "-i", "-1", "-i", "-1", *SMALL, env=faulty_torch("first and calls % 6 == 2"), code=1)
    assert [(fault["kind"], fault["block"]) for fault in soak["faults"]] == [("disagreement", 2)] * 2
    assert Path(soak["faults"][0]["kept"], "tensors.safetensors").is_file()


@pytest.mark.parametrize(
    ("action", "code", "words"),
    [
        ("os.abort()", 1, "FAILED  cpu: crashed"),
        ("os.kill(os.getpid(), 9)", 3, "killed from outside"),
        ("raise torch.cuda.OutOfMemoryError('CUDA out of memory')", 2, "Try -bs 4"),
    ],
)
def test_a_worker_that_dies_is_never_a_pass(action, code, words):
    done = reprotrack("soak", "-i", "-1", *SMALL, "-bs", "8", env=faulty_torch("calls == 20", action), code=code)
    assert words in done.stdout + done.stderr


@pytest.mark.parametrize(("minutes", "code"), [("0", 0), ("30", 3)])
def test_ctrl_c_gives_the_summary_so_far(minutes, code):
    command = [sys.executable, "-m", "reprotrack", "soak", "-i", "-1", "-t", minutes, *SMALL, "--json"]
    with subprocess.Popen(
        command,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background pytest ignores it
    ) as process:
        try:
            assert any(re.search(rb" [1-9][\d,]* trips", line) for line in process.stderr)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        soak = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, soak["interrupted"]) == (code, True)
    assert soak["devices"][0]["trips"] >= 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        pytest.param([], "Use -i -1", marks=pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="has a GPU")),
        (["-i", "-1", "-bs", "65536"], "Try -bs"),
        (["-i", "-2"], "names no devices"),
        (["-bs", "0"], "batch size 0"),
        (["--channels", "7"], "odd"),
        (["-t", "nan"], "not a time"),
        (["--replay", "nowhere"], "no fault.json"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    (line,) = reprotrack("soak", *arguments, code=2).stderr.splitlines()
    assert cause in line

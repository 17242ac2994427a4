import contextlib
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

        if sys.orig_argv[1].endswith("isolated_main.py"):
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


@pytest.mark.slow
def test_two_healthy_workers_pass_and_are_compared():
    soak = reprotrack_json("soak", "-i", "-1,-1", "-t", "0.005", *SMALL, code=0)
    assert soak["rounds_compared"] >= 1
    assert all(device["trips"] >= 2 and 0 < device["max_error"] < 1e-5 for device in soak["devices"])
    assert not Path(".reprotrack").exists()


def test_the_self_test_passes_by_catching_its_bit():
    done = reprotrack("soak", "-i", "-1", "--self-test", *SMALL)
    assert done.stdout.splitlines()[:3] == [
        "PASSED  self-test: one bit flipped in block 2 (inverse) was caught, and its block named",
        "Planted   cpu: the same work gave other bits",
        "          first at round 0, trip 2, block 2 (inverse)",
    ]
    assert "Work      3 blocks on (1, 4, 8, 8), seed 0" in done.stdout
    assert "2 trips, 14.3 kB checked" in done.stdout


@pytest.mark.slow
def test_the_self_test_fails_when_the_digest_is_blind():
    blind = "from reprotrack.observed.torch import tensors; tensors.Digests.result = lambda self: [0]"
    soak = reprotrack_json("soak", "-i", "-1", "--self-test", *SMALL, env=faulty_torch("True", blind), code=1)
    assert soak["reason"].endswith("was not caught")


@pytest.fixture(scope="module")
def passing_fault(tmp_path_factory):
    """One soak that fails in block 1 of trip 4."""
    folder = tmp_path_factory.mktemp("soak")
    with contextlib.chdir(folder):
        env = faulty_torch("calls == 6 * 4 + 1")
        (fault,) = reprotrack_json("soak", "-i", "-1", *SMALL, "--out", folder / "out", env=env, code=1)["faults"]
    return fault


def test_a_fault_exits_1_and_is_kept(passing_fault):
    fields = ("kind", "round", "trip", "direction", "block", "lasting")
    assert [passing_fault[name] for name in fields] == ["mismatch", 0, 4, "forward", 1, False]
    assert sorted(os.listdir(passing_fault["kept"])) == ["fault.json", "tensors.safetensors"]


def test_the_replay_of_a_passing_fault_passes(passing_fault):
    lines = reprotrack("soak", "-i", "-1", "--replay", passing_fault["kept"]).stdout.splitlines()
    assert lines[0] == "PASSED  replay: the fault did not come back"
    assert not any(line.startswith("Note") for line in lines)


@pytest.mark.slow
def test_a_replay_knows_the_faulty_bits(passing_fault):
    done = reprotrack("soak", "-i", "-1", "--replay", passing_fault["kept"], env=faulty_torch("calls % 6 == 1"), code=1)
    assert done.stdout.startswith("FAILED  replay: cpu: it gave the faulty bits again")


def test_tensors_that_are_cut_short_are_not_replayed(passing_fault):
    shutil.copytree(passing_fault["kept"], "cut")
    os.truncate("cut/tensors.safetensors", 100)
    assert "cut short" in reprotrack("soak", "-i", "-1", "--replay", "cut", code=2).stderr


@pytest.mark.slow
def test_a_device_that_is_steadily_wrong_is_found_by_its_peer():
    soak = reprotrack_json("soak", "-i", "-1", "-i", "-1", *SMALL, env=faulty_torch("first and calls % 6 == 2"), code=1)
    assert [(fault["kind"], fault["block"]) for fault in soak["faults"]] == [("disagreement", 2)] * 2
    assert Path(soak["faults"][0]["kept"], "tensors.safetensors").is_file()


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_worker_that_hangs_is_a_fault(monkeypatch):
    monkeypatch.setattr("reprotrack.checks.soak.supervisor.HANG_SECONDS", 1)
    env = faulty_torch("calls == 20", "__import__('time').sleep(600)")
    (fault,) = reprotrack_json("soak", "-i", "-1", *SMALL, env=env, code=1)["faults"]
    assert fault["kind"] == "hang"


@pytest.mark.slow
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
        pytest.param(["-i", "-1", "-bs", "65536"], "Try -bs", marks=pytest.mark.slow),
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

import importlib.util
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.commands import reprotrack, reprotrack_json, write

# A stand-in for CuPy that is numpy, but for what a test adds.
LOOKALIKE = """
import os, types, numpy
from numpy import *
__version__ = "1.0"
asnumpy = asarray
cuda = types.SimpleNamespace(is_available=lambda: True)
"""
JITTOR = os.environ.get("JITTOR_PYTHON")


def lookalike(change):
    write("site/cupy.py", LOOKALIKE + change)
    return {"PYTHONPATH": os.path.abspath("site")}


def statuses(ops):
    return {(case["op"], one["backend"]): one["status"] for case in ops["operations"] for one in case["results"]}


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_generated_input_passes_on_every_backend_that_is_here():
    ops = reprotrack_json("ops", code=0)
    ran = {backend["name"] for backend in ops["backends"] if not backend["skipped"]}
    assert ran >= {"numpy", "torch-cpu", "jax"}
    assert len(statuses(ops)) == 20 * len(ran)
    assert all(len(case["pairs"]) == len(ran) * (len(ran) - 1) // 2 for case in ops["operations"])
    assert " ".join(backend["name"] for backend in ops["backends"]) == "numpy torch-cpu torch-cuda cupy jax jittor"


@pytest.mark.skipif(not JITTOR, reason="set JITTOR_PYTHON to an interpreter with Jittor; its first build takes minutes")
def test_jittor_runs_in_its_own_interpreter():
    options = ["--op", "sum,exp", "--axis", "1", "--keepdim", "--backend", "numpy,jittor"]
    ops = reprotrack_json("ops", *options, "--python", f"jittor={JITTOR}", code=0)
    assert statuses(ops)["sum", "jittor"] == statuses(ops)["exp", "jittor"] == "rounding"
    assert ops["operations"][1]["pairs"][0]["total"] == 32 * 48 * 64


@pytest.mark.slow
def test_the_counts_are_those_of_the_frameworks_themselves():
    x = np.random.default_rng(1).standard_normal((8, 256, 16), np.float32)
    np.savez("in put.npz", x=x, names=np.array(["a"]))
    ops = reprotrack_json(
        "ops", "in put.npz", "--op", "Sum", "--axis", "1", "--keepdim", "--backend", "numpy,torch-cpu", code=0
    )
    (case,) = ops["operations"]
    differing = (x.sum(1) != torch.from_numpy(x).sum(1).numpy()).sum()
    assert (case["values"], case["pairs"][0]["differing"]) == (128, differing)
    assert case["nearest"] == ["torch-cpu"]  # numpy adds along this axis in a plain loop
    assert "names" in ops["notes"][0]


@pytest.mark.slow
def test_two_bfloat16_arrays_are_multiplied_where_that_type_exists():
    save_file({"a": torch.randn(5, 8).bfloat16(), "b": torch.randn(8, 3).bfloat16()}, "pair.safetensors")
    options = ["--op", "matmul", "--array", "a", "--array", "b", "--backend", "numpy,torch-cpu"]
    ops = reprotrack_json("ops", "pair.safetensors", *options, code=3)
    assert (statuses(ops), ops["operations"][0]["values"]) == ({("matmul", "torch-cpu"): "rounding"}, 15)
    assert ops["reason"] == "asked for, but not checked: numpy"


def test_a_planted_wrong_operation_is_named():
    env = lookalike("def cumsum(x, axis): return numpy.cumsum(x, axis) - x")
    np.savez("in put.npz", x=np.float32([[1, 2, 4]]), names=np.array(["a"]))
    lines = reprotrack("ops", "in put.npz", "--backend", "numpy,cupy", env=env, code=1).stdout.splitlines()
    assert lines[:3] == [
        "FAILED  beyond rounding, likely a bug: cumsum on cupy",
        "Input     in put.npz",
        f"Backends  numpy {np.__version__} (cpu), cupy 1.0 (cuda)",
    ]
    assert lines[3].startswith('Note      "names" has dtype ')
    assert "cumsum(x, axis=1) of float32[1, 3], 3 values: LIKELY BUG" in lines
    assert "  nearest the reference: numpy" in lines
    assert any(line.startswith("  cupy: 3 outside the bound; at [0, 0] it gave 0.0 for 1.0 ± ") for line in lines)


def test_a_backend_that_crashes_is_not_a_pass():
    env = lookalike("def exp(x): os.abort()")
    ops = reprotrack_json("ops", "--op", "sum,exp", "--backend", "numpy,cupy", env=env, code=3)
    assert ops["reason"].startswith("cupy stopped in exp: crashed")
    assert statuses(ops)["sum", "cupy"] == "rounding"


def test_a_backend_that_cannot_start_says_why_and_downloads_are_off():
    write(
        "site/jittor.py",
        'import os; raise RuntimeError(f\'no g++; {os.environ["use_mkl"]} {os.environ["nvcc_path"]!r}\')',
    )
    options = ["--backend", "jittor", "--python", f"jittor={sys.executable}"]
    done = reprotrack("ops", *options, env={"PYTHONPATH": os.path.abspath("site")}, code=3)
    assert "Skipped   jittor: cannot start: RuntimeError: no g++; 0 ''" in done.stdout


def test_no_value_checked_is_not_a_pass():
    assert (
        reprotrack_json("ops", "--shape", "0,4", "--op", "exp", "--backend", "numpy", code=3)["verdict"]
        == "inconclusive"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.npz"], "missing.npz"),
        (["objects.npz"], "unpickled"),
        (["complex.npy"], "complex128"),
        (["two.npz", "--array", "c"], 'no array "c"'),
        (["two.npz", "--array", "a", "--array", "b", "--op", "matmul"], "does not fit"),
        (["--op", "sofmax"], 'Did you mean "softmax"'),
        (["--axis", "3"], "no axis 3"),
        (["--shape", "100000,100000"], "too large"),
        (["--python", "jittor=/no/python"], "names no program"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    np.savez("objects.npz", x=np.array([{}], object))
    np.savez("two.npz", a=np.ones((2, 3)), b=np.ones((2, 3)))
    np.save("complex.npy", np.ones(3, complex))
    (line,) = reprotrack("ops", *arguments, code=2).stderr.splitlines()
    assert cause in line


@pytest.mark.slow
def test_the_result_and_the_fingerprint_reach_mlflow(tmp_path):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/store.db"
    done = reprotrack("ops", "--op", "sum", "--backend", "numpy", "--mlflow", env={"MLFLOW_TRACKING_URI": uri})
    client = MlflowClient(uri)
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert run.info.run_id in done.stderr
    assert run.data.tags["reprotrack.verdict"] == "passed"
    assert any(torch.__version__ in value for value in run.data.params.values())
    assert "result.json" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]


def test_one_backend_is_shown_against_the_reference():
    options = ("--backend", "numpy", "--shape", "8,64")
    (case,) = reprotrack_json("ops", *options, "--op", "Sum", code=0)["operations"]
    lines = reprotrack("ops", *options).stdout.splitlines()
    (row,) = [line.split() for line in lines if line.startswith("sum(")]
    error = case["results"][0]["error"]
    assert row[3:6] == ["numpy", f"{error['differing']:,}", f"{error['max_ulp']:,}"]

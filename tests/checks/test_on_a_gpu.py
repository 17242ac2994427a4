import importlib.util

import pytest

from tests.support.commands import ROOT, python, reprotrack, reprotrack_json

pytestmark = pytest.mark.cuda

HAS_CUPY = importlib.util.find_spec("cupy") is not None


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=mlp", "numerics.import_order=" + ("cupy_first" if HAS_CUPY else "torch_only")],
        ["model=revblock", "numerics=strict"],
        ["model=revblock", "numerics.autocast=float16"],
    ],
    ids=" ".join,
)
def test_training_lowers_the_loss(overrides):
    lines = python(ROOT / "train.py", "device=cuda", *overrides).stdout.splitlines()
    print(*lines, sep="\n")
    assert "on cuda" in lines[0]
    assert float(lines[-1].split()[2]) < float(lines[1].split()[-1]) / 5


def test_doctor_finds_the_gpu_and_which_cudnn_is_loaded():
    import torch

    doctor = reprotrack_json("doctor")
    print(doctor)
    assert doctor["verdict"] == "passed"
    assert doctor["devices"][1]["name"] == torch.cuda.get_device_name(0)
    (loaded,) = [copy for copy in doctor["libraries"] if copy["library"] == "cudnn" and "torch" in copy["loaded_by"]]
    major, minor, patch = map(int, loaded["version"].split("."))
    assert major * (10_000 if major >= 9 else 1000) + minor * 100 + patch == torch.backends.cudnn.version()
    assert all(copy["works"] for copy in doctor["libraries"] if copy["loaded_by"])
    assert [order["device"] for order in doctor["import_orders"]] == ["cuda", "cuda"] * HAS_CUPY


def test_doctor_says_that_the_gpu_is_hidden():
    doctor = reprotrack_json("doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    print(doctor)
    assert doctor["verdict"] == "passed"
    assert "gpu.hidden" in [finding["id"] for finding in doctor["findings"]]


def test_soak_passes_at_the_default_sizes():
    soak = reprotrack_json("soak", "-t", "0.2")
    print(soak)
    (gpu,) = soak["devices"]
    assert soak["verdict"] == "passed"
    assert gpu["trips"] >= 2
    assert 0 < gpu["max_error"] < 1e-4
    assert gpu["temperature"] > 0
    assert gpu["clock_mhz"] > 0


def test_soak_catches_one_flipped_bit():
    soak = reprotrack_json("soak", "--self-test")
    print(soak)
    assert (soak["verdict"], soak["faults"][0]["kind"]) == ("passed", "mismatch")


def test_soak_compares_two_workers():
    soak = reprotrack_json("soak", "-i", "0,0", "-bs", "2", "-t", "0.05")
    print(soak)
    assert soak["verdict"] == "passed"
    assert soak["rounds_compared"] >= 1


def test_soak_suggests_a_batch_size():
    said = reprotrack("soak", "-bs", "60000", code=2).stderr
    print(said)
    assert "Try -bs" in said


@pytest.mark.parametrize(
    "options", [[], ["--tf32", "--op", "matmul"], ["--dtype", "float16"], ["--dtype", "bfloat16"]], ids=" ".join
)
def test_ops_clears_every_backend(options):
    ops = reprotrack_json("ops", *options)
    print(ops["reason"], ops["backends"])
    assert ops["verdict"] == "passed"
    on_gpu = {backend["name"] for backend in ops["backends"] if backend["device"] == "cuda"}
    assert on_gpu >= ({"torch-cuda", "cupy"} if HAS_CUPY else {"torch-cuda"})
    assert all("bfloat16" in skip["reason"] for case in ops["operations"] for skip in case["skipped"])

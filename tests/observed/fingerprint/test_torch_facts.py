import shutil

import pytest

from reprotrack.facts.table import describe, environment_hash, key_facts
from reprotrack.observed.fingerprint.libraries import cudnn_version_text
from reprotrack.observed.torch.settings import SETTINGS
from tests.support.facts import facts_of

LOOP = """
    import os, random, sys
    import numpy as np, torch
    random.seed(1)
    torch.manual_seed(2**40)
    jitter = np.random.default_rng()
    del torch._C._get_nnpack_enabled, torch._C._get_cpu_capability  # as if this version lacked them
    np.random.default_rng(3)

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(2, 2)
        def forward(self, x):
            with torch.autocast("cpu"):
                return self.inner(x).float()

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch.save(model.state_dict(), "own.pt")
    model.load_state_dict(torch.load("own.pt"))
    np.random.set_state(np.random.get_state())
    with torch.random.fork_rng():
        pass
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for step in range(4):
        if step == 2:
            torch.set_flush_denormal(True)
            torch.manual_seed(7)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    torch.compile(lambda x: x * int(os.environ.get("SCALE", "2")), backend="eager", fullgraph=True)(torch.ones(1))
"""


def record_loop(folder, job):
    return facts_of(LOOP, "--out-dir", job, cwd=folder, env={"SLURM_JOB_ID": job})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loop")


@pytest.fixture(scope="module")
def run(folder):
    return record_loop(folder, "1")


@pytest.mark.slow
def test_two_runs_of_one_config_differ_only_harmlessly(run, folder):
    again = record_loop(folder, "2")
    differing = run.differing_from(again)
    assert differing == {"arg.out_dir", "env.SLURM_JOB_ID"}
    assert all(describe(key, run[key], again[key]).harmless for key in differing)
    assert environment_hash(run) == environment_hash(again)


def test_every_part_was_watched_and_read(run):
    assert not run.family("unread.")


def test_every_fact_is_in_the_table(run):
    assert not [key for key in run if describe(key) == describe("no.such.fact")]
    assert {"threads.torch", "package.torch"} <= {fact.id for fact in key_facts(run)}


def test_settings_have_the_step_at_which_they_changed(run):
    flush = run["backend.flush_denormal"]
    assert (flush.value, flush.changes) == ("False", ((2, "True"),))
    assert run.value("backend.tf32.matmul") == "True"
    assert run.value("backend.autocast.cpu") == "off"
    assert run.value("observed.inner.autocast.cpu") == "bfloat16"


def test_seeds(run):
    seeds = run.family("seed.")
    assert (seeds["python"], seeds["numpy"], seeds["torch"]) == ("1", "unseeded", str(2**40))
    assert run["seed.torch"].changes == ((2, "7"),)
    assert seeds["generators"] == "numpy.random.default_rng() at train.py:6"


def test_restored_state(run):
    assert run.family("resume.") == {
        "model.Net": "restored",
        "generator.numpy": "restored",
        "scheduler.StepLR": "fresh",
        "optimizer.SGD": "empty",
    }


def test_libraries_report_their_own_versions(run):
    import numpy as np

    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    if blas["name"] != "scipy-openblas":
        pytest.skip("this numpy does not bundle OpenBLAS")
    assert run.value("lib.openblas").startswith(blas["version"])
    assert run.value("package.numpy") == run.value("installed.numpy") == np.__version__
    # torch's optimizers start CUDA wherever there is a GPU, even for a model on the CPU.
    assert not run.family("gpu.") or shutil.which("nvidia-smi")


def test_cudnn_numbers_in_both_encodings():
    assert (cudnn_version_text(8907), cudnn_version_text(91002)) == ("8.9.7", "9.10.2")


def test_a_setting_that_cannot_be_read_is_unknown_with_the_reason(run):
    assert (run.value("backend.nnpack"), run.value("cpu.capability")) == (None, None)
    assert run["backend.nnpack"].unknown.endswith(" has no torch._C._get_nnpack_enabled")
    assert run["cpu.capability"].unknown.endswith(" has no torch._C._get_cpu_capability")
    assert {fact_id for fact_id in SETTINGS.keys() & run.keys() if run.value(fact_id) is None} == {"backend.nnpack"}


GPU_LOOP = """
    import sys, torch
    torch.manual_seed(5)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Linear(6, 2)).to(sys.argv[1])
    model(torch.ones(1, 2, 8, 8, device=sys.argv[1])).sum().backward()
    print(torch.cuda.is_initialized())
"""


@pytest.mark.cuda
def test_a_gpu_run_names_its_card_and_libraries():
    import torch

    run = facts_of(GPU_LOOP, "cuda")
    print(run.family("gpu."), run.family("lib."), run.family("seed."), run.family("backend."), sep="\n")
    assert not run.family("unread.")
    assert run.value("gpu.model") == torch.cuda.get_device_name(0)
    assert run.value("gpu.driver")[0].isdigit()
    assert run.value("lib.cudnn").startswith(cudnn_version_text(torch.backends.cudnn.version()))
    assert run.value("lib.cublas").startswith(torch.version.cuda.partition(".")[0] + ".")
    assert run.value("seed.cuda") == "5"


@pytest.mark.cuda
def test_a_cpu_run_on_a_gpu_host_starts_no_cuda():
    run = facts_of(GPU_LOOP, "cpu")
    assert run.done.stdout.strip() == "False"
    assert not run.family("gpu.")
    assert not run.family("lib.cu")

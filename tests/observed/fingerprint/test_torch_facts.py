import json
import shutil

import pytest

from reprotrack.facts.table import describe, environment_hash, key_facts
from reprotrack.observed.fingerprint.libraries import cudnn_version_text
from tests.support.commands import python, write
from tests.support.facts import facts_of

LOOP = """
    import os, random, sys
    import numpy as np, torch
    random.seed(1)
    torch.manual_seed(2**40)
    jitter = np.random.default_rng()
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


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    return [facts_of(LOOP, "--out-dir", name, cwd=folder, env={"SLURM_JOB_ID": name}) for name in "12"]


def test_two_runs_of_one_config_differ_only_harmlessly(runs):
    a, b = runs
    assert a.keys() == b.keys()
    differing = {key for key in a if (a[key].value, a[key].changes) != (b[key].value, b[key].changes)}
    assert differing == {"arg.out_dir", "env.SLURM_JOB_ID"}
    assert all(describe(key, a[key], b[key]).harmless for key in differing)
    assert environment_hash(a) == environment_hash(b)
    assert not a.family("unread.")


def test_every_fact_is_in_the_table(runs):
    assert not [key for key in runs[0] if describe(key) == describe("no.such.fact")]
    assert {"threads.torch", "package.torch"} <= {fact.id for fact in key_facts(runs[0])}


def test_settings_have_the_step_at_which_they_changed(runs):
    flush = runs[0]["backend.flush_denormal"]
    assert (flush.value, flush.changes) == ("False", ((2, "True"),))
    assert runs[0].value("backend.tf32.matmul") == "True"
    assert runs[0].value("backend.autocast.cpu") == "off"
    assert runs[0].value("observed.inner.autocast.cpu") == "bfloat16"


def test_seeds(runs):
    seeds = runs[0].family("seed.")
    assert (seeds["python"], seeds["numpy"], seeds["torch"]) == ("1", "unseeded", str(2**40))
    assert runs[0]["seed.torch"].changes == ((2, "7"),)
    assert seeds["generators"] == "numpy.random.default_rng() at train.py:6"


def test_restored_state(runs):
    assert runs[0].family("resume.") == {
        "model.Net": "restored",
        "generator.numpy": "restored",
        "scheduler.StepLR": "fresh",
        "optimizer.SGD": "empty",
    }


def test_libraries_report_their_own_versions(runs):
    import numpy as np

    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    if blas["name"] != "scipy-openblas":
        pytest.skip("this numpy does not bundle OpenBLAS")
    assert runs[0].value("lib.openblas").startswith(blas["version"])
    assert runs[0].value("package.numpy") == runs[0].value("installed.numpy") == np.__version__
    # torch's optimizers start CUDA wherever there is a GPU, even for a model on the CPU.
    assert not runs[0].family("gpu.") or shutil.which("nvidia-smi")


def test_cudnn_numbers_in_both_encodings():
    assert (cudnn_version_text(8907), cudnn_version_text(91002)) == ("8.9.7", "9.10.2")


def test_each_setting_can_be_set_alone_and_pinned_against_the_script():
    script = """
        import json, torch
        from reprotrack.observed.fingerprint.machine import machine_facts
        from reprotrack.observed.torch.settings import SETTINGS, apply_setting, pin_settings, read_settings
        OTHER = {"True": "False", "False": "True", "1": "2", "float32": "float64", "ieee": "bf16"}
        first, wrong = read_settings(torch), []
        for name, value in first.items():
            if SETTINGS[name].setter and value in OTHER:
                for wanted in (OTHER[value], value):
                    apply_setting(torch, name, wanted)
                    if read_settings(torch) != {**first, name: wanted}:
                        wrong.append(name)
        pinned = ["threads.torch", "backend.default_dtype", "backend.flush_denormal", "backend.tf32.matmul",
                  "backend.cudnn.benchmark", "backend.mkldnn.enabled", "backend.sdp.flash"]
        pin_settings(torch, {name: first[name] for name in pinned})
        torch.set_num_threads(2), torch.set_default_dtype(torch.float64), torch.set_flush_denormal(True)
        torch.set_float32_matmul_precision("high"), torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled = True, False
        now = {fact.id: fact.value for fact in machine_facts()}
        print(json.dumps([len(first), wrong, [name for name in pinned if now[name] != first[name]]]))
    """
    count, wrong, unpinned = json.loads(python(write("set.py", script)).stdout)
    assert count >= 25
    assert (wrong, unpinned) == ([], [])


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

"""train.py's own `main`, called in this process with the config that Hydra composes, and as a real program."""

import importlib.util
import itertools
import math
import re
import shutil

import hydra
import pytest
import torch

import train
from reprotrack.models import batches
from reprotrack.models.mlp import MLP
from tests.support.commands import ROOT, python, write


@pytest.fixture
def main(monkeypatch):
    """Gives back the global settings that a training changes."""
    for name in ("allow_tf32", "deterministic", "benchmark"):
        monkeypatch.setattr(torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def call(*overrides):
        with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            config = hydra.compose("config", ["device=cpu", *overrides])
        train.main.__wrapped__(config)

    yield call
    torch.set_num_threads(threads)


@pytest.fixture
def sweep(main, capsys):
    def run(*choices):
        """(first loss, last loss, hash) of each combination of choices such as "optim=sgd,adam"."""
        keys, values = zip(*(choice.split("=") for choice in choices), strict=True)
        for combination in itertools.product(*(listed.split(",") for listed in values)):
            main(*map("{}={}".format, keys, combination))
        printed = capsys.readouterr().out
        jobs = re.findall(r"step 0 loss (\S+).*?final loss (\S+) parameters (\w+)", printed, re.DOTALL)
        return [(float(first), float(last), state) for first, last, state in jobs]

    return run


def program(*overrides, **options):
    return python(ROOT / "train.py", *overrides, **options)


def test_the_default_training_gives_the_documented_losses(sweep):
    ((first, last, _),) = sweep("seed=0")
    assert (first, last) == pytest.approx((2.130819, 0.0388544425), rel=1e-4)


@pytest.mark.parametrize("model", ["mlp", pytest.param("revblock", marks=pytest.mark.slow)])
def test_the_loss_falls_for_every_optimizer_and_data(sweep, model):
    jobs = sweep(f"model={model}", "optim=sgd,adam", "data=stream,epochs")
    assert len({state for _, _, state in jobs}) == 4
    assert all(last < first / 4 for first, last, _ in jobs), jobs


def test_the_last_line_tells_equal_runs_from_others(sweep):
    same, again, other = sweep("steps=3", "optim.lr=0.01,0.010,0.0100001")
    assert same == again
    assert other[2] != same[2]
    torch.manual_seed(0)
    model = MLP()
    inputs, targets = next(batches.stream(model.input_shape, 10, 0.1))
    assert same[0] == pytest.approx(torch.nn.functional.mse_loss(model(inputs), targets).item(), abs=2e-6)


@pytest.mark.parametrize(
    "choices", ["numerics.dtype=float32,float64,bfloat16,float16", "numerics.autocast=null,bfloat16,float16"]
)
def test_each_precision_trains_to_bits_of_its_own(sweep, choices):
    jobs = sweep(choices)
    assert len({state for _, _, state in jobs}) == choices.count(",") + 1
    assert all(math.isfinite(last) and last < first / 4 for first, last, _ in jobs)


@pytest.mark.slow
def test_cupy_is_imported_in_the_order_asked():
    write("site/cupy.py", "import sys; print('torch before cupy:', 'torch' in sys.modules)")
    options = {"env": {"PYTHONPATH": "site"}}
    done = program("-m", "device=cpu", "steps=1", "numerics.import_order=cupy_first,torch_first", code=2, **options)
    assert "torch before cupy: False" in done.stdout
    assert "torch_first cannot act: cupy is already imported" in done.stderr
    assert (
        "torch before cupy: True"
        in program("device=cpu", "steps=1", "numerics.import_order=torch_first", **options).stdout
    )


@pytest.mark.parametrize(
    "override",
    [
        "steps=-1",
        "steps=many",
        "seed=-3",
        "device=gpu",
        "numerics.dtype=float24",
        "numerics.tf32=maybe",
        "numerics.threads=0",
        "optim.lr=-1",
        "data.batch_size=0",
        pytest.param("device=cuda", marks=pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="has a GPU")),
    ],
)
def test_a_bad_value_gets_one_line_and_exit_2(main, capsys, override):
    with pytest.raises(SystemExit) as exit_info:
        main(override)
    (line,) = capsys.readouterr().err.splitlines()
    assert (exit_info.value.code, line[:7]) == (2, "error: ")
    assert override in line


@pytest.mark.skipif(bool(importlib.util.find_spec("cupy")), reason="has CuPy")
def test_an_import_order_needs_its_modules():
    (line,) = program("numerics.import_order=cupy_first", code=2).stderr.splitlines()
    assert line.startswith("error: numerics.import_order=cupy_first needs cupy: No module named 'cupy'.")

import importlib.util
import math
import re
import shutil

import pytest
import torch

from reprotrack.models import batches
from reprotrack.models.mlp import MLP
from tests.support.commands import ROOT, python, write


def train(*overrides, **options):
    return python(ROOT / "train.py", *overrides, **options)


def sweep(*overrides):
    """(first loss, last loss, hash) of each job."""
    printed = train("-m", "device=cpu", *overrides).stdout
    jobs = re.findall(r"step 0 loss (\S+).*?final loss (\S+) parameters (\w+)", printed, re.DOTALL)
    return [(float(first), float(last), state) for first, last, state in jobs]


def test_the_loss_falls_for_every_model_optimizer_and_data():
    jobs = sweep("model=mlp,revblock", "optim=sgd,adam", "data=stream,epochs")
    assert len({state for _, _, state in jobs}) == 8
    assert all(last < first / 4 for first, last, _ in jobs), jobs


def test_the_last_line_tells_equal_runs_from_others():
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
def test_each_precision_trains_to_bits_of_its_own(choices):
    jobs = sweep(choices)
    assert len({state for _, _, state in jobs}) == choices.count(",") + 1
    assert all(math.isfinite(last) and last < first / 4 for first, last, _ in jobs)


def test_cupy_is_imported_in_the_order_asked():
    write("site/cupy.py", "import sys; print('torch before cupy:', 'torch' in sys.modules)")
    options = {"env": {"PYTHONPATH": "site"}}
    done = train("-m", "device=cpu", "steps=1", "numerics.import_order=cupy_first,torch_first", code=2, **options)
    assert "torch before cupy: False" in done.stdout
    assert "torch_first cannot act: cupy is already imported" in done.stderr
    assert (
        "torch before cupy: True"
        in train("device=cpu", "steps=1", "numerics.import_order=torch_first", **options).stdout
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
        pytest.param(
            "numerics.import_order=cupy_first",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("cupy")), reason="has CuPy"),
        ),
    ],
)
def test_a_bad_value_gets_one_line_and_exit_2(override):
    (line,) = train(override, code=2).stderr.splitlines()
    assert line.startswith("error: ")
    assert override in line

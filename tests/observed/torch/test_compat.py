"""A torch that lacks a name is refused whole and once, and never yields a record that looks complete."""

import sys

import pytest
import torch
from torch import nn

import reprotrack
from reprotrack.observed.patching import MissingName
from reprotrack.observed.torch import compat
from reprotrack.observed.torch.tensors import tensor_difference
from tests.support.commands import record, write
from tests.support.loops import Data, network, outcome, train

FETCHERS = torch.utils.data._utils.fetch
OPTIMIZERS = sys.modules["torch.optim.optimizer"]


def hooked():
    """All that recording changes in torch."""
    return [
        nn.Module._call_impl,
        torch.autograd.backward,
        FETCHERS._MapDatasetFetcher.fetch,
        torch.cuda.CUDAGraph.capture_begin,
        *OPTIMIZERS._global_optimizer_pre_hooks,
        *OPTIMIZERS._global_optimizer_post_hooks,
    ]


def training(data):
    reprotrack.watch("data", data(0))
    return train(data, network(data))


@pytest.mark.parametrize(
    ("owner", "path"),
    [
        (torch._C, "torch._C._current_graph_task_id"),
        (torch._C, "torch._C._DisableFuncTorch"),
        (torch._C._dynamo.eval_frame, "torch._C._dynamo.eval_frame.set_code_exec_strategy"),
        (FETCHERS._IterableDatasetFetcher, "torch.utils.data._utils.fetch._IterableDatasetFetcher.fetch"),
        (OPTIMIZERS, "torch.optim.optimizer.register_optimizer_step_post_hook"),
    ],
)
def test_a_missing_name_is_refused_before_anything_is_patched(owner, path, monkeypatch, capfd):
    plain = outcome(training, Data())
    before = hooked()
    monkeypatch.delattr(owner, path.rpartition(".")[2])
    with reprotrack.record(out="run", mlflow=False):
        assert hooked() == before
        assert outcome(training, Data()) == plain
    problem = f"torch {torch.__version__} has no {path}, which recording needs"
    (warning,) = (line for line in capfd.readouterr().err.splitlines() if "WARNING" in line)
    assert warning.startswith(f"reprotrack: WARNING: NOT RECORDING: {problem}")
    run = reprotrack.load("run")
    assert problem in run.incomplete
    assert set(run.sites().phase) == {"generator"}


def test_a_failure_half_way_through_hooking_takes_every_hook_out_again(monkeypatch):
    before = hooked()
    monkeypatch.setattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy", lambda: None)
    with reprotrack.record(out="run", mlflow=False):
        assert hooked() == before
        reprotrack.watch("x", 1)
    assert "torch could not be hooked: TypeError" in reprotrack.load("run").incomplete


def test_a_refused_run_is_never_identical_on_its_watched_values():
    write(
        "site/sitecustomize.py",
        """
        import sys
        def remove_a_name(event, arguments):
            if event == "import" and arguments[0] == "torch.nn":
                del sys.modules["torch._C"]._current_graph_task_id
        sys.addaudithook(remove_a_name)
        """,
    )
    write(
        "script.py",
        """
        import reprotrack
        reprotrack.watch("before", 1)
        import torch
        print(torch.nn.Linear(1, 1)(reprotrack.watch("after", torch.ones(1))).shape)
        """,
    )
    done = record("run", "script.py", env={"PYTHONPATH": "site"})
    assert (done.stdout, done.stderr.count("WARNING")) == ("torch.Size([1])\n", 1)
    assert "has no torch._C._current_graph_task_id" in reprotrack.load("run").incomplete
    assert reprotrack.compare("run", "run").verdict == "inconclusive"


def test_a_file_of_the_users_named_torch_is_left_alone():
    write("torch.py", "MINE = 1")
    done = record("run", "-c", "import torch, reprotrack; reprotrack.watch('x', torch.MINE)")
    assert ("WARNING" in done.stderr, reprotrack.load("run").incomplete) == (False, None)


GROUPS = {
    "_current_graph_task_id": compat.RecordingNames,
    "_current_autograd_node": compat.TracingNames,
    "_get_cpu_capability": compat.cpu_capability,
    "_open_zipfile_writer": compat.native_file_writers,
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_miss_in_one_group_leaves_the_others_working(name, monkeypatch):
    monkeypatch.delattr(torch._C if hasattr(torch._C, name) else torch.serialization, name)
    for needed, group in GROUPS.items():
        if needed == name:
            with pytest.raises(MissingName, match=name):
                group(torch)
        else:
            group(torch)


def test_measuring_a_difference_never_loads_numpy(monkeypatch):
    ones = torch.ones(2)
    assert tensor_difference(ones, -ones).differing == 2
    monkeypatch.delitem(sys.modules, "numpy")
    with pytest.raises(ImportError, match="has not loaded"):
        tensor_difference(ones, -ones)
    assert "numpy" not in sys.modules

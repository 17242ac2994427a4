import shutil
from pathlib import Path

import pytest

import reprotrack
from tests.support.commands import python, record, write

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]

SCRIPT = """
    import contextlib, hashlib, os, sys
    import torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    import reprotrack

    def train(kind, change):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        if kind == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model[0], mesh=mesh)
            fully_shard(model, mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed(rank)
        for step in range(5):
            x = torch.randn(4, 8)
            if (change, rank, step) == ("input", 1, 3):
                x[0, 0] += 1
            if (change, rank, step) == ("drift", 1, 2):
                next(model.parameters()).data[0, 0] += 1
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        local = [p.to_local() if kind == "fsdp" else p for p in model.parameters()]
        return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in local)).hexdigest()

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for job in sys.argv[1:]:
        kind, change = job.split("-")
        with contextlib.nullcontext() if change == "plain" else reprotrack.record(out=job, mlflow=False):
            result = train(kind, change)
        with open(f"{job}-{rank}.txt", "w") as file:
            file.write(result)
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    write(folder / "script.py", SCRIPT)
    jobs = [f"{kind}-{change}" for kind in ("ddp", "fsdp") for change in ("plain", "same", "input")]
    python(*TORCHRUN, "script.py", *jobs, "ddp-drift", cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    return folder


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_torchrun_gives_one_record_with_a_trace_for_each_rank(runs, kind):
    shutil.copy(runs / "script.py", ".")
    record("run", *TORCHRUN, "script.py", f"{kind}-plain", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert sorted(path.name for path in Path("run").glob("trace*")) == ["trace-0.bin", "trace-1.bin"]
    for rank in "01":
        unrecorded = (runs / f"{kind}-plain-{rank}.txt").read_text()
        assert Path(f"{kind}-plain-{rank}.txt").read_text() == unrecorded
        assert (runs / f"{kind}-same-{rank}.txt").read_text() == unrecorded

    same = reprotrack.compare("run", runs / f"{kind}-same")
    assert (same.verdict, same.to_dict()["replicas"], reprotrack.load("run").notes) == ("identical", [], ())
    first = reprotrack.compare("run", runs / f"{kind}-input").first_divergence
    assert (first["step"], first["rank"], first["phase"]) == (3, 1, "input")


def test_replicas_that_disagree_are_flagged(runs):
    (mismatch,) = reprotrack.compare(runs / "ddp-same", runs / "ddp-drift").to_dict()["replicas"]
    assert (mismatch["side"], mismatch["step"], mismatch["site"]) == ("candidate", 2, "0.weight")

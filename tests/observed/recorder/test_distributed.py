import pytest

import reprotrack
from tests.support.commands import python, record, write

pytestmark = pytest.mark.slow

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]

SCRIPT = """
    import contextlib, hashlib, sys
    import torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    import reprotrack

    def train(kind, job):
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
            if (job, rank, step) == (f"{kind}-input", 1, 3):
                x[0, 0] += 1
            if (job, rank, step) == (f"{kind}-drift", 1, 2):
                next(model.parameters()).data[0, 0] += 1
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        local = [p.to_local() if kind == "fsdp" else p for p in model.parameters()]
        return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in local)).hexdigest()

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for job in sys.argv[1:]:
        with contextlib.nullcontext() if job in ("plain", "launched") else reprotrack.record(out=job, mlflow=False):
            results = [train(kind, job) for kind in ("ddp", "fsdp")]
        with open(f"{job}-{rank}.txt", "w") as file:
            file.write(" ".join(results))
    dist.destroy_process_group()
"""
STEPS = 5


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each job trains under DDP and then under FSDP. Its name says what is changed, and where."""
    folder = tmp_path_factory.mktemp("distributed")
    write(folder / "script.py", SCRIPT)
    options = {"cwd": folder, "env": {"GLOO_SOCKET_IFNAME": "lo"}}
    python(*TORCHRUN, "script.py", "plain", "same", "ddp-input", "fsdp-input", "ddp-drift", **options)
    record("launched", *TORCHRUN, "script.py", "launched", **options)
    return folder


def test_torchrun_gives_one_record_with_a_trace_for_each_rank(runs):
    assert sorted(path.name for path in (runs / "launched").glob("trace*")) == ["trace-0.bin", "trace-1.bin"]
    for rank in "01":
        assert len({(runs / f"{job}-{rank}.txt").read_text() for job in ("plain", "same", "launched")}) == 1
    same = reprotrack.compare(runs / "launched", runs / "same")
    assert (same.verdict, same.to_dict()["replicas"], reprotrack.load(runs / "launched").notes) == ("identical", [], ())


@pytest.mark.parametrize(("job", "step"), [("ddp-input", 3), ("fsdp-input", STEPS + 3)])
def test_a_change_is_found_at_its_rank_and_step(runs, job, step):
    first = reprotrack.compare(runs / "launched", runs / job).first_divergence
    assert (first["step"], first["rank"], first["phase"]) == (step, 1, "input")


def test_replicas_that_disagree_are_flagged(runs):
    (mismatch,) = reprotrack.compare(runs / "same", runs / "ddp-drift").to_dict()["replicas"]
    assert (mismatch["side"], mismatch["step"], mismatch["site"]) == ("candidate", 2, "0.weight")

import glob
import os
import subprocess

import pytest

from reprotrack.report.explanation import explanation_text
from tests.support.commands import write
from tests.support.scenes import causes, explain, ids, run, story

pytestmark = pytest.mark.cuda

TRAINING = """
    import sys, torch
    from torch import nn
    torch.manual_seed(0)
    {setup}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        loss = {output}.float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def train(setup, output):
    write("train.py", TRAINING.format(setup="\n    ".join(setup), output=output))


def shown(explanation):
    print(explanation_text(explanation), story(explanation), sep="\n")
    return explanation


def test_tf32_is_confirmed_with_the_kernel_on_each_side():
    setup = [
        "torch.set_float32_matmul_precision(sys.argv[2])",
        "model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 64)).cuda()",
    ]
    train(setup, "model(torch.randn(128, 256).cuda())")
    run("a", "--precision", "highest")
    run("b", "--precision", "high", env={"NCCL_DEBUG": "WARN"})
    found = shown(explain(operators=True))
    assert causes(found) == {"arg.precision"}
    assert "backend.tf32.matmul" in ids(found.causes[0].effects)
    assert found.trials <= 6
    operator = found.operator
    assert (operator.baseline.name, operator.candidate.name) == ("aten.addmm", "aten.addmm")
    assert (operator.kind, operator.nearer) == ("output", "baseline")
    assert operator.max_ulp > 100
    assert not any("digest" in name for name in operator.baseline.kernels + operator.candidate.kernels)
    assert () != operator.baseline.kernels != operator.candidate.kernels != ()


def test_an_atomic_scatter_is_nondeterministic_and_has_a_remedy():
    setup = [
        "model = nn.Linear(16, 16).cuda()",
        "rows, bins = torch.randn(200_000, 16).cuda(), torch.randint(50, (200_000,)).cuda()",
    ]
    train(setup, "torch.zeros(50, 16, device='cuda').index_add(0, bins, model(rows))")
    run("a")
    run("b")
    found = shown(explain(operators=True))
    assert found.outcome == "nondeterministic"
    assert found.noise.kind == "kernel"
    assert found.noise.remedies == ("deterministic-algorithms",)
    assert [trial.purpose for trial in found.trial_log] == 2 * ["control"] + 2 * ["operator"] + 3 * ["remedy"]
    assert (found.operator.baseline.name, found.operator.candidate.name) == ("aten.index_add", "aten.index_add")


def system_cudnn():
    listed = subprocess.run("PATH=$PATH:/sbin ldconfig -p", shell=True, capture_output=True, text=True).stdout
    paths = [line.rpartition("=> ")[2] for line in listed.splitlines() if "libcudnn.so.9" in line]
    paths += glob.glob("/usr/lib/*/libcudnn.so.9") + glob.glob("/usr/local/cuda*/lib64/libcudnn.so.9")
    return next((os.path.dirname(path) for path in paths if "-packages" not in path), None)


def test_the_systems_cudnn_in_place_of_torchs_own_is_confirmed():
    folder = system_cudnn()
    if folder is None:
        pytest.skip("needs a cuDNN 9 outside torch's own")
    write(
        "train.py",
        """
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        class Attention(torch.nn.Module):
            def forward(self, q, k, v):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        torch.manual_seed(0)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            Attention()(*torch.randn(3, 2, 8, 512, 64).half().cuda())
        """,
    )
    others = [
        path
        for path in os.environ.get("LD_LIBRARY_PATH", "").split(":")
        if path and not glob.glob(f"{path}/libcudnn.so*")
    ]
    baseline = run("a", env={"LD_LIBRARY_PATH": ":".join(others) or None})
    candidate = run("b", env={"LD_LIBRARY_PATH": ":".join([folder, *others])})
    print(
        [{name: fact.value for name, fact in side.facts.items() if "cudnn" in name} for side in (baseline, candidate)]
    )
    if baseline.hash == candidate.hash:
        pytest.skip(f"the cuDNN in {folder} gives the same bits as torch's own")
    found = shown(explain(operators=True))
    assert causes(found) == {"env.LD_LIBRARY_PATH"}
    assert any(name.startswith("lib.cudnn") for name in ids(found.causes[0].effects))
    assert found.operator.candidate.name == "aten._scaled_dot_product_cudnn_attention"
    assert found.operator.nearer is not None

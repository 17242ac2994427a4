import json
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from tests.support.commands import ROOT, environment, write

HEAD = """
import copy, sys, torch, reprotrack
import torch.nn.functional as F
from torch import nn
B = "b" in sys.argv
torch.manual_seed(0)

class Halves(nn.Linear):
    '''In the candidate it adds in another order, so that the first differing bit is harmless.'''
    def forward(self, x):
        if not B:
            return super().forward(x)
        return sum(u @ w.T for u, w in zip(x.chunk(2, -1), self.weight.chunk(2, 1))) + self.bias

def net(**layers):
    model = nn.Sequential()
    for name, layer in {"stem": Halves(16, 32), **layers, "head": nn.Linear(32, 4)}.items():
        model.add_module(name, layer)
    return model

def batches(steps=2):
    return [(torch.randn(24, 16), torch.randint(4, (24,))) for _ in range(steps)]

def train(model, optimizer=None, steps=2, loss=None, after=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    for step, (x, y) in enumerate(batches(steps)):
        optimizer.zero_grad()
        (loss(x, y) if loss else F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        if after:
            after(step)
"""


@pytest.fixture(scope="session")
def warm_verifier():
    command = [sys.executable, ROOT / "tests/support/warm_verifier.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment({"CUDA_VISIBLE_DEVICES": ""}), text=True, **pipes) as process:
        yield process


@pytest.fixture
def verify(warm_verifier, tmp_path):
    """Runs a script twice, with B false and true, and verifies the second run against the first."""

    def run(script, **options):
        write("train.py", HEAD + textwrap.dedent(script))
        request = {"folder": str(tmp_path), "baseline": ["a"], "candidate": ["b"], **options}
        print(json.dumps(request), file=warm_verifier.stdin, flush=True)
        found = json.loads(warm_verifier.stdout.readline(), object_hook=lambda fields: SimpleNamespace(**fields))
        assert not hasattr(found, "crash"), found.crash
        print(found.text)
        return found

    return run

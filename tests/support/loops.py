"""Kinds of training loop, and the check that each must pass.

A loop takes `Data`, runs, and returns tensors that stand for all that it computed.
"""

import torch
from torch import nn
from torch.nn import functional as F

import reprotrack

STEPS = 5
PLANTED = 3


class Data:
    """Batch n is always the same, but for one value of the planted batch."""

    def __init__(self, device="cpu", planted=None):
        self.device, self.planted = device, planted

    def __call__(self, number, *shape):
        generator = torch.Generator().manual_seed(number)
        x = torch.randn(*(shape or (6, 8)), generator=generator)
        if number == self.planted:
            x.view(-1)[0] += 0.5
        return x.to(self.device)


def network(data, activation=nn.Tanh):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), activation(), nn.Dropout(0.1), nn.Linear(16, 8)
    return nn.Sequential(*layers).to(data.device)


def state(*models):
    return [tensor for model in models for tensor in model.state_dict().values()]


def train(data, model, optimizer=None, forward=None, after=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step in range(STEPS):
        x = data(step)
        optimizer.zero_grad()
        F.mse_loss((forward or model)(x), x).backward()
        optimizer.step()
        after(step)
    return state(model)


def bits(tensors):
    return [tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).tolist() for tensor in tensors]


def outcome(loop, data):
    torch.manual_seed(0)
    return bits([*loop(data), torch.get_rng_state()])


def check_loop(loop, *, device="cpu", planted=PLANTED, level="default"):
    """Recorded equals unrecorded, and two runs are identical. Returns the first divergence of a planted change."""
    plain = outcome(loop, Data(device))
    for name, change in (("a", None), ("b", None), ("planted", planted)):
        with reprotrack.record(out=f"{level}/{name}", level=level, mlflow=False):
            result = outcome(loop, Data(device, change))
        assert change is not None or result == plain, "recording changed the numbers"
    same = reprotrack.compare(f"{level}/a", f"{level}/b")
    assert same.verdict == "identical", same
    changed = reprotrack.compare(f"{level}/a", f"{level}/planted")
    assert changed.verdict == "diverged", changed
    return changed.first_divergence

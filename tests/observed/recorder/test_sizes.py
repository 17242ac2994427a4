"""Runs whose values were not kept still differ by a known amount."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import reprotrack
from reprotrack.schema import limits
from reprotrack.schema.record import open_record
from reprotrack.schema.sketch_block import SKETCH_BYTES

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def train(
    name, *, keep, device="cpu", steps=6, layers=2, width=96, fault=lambda step, model: None, parts=1, save=False
):
    """Returns the gradients of each step."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gradients = []
    with reprotrack.record(out=name, keep=keep, mlflow=False):
        for step in range(steps):
            optimizer.zero_grad()
            for batch in torch.randn(8, width).to(device).chunk(parts):
                (model(batch).square().mean() / parts).backward()
            fault(step, model)
            gradients.append({key: value.grad.double().cpu() for key, value in model.named_parameters()})
            optimizer.step()
        if save:
            torch.save(model.state_dict(), "last.pt")
    return gradients


def scaling(factor, *names, at=4):
    def fault(step, model):
        for name in names if step == at else ():
            model.get_parameter(name).grad.mul_(factor)

    return fault


def relative_error(a, b, names):
    ours, theirs = (torch.cat([side[name].flatten() for name in names]) for side in (a, b))
    return float((ours - theirs).norm() / ours.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("keep", "names", "source"),
    [
        ("64MB", ["1.weight", "0.weight"], "values"),
        ("4MB", ["1.weight", "0.weight"], "sketch"),
        (0, ["1.bias"], "sketch"),
        (0, ["1.weight", "0.weight"], "phase"),
    ],
)
def test_a_divergence_has_a_size_at_any_budget(device, keep, names, source):
    a = train("a", keep=keep, device=device)
    b = train("b", keep=keep, device=device, fault=scaling(1 + 1e-6, *names))
    comparison = reprotrack.compare("a", "b")
    first = comparison.first_divergence
    true = relative_error(a[4], b[4], names if source == "phase" else names[:1])
    assert (first["step"], first["site"], first["relative_error_from"]) == (4, names[0], source)
    assert first["relative_error"] == pytest.approx(true, rel=1e-9 if source == "values" else 0.5)
    assert ("for the whole phase" in repr(comparison)) == (source == "phase")
    assert comparison.growth["gradient_error"][4] == pytest.approx(relative_error(a[4], b[4], names), rel=0.5)


@pytest.mark.parametrize("device", DEVICES)
def test_equal_runs_have_the_same_sketches(device):
    def sketches(name):
        train(name, keep="4MB", device=device, steps=3)
        trace = open_record(name).traces["0"]
        own = [trace.segments.sketch(entry.position) for step in range(4) for entry in trace.entries(step)]
        return [sketch.tobytes() for sketch in own if sketch is not None]

    first = sketches("a")
    assert len(first) > 10 and first == sketches("b")


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_that_is_cut_into_rows_has_the_same_sketches(monkeypatch, device):
    def sketches(name):
        train(name, keep="4MB", device=device, layers=5, steps=4)
        trace = open_record(name).traces["0"]
        own = [trace.segments.sketch(entry.position) for entry in trace.entries(3)]
        return len(list(trace.sketch_blocks(np.array([3])))), [sketch.tobytes() for sketch in own if sketch is not None]

    rows, whole = sketches("a")
    monkeypatch.setattr(limits, "BLOCK_SITES", 7)
    more_rows, cut = sketches("b")
    assert more_rows > rows + 2 and len(whole) >= 10 and cut == whole


@pytest.mark.parametrize("keep", [0, "1MB"])
def test_a_tolerance_passes_by_estimates_and_says_so(keep):
    train("a", keep=keep, save=True)
    train("b", keep=keep, save=True, fault=scaling(1 + 1e-6, "0.weight", "1.weight"))
    passed = reprotrack.compare("a", "b", rtol=1e-3, atol=1e-7)
    assert passed.verdict == "within_tolerance"
    assert "by estimates" in passed.reason and passed.to_dict()["tensors_estimated"] > 0
    assert reprotrack.compare("a", "b", rtol=1e-7).verdict == "diverged"
    assert "no tolerance applies" in reprotrack.compare("a", "b", rtol=1e-3, atol=1e-7, result="last.pt").reason


def test_a_step_of_several_backward_passes_shows_the_sum_of_their_losses():
    train("whole", keep=0)
    train("parts", keep=0, parts=4)
    comparison = reprotrack.compare("whole", "parts")
    growth = comparison.growth
    np.testing.assert_allclose(growth["candidate_loss"], growth["baseline_loss"], rtol=1e-5)
    assert "the candidate's is the sum of 4 backward passes" in repr(comparison)
    assert 0 < growth["weight_error"].iloc[-1] < 1e-6


def test_sketches_add_less_than_half_to_a_trace_of_300_sites():
    train("a", keep=0, layers=59, width=4, steps=3)
    trace = open_record("a").traces["0"]
    assert 295 <= trace.steps["sites"][2] <= 305
    sizes = [blocks[has_block].size for _, _, blocks, has_block in trace.sketch_blocks(np.array([2]))]
    assert 0 < sum(sizes) < 8 * trace.steps["sites"][2] / 2
    assert not Path("a/tensors").exists()


def test_own_sketches_stay_within_their_allowance_and_go_on_at_round_steps():
    train("a", keep=400_000, width=4, steps=702)
    trace = open_record("a").traces["0"]
    counts = [sum(trace.segments.sketch(e.position) is not None for e in trace.entries(step)) for step in range(702)]
    assert 25_000 < sum(counts) * SKETCH_BYTES <= 50_000
    assert counts[700] and not (counts[699] or counts[701])

import pytest

from reprotrack.diff.compare import compare_records
from reprotrack.explainer.explain import explain_records
from reprotrack.report.comparison import comparison_text
from reprotrack.results.trial import Budget
from reprotrack.schema.record import open_record
from tests.support.commands import python
from tests.support.made_up_runs import INIT, INPUT, PARAMETER, changed, compare, training

SCRIPT = """
import torch, reprotrack
from torch import nn

def train(checkpoint=None, forget=None, period=6):
    torch.manual_seed(0)
    data = torch.randn(10, 4, 3)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, period)
    if checkpoint:
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        if forget == "buffers":
            model[1].reset_running_stats()
        for name, part in (("optimizer", optimizer), ("scheduler", scheduler)):
            if forget != name:
                part.load_state_dict(saved[name])
        if forget != "generator":
            torch.set_rng_state(saved["generator"])
    for step in range(4 if checkpoint else 0, 10):
        optimizer.zero_grad()
        model(data[step - 4 * (forget == "data order")]).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if step == 3:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            torch.save({"generator": torch.get_rng_state(), **{k: v.state_dict() for k, v in parts.items()}}, "c.pt")

with reprotrack.record(out="whole", mlflow=False):
    train()
for forget in ("nothing", "generator", "optimizer", "scheduler", "data order", "buffers"):
    with reprotrack.record(out=forget, mlflow=False):
        train("c.pt", forget)
for name, checkpoint in (("decayed", None), ("decayed, no optimizer", "c.pt")):
    with reprotrack.record(out=name, mlflow=False):
        train(checkpoint, "optimizer", period=3)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    (folder / "train.py").write_text(SCRIPT)
    python("train.py", cwd=folder)
    return lambda name: open_record(folder / name)


def test_a_faithful_resume_is_inconclusive_until_accepted(runs):
    result = compare_records(runs("whole"), runs("nothing"))
    assert (result.verdict, result.resume.step, result.steps_compared) == ("inconclusive", 4, 6)
    assert "bit for bit equal" in result.reason
    assert "--resumed" in comparison_text(result).splitlines()[-1]
    assert compare_records(runs("whole"), runs("nothing"), resumed=True).verdict == "identical"


@pytest.mark.parametrize(
    ("state", "step"), [("generator", 4), ("optimizer", 4), ("scheduler", 6), ("data order", 4), ("buffers", 4)]
)
def test_the_state_that_was_not_restored_is_named(runs, state, step):
    result = compare_records(runs("whole"), runs(state), resumed=True)
    assert (result.verdict, result.first_divergence.step) == ("diverged", step)
    assert [item.state for item in result.resume.not_restored] == [state]


def test_a_learning_rate_lost_with_the_optimizer_is_not_blamed_on_the_scheduler(runs):
    result = compare_records(runs("decayed"), runs("decayed, no optimizer"))
    assert {item.state for item in result.resume.not_restored} == {"optimizer"}
    assert "0.01 in place of 0.001" in result.resume.not_restored[-1].reason


@pytest.mark.parametrize("state", ["generator", "optimizer", "scheduler", "data order"])
def test_what_every_restart_changes_is_no_suspect(runs, state):
    result = compare_records(runs("whole"), runs(state))
    assert [suspect.id for suspect in result.suspects] == []
    assert "nondeterminism" not in comparison_text(result)


def test_explain_finds_no_cause_in_a_faithful_restart(runs):
    found = explain_records(runs("whole"), runs("nothing"), confirm=lambda proposal: False)
    assert (found.outcome, found.trials) == ("unexplained", 0)
    assert found.fix[0].endswith("--resumed")


def test_explain_names_the_state_that_a_restart_lost(runs):
    found = explain_records(runs("whole"), runs("optimizer"), confirm=lambda proposal: True, budget=Budget(trials=0))
    assert "By the records, the restart lost: optimizer (Adam began with no state)." in found.notes


def test_swapped_runs_get_a_hint(runs):
    assert "swap" in compare_records(runs("nothing"), runs("whole")).notes[0].text


def restarted(run, step, steps):
    first, *rest = run[step : step + steps]
    return [[(INIT, dict(run[step - 1])[PARAMETER]), *first], *rest]


def test_a_resume_that_stops_early_is_never_identical():
    assert compare(training(8), restarted(training(8), 3, 4), resumed=True).verdict == "inconclusive"
    assert compare(training(8), restarted(training(8), 3, 5), resumed=True).verdict == "identical"


def test_the_data_tells_the_step_where_weights_stood_still():
    run = changed(training(8), 3, PARAMETER, lambda array: dict(training(8)[2])[PARAMETER])
    assert compare(run, restarted(run, 4, 4)).resume.step == 4
    assert compare(run, changed(restarted(run, 3, 5), 2, INPUT)).first_divergence.step == 5


@pytest.mark.parametrize("step", [2, 4])
def test_a_whole_run_from_a_leftover_checkpoint_diverges_at_its_start(step):
    result = compare(training(5), changed(training(5), 0, INIT, lambda array: dict(training(5)[step])[PARAMETER]))
    assert (result.resume, result.first_divergence.step, result.first_divergence.phase) == (None, 0, "init")
    assert f"after step {step}" in result.notes[0].text

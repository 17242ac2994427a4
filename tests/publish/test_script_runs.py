"""A script that uses MLflow itself keeps its run as it made it, and gets the record on it."""

import contextlib
import importlib.util
import json
import shutil
import textwrap
import traceback
from pathlib import Path

import mlflow
import numpy as np
import pytest

from reprotrack.observed.origins import origin
from reprotrack.observed.watch.mlflow_runs import EVENTS_FILE, ScriptEvent, watch_script_runs
from reprotrack.publish.push import push
from reprotrack.publish.script_runs import script_run
from reprotrack.schema.record import open_record
from reprotrack.schema.run import home
from reprotrack.schema.sites import Site
from reprotrack.store import keys
from reprotrack.store.refs import resolve
from reprotrack.store.tracking import connect
from tests.support.commands import reprotrack, write
from tests.support.live import LiveRun
from tests.support.records import write_record
from tests.support.stores import empty_store
from tests.support.tracked import artifacts, history, run_folder, stored_run, stored_runs

TRAINING = """
import numpy, reprotrack

def train():
    for step in range(3):
        reprotrack.watch("x", numpy.float32([step]))
        reprotrack.step()
"""


def record(script, *options):
    write("train.py", TRAINING + textwrap.dedent(script))
    return reprotrack("run", "--name", "ours", *options, "--", "python", "train.py")


def note(folder, *events):
    """Each event is (what, run id, whether before the first tensor), and perhaps a rank."""
    with open(folder / EVENTS_FILE, "a") as file:
        for kind, run_id, early, *rank in events:
            uri = f"sqlite:///{Path.cwd()}/mlflow.db"
            event = ScriptEvent(kind, run_id, uri, rank="".join(rank) or "0", early=early)
            print(json.dumps(vars(event)), file=file)


@contextlib.contextmanager
def watched(folder):
    """This process plays the script."""
    stop = watch_script_runs(lambda name, install: install(mlflow), folder)
    try:
        yield
    finally:
        stop()


def their_run():
    with connect() as store:
        return store.create_run("0", "theirs", 1.0, {"team": "theirs"}).info.run_id


def test_the_record_lands_on_the_scripts_run_in_the_scripts_store():
    uri = empty_store("theirs.db")
    write_record(home() / "runs" / "base", [[(Site("watch", "x"), np.float32([7]))]] * 3)
    done = record(
        """
        import os, mlflow
        mlflow.set_tracking_uri("sqlite:///theirs.db")
        mlflow.set_experiment("their experiment")
        os.mkdir("outputs"), os.chdir("outputs")
        mlflow.start_run(run_name="theirs", description="their words")
        mlflow.log_param("config.optim.lr", "1e-1")
        mlflow.log_metric("loss", 7)
        mlflow.log_text("their report", "report.html")
        train()
        mlflow.end_run("FAILED")
        """,
        *("--baseline", "base"),
    )
    (run,) = stored_runs(uri)
    run_id, tags = run.info.run_id, run.data.tags
    assert not Path("mlflow.db").exists() and "warning" not in done.stderr.lower()
    assert (run.info.run_name, run.info.status, tags[keys.DESCRIPTION]) == ("theirs", "FAILED", "their words")
    assert run.data.params == {"config.optim.lr": "1e-1"} and history(run_id, "loss", uri) == [(0, 7)]
    assert len(history(run_id, keys.STEP_HASH, uri)) == 3 and f"{keys.FACT}package.numpy" in tags
    assert tags[keys.VERDICT] == "diverged" and "DIVERGED" in tags[keys.SUMMARY]
    ours = f"reprotrack/{tags[keys.ID]}"
    assert {"report.html", f"{ours}/report.html", f"{ours}/record/run.json"} <= set(artifacts(run_id, uri=uri))

    folder = resolve(run_id[:8]).folder
    assert push(folder) == run_id and not Path("mlflow.db").exists()
    shutil.rmtree(folder)
    assert resolve("theirs", uri=uri).hash == tags[keys.HASH]


LIGHTNING = """
import lightning, mlflow, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch, _):
        loss = self.layer(batch).square().mean()
        self.log("their_loss", loss, on_epoch=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def fit(logger):
    trainer = lightning.Trainer(max_epochs=1, logger=logger, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(6, 4), batch_size=2))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "fit(lightning.pytorch.loggers.MLFlowLogger(tracking_uri='sqlite:///mlflow.db'))",
        "mlflow.pytorch.autolog(log_models=False, checkpoint=False); fit(False)",
    ],
    ids=["logger", "autolog"],
)
def test_lightning_gets_no_twin(call):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("needs Lightning")
    empty_store()
    record(LIGHTNING + call)
    (run,) = stored_runs()
    assert run.info.status == "FINISHED" and run.info.run_name != "ours"
    assert any(key.startswith("their_loss") for key in run.data.metrics)
    assert len(history(run.info.run_id, "reprotrack.loss")) == 3 and keys.UPLOADED in run.data.tags


def test_a_resumed_run_shows_its_newest_record_and_keeps_the_earlier_one(tmp_path, monkeypatch):
    run_id = their_run()
    first = run_folder("first", off=[1], baseline=str(run_folder("base")), tags={"team": "ours", "job": "x"})
    note(first, ("started", run_id, True))
    assert push(first) == run_id
    second = run_folder("ours")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with watched(second), mlflow.start_run(run_id):
        pass
    assert push(second) == push(first) == run_id

    (run,) = stored_runs()
    tags = run.data.tags
    assert (tags[keys.NAME], tags["team"], tags["job"]) == ("ours", "theirs", "x") and keys.VERDICT not in tags
    assert f"reprotrack/{open_record(first).info.id}/record/run.json" in artifacts(run_id)
    shutil.rmtree(home() / "runs")
    assert resolve(run_id).info.name == "ours"


def test_a_run_started_late_takes_over_from_ours():
    run = LiveRun("ours").train(2)
    ours, theirs = run.run_id(), their_run()
    note(run.folder, ("started", theirs, False))
    assert theirs in run.train(2).finish()
    (left,) = stored_runs()
    assert (left.info.run_id, left.info.status) == (theirs, "RUNNING") and len(history(theirs, "reprotrack.loss")) == 4
    assert "loss" not in left.data.metrics and left.data.params == {}
    assert stored_run(ours).info.lifecycle_stage == "deleted"


@pytest.mark.parametrize(
    ("events", "while_training", "at_the_end"),
    [
        ([("started", "outer", True), ("started", "nested", True)], "outer", "outer"),
        ([("started", "prepare", True), ("ended", "prepare", True), ("started", "fit", False)], "fit", "fit"),
        ([("started", "only", True), ("ended", "only", True)], None, "only"),
        ([("started", "a", True), ("ended", "a", True), ("started", "a", True)], "a", "a"),
        ([("started", "fit", True), ("ended", "fit", False), ("started", "evaluate", False)], "fit", "fit"),
        ([("active", "sweep", True), ("started", "job", True)], "job", "job"),
        ([("active", "notebook", True), ("started", "fold", False)], "notebook", "notebook"),
        ([("logged", "given", False)], None, "given"),
        ([("started", "one", True, "1"), ("started", "zero", False)], "zero", "zero"),
    ],
)
def test_the_run_that_the_training_belongs_to_is_chosen(events, while_training, at_the_end, tmp_path):
    note(tmp_path, *events)
    chosen = [script_run(tmp_path, final=final) for final in (False, True)]
    assert [run and run.run_id for run in chosen] == [while_training, at_the_end]


def test_an_event_that_is_damaged_or_half_written_is_passed_over(tmp_path):
    (tmp_path / EVENTS_FILE).write_text('[]\n{"event": "new kind"}\nnot JSON\n')
    note(tmp_path, ("started", "fit", False))
    with open(tmp_path / EVENTS_FILE, "a") as file:
        file.write('{"event": "started", "early": true, "rank": "0", "run_id": "oth')
    assert script_run(tmp_path, final=False).run_id == "fit"


def test_the_watcher_sees_a_client_leaves_no_frame_and_can_be_undone(tmp_path):
    run_id = their_run()
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    before = dict(vars(type(client._tracking_client)))
    with watched(tmp_path):
        client.log_metric(run_id, "theirs", 1)
        with pytest.raises(mlflow.MlflowException) as caught:
            client.create_run("99", run_name="x")
    assert script_run(tmp_path, final=True).run_id == run_id
    assert "reprotrack" not in {origin(frame.filename) for frame in traceback.extract_tb(caught.tb)}
    assert dict(vars(type(client._tracking_client))) == before


def test_a_run_that_was_open_before_the_recording_is_seen(tmp_path, monkeypatch):
    run_id = their_run()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with mlflow.start_run(run_id), watched(tmp_path):
        assert script_run(tmp_path, final=False).run_id == run_id

import os
import random
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from reprotrack.publish.push import push
from reprotrack.store import location
from reprotrack.store.tracking import StoreError, connect
from tests.support.commands import environment
from tests.support.servers import dead_server, wait_for
from tests.support.tracked import artifacts, run_folder, stored_run


def test_the_embedded_store_is_in_the_working_folder_or_the_home(tmp_path, monkeypatch):
    assert location.tracking_uri() == f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("REPROTRACK_HOME", "state")
    assert location.tracking_uri("/project") == "sqlite:////project/state/mlflow.db"


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("sqlite:///rel.db", "sqlite:////project/rel.db"),
        ("sqlite:////abs.db?timeout=5", "sqlite:////abs.db?timeout=5"),
        ("file:./mlruns", "file:///project/mlruns"),
        ("my runs", "file:///project/my%20runs"),
        (" http://user:pw@tracking.invalid:5000/ ", "http://user:pw@tracking.invalid:5000"),
        ("databricks", "databricks"),
    ],
)
def test_uris_are_made_absolute(given, meant, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", given)
    assert location.tracking_uri("/project") == meant


@pytest.mark.parametrize(
    "login", ["ann:hunter22@{}", "hunter22@{}", "ann:hun/ter22#x@{}", "ann:p@ss-hunter22@{}", "{}/?token=hunter22"]
)
@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_an_error_names_the_store_without_its_credentials(scheme, login):
    with dead_server() as url:
        address = url.removeprefix("http://")
        with pytest.raises(StoreError) as caught, connect(f"{scheme}://{login.format(address)}"):
            pass
    assert caught.value.slug == "store-unreachable"
    assert f"{scheme}://{address} " in str(caught.value)
    assert "ter22" not in str(caught.value) and caught.value.__cause__ is None


def test_mlflows_own_error_loses_the_password():
    with pytest.raises(StoreError) as caught, connect("nosuchscheme://ann:hunter22@place/db"):
        pass
    assert caught.value.slug == "store-failed" and "hunter22" not in str(caught.value)


def test_a_file_that_is_no_database_is_reported_and_kept():
    Path("mlflow.db").write_text("my notes " * 200)
    with pytest.raises(StoreError, match="not a database"), connect():
        pass
    assert Path("mlflow.db").read_text() == "my notes " * 200


@pytest.mark.parametrize("name", ["my project ü", "50%41 #1?"])
def test_awkward_folders_and_a_home_that_cannot_be_written(name, tmp_path, monkeypatch):
    if "%" not in name:  # not a folder, because root could write to any
        (tmp_path / "file").touch()
        monkeypatch.setenv("HOME", str(tmp_path / "file"))
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    project = tmp_path / "work" / name
    project.mkdir(parents=True)
    monkeypatch.chdir(project)
    run_id = push(run_folder("base"))
    assert "record/run.json" in artifacts(run_id)
    assert os.listdir(project.parent) == [name] and sorted(os.listdir(project)) == [".reprotrack", "mlflow.db"]
    assert (project / ".reprotrack" / "artifacts" / run_id).is_dir()


def test_a_chosen_database_keeps_its_artifacts_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team/runs.db")
    run_id = push(run_folder("base"))
    assert stored_run(run_id).info.artifact_uri.startswith(f"file://{tmp_path}/team/runs.db-artifacts/")


def test_uploading_changes_neither_the_generator_nor_the_environment():
    folder, state, environ = run_folder(""), random.getstate(), dict(os.environ)
    push(folder)
    assert random.getstate() == state and dict(os.environ) == environ


def test_the_environment_chooses_the_experiment(monkeypatch):
    with connect() as store:
        default = store.experiment()
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
        assert store.experiment() == "0"
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
        with pytest.raises(StoreError, match="no experiment with the id 99"):
            store.experiment()
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
        mine = store.experiment()
        assert store.experiments() == {"0": "Default", default: "reprotrack", mine: "mine"}
        store.client.delete_experiment(mine)
        with pytest.raises(StoreError, match=f"experiments restore -x {mine}"):
            store.experiment()


def test_a_store_that_the_users_mlflow_is_building_is_left_to_it():
    def has_tables():
        with sqlite3.connect("mlflow.db", timeout=60) as database:
            return database.execute("SELECT 1 FROM sqlite_master").fetchone()

    code = "import mlflow; mlflow.start_run(run_name='theirs')"
    with subprocess.Popen([sys.executable, "-c", code], env=environment(), stderr=subprocess.PIPE) as script:
        wait_for(lambda: Path("mlflow.db").exists() and has_tables())
        run_id = push(run_folder("ours"))
        errors = script.communicate(timeout=300)[1]
    assert script.returncode == 0, errors
    assert stored_run(run_id).info.status == "FINISHED"

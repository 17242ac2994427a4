"""With an MLflow that lacks a name we rely on, a recorded script is warned and a trial is stopped."""

import importlib.util
import os
import sys
import types
from pathlib import Path

import mlflow
import pytest

from reprotrack.observed.patching import MissingName
from reprotrack.observed.trial import trackers
from reprotrack.observed.watch.mlflow_runs import watch_script_runs
from reprotrack.publish.script_runs import script_run, uses_mlflow
from reprotrack.store import keys
from tests.support.commands import record, reprotrack, write
from tests.support.servers import Proxy
from tests.support.stores import empty_store, shared_server  # noqa: F401
from tests.support.tracked import stored_runs

CLIENT = "mlflow.tracking._tracking_service.client"
RUN_REGISTRY = "mlflow.tracking._tracking_service.registry"
MODEL_REGISTRY = "mlflow.tracking._model_registry.registry"


def already_imported(module):
    """An `on_import` for a process that has this module as `mlflow`, and no other tracker."""
    return lambda name, callback: callback(module) if name == "mlflow" else None


def remove(name, monkeypatch):
    if name in sys.modules:
        monkeypatch.delitem(sys.modules, name)
    else:
        monkeypatch.delattr(name)


def install_mlflow_without(module, name):
    """Makes scripts in the working folder import the real MLflow, less one name."""
    real = Path(mlflow.__file__)
    write(
        "mlflow/__init__.py",
        f"""
        __path__ = [{str(real.parent)!r}]
        exec(compile(open({str(real)!r}).read(), {str(real)!r}, "exec"))
        del __import__("sys").modules[{module!r}].{name}
        """,
    )


@pytest.mark.parametrize(
    "name", [CLIENT, f"{CLIENT}.TrackingServiceClient.set_terminated", "mlflow.tracking.fluent.ActiveRun"]
)
def test_a_missing_name_is_told_once_and_nothing_is_patched(name, tmp_path, monkeypatch, capfd):
    classes = sys.modules[CLIENT].TrackingServiceClient, mlflow.ActiveRun
    remove(name, monkeypatch)
    before = [dict(vars(owner)) for owner in classes]
    for _ in range(2):  # as two ranks of one job would
        watch_script_runs(already_imported(mlflow), tmp_path)
    (warning,) = capfd.readouterr().err.splitlines()
    assert f"({name} does not exist)" in warning and warning.endswith("[unknown-mlflow]")
    assert [dict(vars(owner)) for owner in classes] == before
    assert not uses_mlflow(tmp_path)


def test_a_name_that_is_missed_only_at_a_call_is_told_too(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient(f"file://{tmp_path}/runs")
    store = client._tracking_client.store
    run = client.create_run("0", run_name="theirs")
    monkeypatch.setattr(store, "create_run", lambda **_: run)
    monkeypatch.delattr(store, "root_directory")
    stop = watch_script_runs(already_imported(mlflow), tmp_path)
    try:
        assert client.create_run("0", run_name="theirs") is run
    finally:
        stop()
    assert "store.root_directory does not exist" in capfd.readouterr().err
    assert script_run(tmp_path, final=True) is None


@pytest.mark.parametrize(
    "name",
    [
        RUN_REGISTRY,
        f"{MODEL_REGISTRY}.ModelRegistryStoreRegistry",
        "mlflow.tracking.registry.StoreRegistry.get_store_builder",
    ],
)
def test_a_trial_refuses_an_mlflow_that_it_cannot_divert(name, tmp_path, monkeypatch):
    registry = mlflow.tracking.registry.StoreRegistry
    remove(name, monkeypatch)
    before = dict(vars(registry))
    with pytest.raises(MissingName, match=f"^{name} does not exist$"):
        trackers.install(already_imported(mlflow), str(tmp_path))
    assert dict(vars(registry)) == before


def test_a_trial_refuses_an_mlflow_that_would_go_round_the_diversion(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{RUN_REGISTRY}.TrackingStoreRegistry.get_store_builder", lambda self, store_uri: None)
    with pytest.raises(MissingName, match="TrackingStoreRegistry does not use"):
        trackers.install(already_imported(mlflow), str(tmp_path))


def test_a_users_own_mlflow_py_is_no_miss(tmp_path, monkeypatch, capfd):
    spec = importlib.util.spec_from_file_location("mlflow", write("mlflow.py", "def set_tracking_uri(uri): pass"))
    users_module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(users_module)
    users_package = types.ModuleType("mlflow")
    users_package.__path__ = ["mlflow"]
    for name in (CLIENT, RUN_REGISTRY):
        remove(name, monkeypatch)
    files = os.listdir(tmp_path)
    for module in (users_module, users_package):
        watch_script_runs(already_imported(module), tmp_path)
        trackers.install(already_imported(module), str(tmp_path))
    assert capfd.readouterr().err == "" and os.listdir(tmp_path) == files


TRAINING = """
import sys, mlflow, numpy, reprotrack
with mlflow.start_run(run_name="theirs"):
    reprotrack.watch("x", numpy.float32([sys.argv[-1]]))
    reprotrack.step()
"""


@pytest.mark.slow
def test_the_record_then_gets_a_run_of_its_own():
    empty_store()
    install_mlflow_without(CLIENT, "TrackingServiceClient")
    write("train.py", TRAINING)
    done = reprotrack("run", "--name", "ours", "--", "python", "train.py", "1")
    assert done.stderr.count("[unknown-mlflow]") == 1
    assert {run.info.run_name: keys.UPLOADED in run.data.tags for run in stored_runs()} == {
        "ours": True,
        "theirs": False,
    }


@pytest.mark.slow
def test_such_a_trial_never_reaches_the_users_server(shared_server, monkeypatch):  # noqa: F811
    install_mlflow_without(RUN_REGISTRY, "TrackingStoreRegistry")
    write("train.py", TRAINING)
    with Proxy(shared_server) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        record("a", "train.py", "1")
        record("b", "train.py", "2")
        assert proxy.requests
        proxy.requests.clear()
        done = reprotrack("explain", "a", "b", "--yes", code=None)
    assert proxy.requests == []
    assert done.returncode != 0 and "TrackingStoreRegistry does not exist" in done.stdout + done.stderr

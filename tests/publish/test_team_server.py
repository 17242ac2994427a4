"""Against the team set-up: `mlflow server` with proxied artifacts, behind a proxy that can make it misbehave."""

import base64
import contextlib
import importlib.util
import math
import shutil

import numpy as np
import pytest

from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.publish.push import push
from reprotrack.publish.results import log_comparison
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.run import home
from reprotrack.store import keys
from reprotrack.store.refs import resolve
from reprotrack.store.search import search_runs
from reprotrack.store.tracking import connect
from tests.support.commands import reprotrack, reprotrack_json, write
from tests.support.live import LiveRun
from tests.support.records import write_record
from tests.support.servers import Proxy, mlflow_server, postgres_programs, postgres_server, wait_for
from tests.support.stores import own_experiment, server_folder, shared_server  # noqa: F401
from tests.support.tracked import LOSS, files_holding, history, run_folder, stored_run

PASSWORD = "pl4nted-Pa55word"


@pytest.fixture
def proxy(shared_server, monkeypatch):  # noqa: F811
    """The store in use, with an experiment for this test alone."""
    with Proxy(shared_server) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        yield proxy


@pytest.fixture
def server_on_postgres(tmp_path_factory, monkeypatch):
    """The store in use. Gives its URL and its folder."""
    if not postgres_programs() or not importlib.util.find_spec("psycopg2"):
        pytest.skip("needs PostgreSQL and psycopg2")
    folder = tmp_path_factory.mktemp("server")
    with postgres_server() as backend, mlflow_server(folder, backend) as url:
        for name, value in own_experiment(url).items():
            monkeypatch.setenv(name, value)
        yield url, folder


def the_whole_run(steps):
    with connect() as store:
        (run,) = store.runs("", [store.experiment()])
    assert run.info.status == "FINISHED" and keys.UPLOADED in run.data.tags
    for key in ("loss", keys.STEP_HASH):
        assert [step for step, _ in history(run.info.run_id, key)] == list(range(steps))
    return run


@pytest.mark.slow
def test_on_postgres_another_machine_gets_the_same_answer(server_on_postgres, tmp_path):
    url, folder = server_on_postgres
    odd = [Fact("config.a[0]", "config", "nul\0 " + "é" * 9000), Fact("config.path", "config", "a\\b")]
    push(run_folder("größe", facts=odd))
    told = LiveRun("it's new", baseline="größe", off=[3]).train(5).finish()
    assert told.startswith("DIVERGED") and f"{url}/#/compare-runs" in told and "reprotrack ui" not in told
    here = reprotrack_json("compare", "größe", "it's new", code=1)

    shutil.rmtree(home())
    (tmp_path / "other machine").mkdir()
    there = reprotrack_json("compare", "größe", "it's new", code=1, cwd="other machine")
    for field in ("verdict", "first_divergence", "suspects"):
        assert there[field] == here[field]
    assert here["first_divergence"]["max_ulp"] == 3
    assert not (folder / "server.db").exists() and list((folder / "artifacts").rglob("trace-0.bin"))
    check_odd_losses_names_and_filters()


def test_odd_losses_names_and_filters_survive_the_wire(proxy):
    check_odd_losses_names_and_filters()


def check_odd_losses_names_and_filters():
    name = "a\\b 'c' \"d\""
    folder = write_record("odd", [[(LOSS, np.float32(loss))] for loss in (math.nan, math.inf, 1)], name=name)
    run_id = push(folder)
    with connect() as store:
        store.delete_tag(run_id, keys.PROGRESS)
    assert push(folder) == run_id
    assert [step for step, _ in history(run_id, "loss")] == [0, 1, 2]
    shutil.rmtree(folder)
    assert math.isnan(history(run_id, "loss")[0][1]) and resolve(name).info.name == name
    with pytest.raises(ReprotrackError, match="bad-filter"):
        search_runs(filter="loss is small")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "problem"), [("drop", "cannot reach"), ("hang", "too slow"), ("slow", "too slow"), ("refuse", "refused")]
)
def test_a_server_that_fails_midway_is_given_up_and_push_completes_the_run(proxy, mode, problem):
    run = LiveRun("new", env={"REPROTRACK_UPLOAD_WAIT": None}).train(3)
    run_id = run.run_id()
    wait_for(lambda: len(history(run_id, keys.STEP_HASH)) == 3, what="live metrics")
    proxy.mode = mode
    told = run.train(4).finish()
    assert problem in told and told.endswith(f"reprotrack push {run.folder}")
    proxy.mode = "pass"
    assert push(run.folder) == the_whole_run(7).info.run_id == run_id
    wait_for(lambda: not run.uploaders(), what="the uploader's end")


@pytest.mark.slow
def test_a_server_that_comes_back_gets_the_run_without_a_push(proxy):
    proxy.mode = "drop"
    run = LiveRun("new").train(3)
    wait_for(lambda: run.warnings, what="a warning")
    proxy.mode = "pass"
    assert "warning" not in run.train(2).finish()
    the_whole_run(5)


@pytest.mark.parametrize("call", ["experiments/create", "runs/create", "log-batch", "trace-0.bin", "runs/update"])
def test_a_lost_reply_leaves_no_duplicate(proxy, call):
    folder = run_folder("base")
    proxy.mode = lambda path: "lose-reply" if call in path else "pass"
    with contextlib.suppress(ReprotrackError):
        push(folder)
    assert any(call in path for _, path in proxy.requests)
    proxy.mode = "pass"
    push(folder)
    the_whole_run(5)


def test_a_password_in_the_uri_is_used_and_never_shown_even_when_debugging(
    proxy, tmp_path, request, monkeypatch, capfd
):
    proxy.authorization = "Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url.replace("//", f"//ann:wrong-{PASSWORD}@"))
    monkeypatch.setenv("REPROTRACK_DEBUG", "1")
    run = LiveRun("new").train(3)
    told = run.finish()
    debugging_output = capfd.readouterr().err
    assert "refused the credentials" in told and "Traceback" not in told
    assert "reprotrack: debug: went on after this error" in debugging_output and "MlflowException" in debugging_output

    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url.replace("//", f"//ann:{PASSWORD}@"))
    done = reprotrack("push")
    assert the_whole_run(3).info.run_id in done.stdout
    assert PASSWORD not in "".join([told, *run.warnings, debugging_output, done.stdout, done.stderr])
    for text in (PASSWORD, "reprotrack: debug"):
        assert files_holding(text, tmp_path, server_folder(request)) == []
    assert "No upload is unfinished" in reprotrack("push").stdout


@pytest.mark.slow
def test_credentials_that_the_script_sets_reach_the_uploader_and_no_file(proxy, tmp_path, monkeypatch):
    proxy.authorization = f"Bearer {PASSWORD}"
    write(
        "train.py",
        f"""
        import os, mlflow, reprotrack
        os.environ["MLFLOW_TRACKING_TOKEN"] = "{PASSWORD[::-1]}"[::-1]
        mlflow.set_tracking_uri("{proxy.url}")
        with mlflow.start_run(run_name="theirs"):
            import numpy
            reprotrack.watch("x", numpy.ones(3))
        """,
    )
    done = reprotrack("run", "--name", "ours", "--", "python", "train.py", env={"MLFLOW_TRACKING_URI": None})
    assert "warning" not in done.stderr and files_holding(PASSWORD, tmp_path) == []
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", PASSWORD)
    with connect() as store:
        (run,) = store.runs("", [store.experiment()])
    assert run.info.run_name == "theirs" and keys.UPLOADED in run.data.tags
    assert not (tmp_path / "mlflow.db").exists()


@pytest.mark.parametrize("mode", ["drop", "hang"])
def test_judging_local_runs_does_not_need_the_server(proxy, mode, monkeypatch):
    monkeypatch.setenv("REPROTRACK_UPLOAD_WAIT", "0.5")
    base, new = run_folder("base"), run_folder("new", off=[1])
    run_id, told = push(new), []
    proxy.mode = mode
    assert resolve("base", tell=told.append).folder == base and "on this machine alone" in told[0]
    (warning,) = log_comparison(compare_records(open_record(base), open_record(new)))
    assert "verdict was not stored" in warning
    proxy.mode = "pass"
    assert keys.VERDICT not in stored_run(run_id).data.tags

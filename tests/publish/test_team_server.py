"""Against the team set-up: `mlflow server` with proxied artifacts, on PostgreSQL where that is installed."""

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
from tests.support.tracked import LOSS, PATIENT, files_holding, history, run_folder, stored_run

HAS_POSTGRES = bool(postgres_programs() and importlib.util.find_spec("psycopg2"))
PASSWORD = "pl4nted-Pa55word"


@pytest.fixture(scope="module")
def server_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(server_folder):
    with postgres_server() if HAS_POSTGRES else contextlib.nullcontext() as backend:  # noqa: SIM117
        with mlflow_server(server_folder, backend) as url:
            yield url


@pytest.fixture
def proxy(server, monkeypatch, request):
    """The store in use, with an experiment for this test alone."""
    with Proxy(server) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
        yield proxy


def the_whole_run(steps):
    with connect() as store:
        (run,) = store.runs("", [store.experiment()])
    assert run.info.status == "FINISHED" and keys.UPLOADED in run.data.tags
    for key in ("loss", keys.STEP_HASH):
        assert [step for step, _ in history(run.info.run_id, key)] == list(range(steps))
    return run


@pytest.mark.skipif(not HAS_POSTGRES, reason="needs PostgreSQL and psycopg2")
def test_on_postgres_another_machine_gets_the_same_answer(proxy, tmp_path, server_folder):
    odd = [Fact("config.a[0]", "config", "nul\0 " + "é" * 9000), Fact("config.path", "config", "a\\b")]
    push(run_folder("größe", facts=odd))
    told = LiveRun("it's new", baseline="größe", off=[3], env=PATIENT).train(5).finish()
    assert told.startswith("DIVERGED") and f"{proxy.url}/#/compare-runs" in told and "reprotrack ui" not in told
    here = reprotrack_json("compare", "größe", "it's new", code=1, env=PATIENT)

    shutil.rmtree(home())
    (tmp_path / "other machine").mkdir()
    there = reprotrack_json("compare", "größe", "it's new", code=1, env=PATIENT, cwd="other machine")
    for field in ("verdict", "first_divergence", "suspects"):
        assert there[field] == here[field]
    assert here["first_divergence"]["max_ulp"] == 3
    assert not (server_folder / "server.db").exists() and list((server_folder / "artifacts").rglob("trace-0.bin"))


def test_odd_losses_names_and_filters_survive_the_wire(proxy):
    name = "a\\b 'c' \"d\""
    folder = write_record("odd", [[(LOSS, np.float32(loss))] for loss in (math.nan, math.inf, 1)], name=name)
    run_id = push(folder)
    with connect() as store:
        store.delete_tag(run_id, keys.PROGRESS)
    push(folder)
    the_whole_run(3)
    shutil.rmtree(folder)
    assert math.isnan(history(run_id, "loss")[0][1]) and resolve(name).info.name == name
    with pytest.raises(ReprotrackError, match="bad-filter"):
        search_runs(filter="loss is small")


@pytest.mark.parametrize(
    ("mode", "problem"), [("drop", "cannot reach"), ("hang", "too slow"), ("slow", "too slow"), ("refuse", "refused")]
)
def test_a_server_that_fails_midway_is_given_up_and_push_completes_the_run(proxy, mode, problem):
    run = LiveRun("new").train(3)
    run_id = run.run_id()
    wait_for(lambda: len(history(run_id, keys.STEP_HASH)) == 3, what="live metrics")
    proxy.mode = mode
    told = run.train(4).finish()
    assert problem in told and told.endswith(f"reprotrack push {run.folder}")
    proxy.mode = "pass"
    assert push(run.folder) == the_whole_run(7).info.run_id == run_id
    wait_for(lambda: not run.uploaders(), what="the uploader's end")


def test_a_server_that_comes_back_gets_the_run_without_a_push(proxy):
    proxy.mode = "drop"
    run = LiveRun("new", env=PATIENT).train(3)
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


def test_a_password_in_the_uri_is_used_and_never_shown(proxy, tmp_path, server_folder, monkeypatch):
    proxy.authorization = "Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url.replace("//", f"//ann:wrong-{PASSWORD}@"))
    run = LiveRun("new", env=PATIENT).train(3)
    told = run.finish()
    assert "refused the credentials" in told

    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url.replace("//", f"//ann:{PASSWORD}@"))
    done = reprotrack("push")
    assert the_whole_run(3).info.run_id in done.stdout
    assert PASSWORD not in told + "".join(run.warnings) + done.stdout + done.stderr
    assert files_holding(PASSWORD, tmp_path, server_folder) == []
    assert "No upload is unfinished" in reprotrack("push").stdout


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
    done = reprotrack("run", "--name", "ours", "--", "python", "train.py", env={**PATIENT, "MLFLOW_TRACKING_URI": None})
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


def test_ui_only_links_to_a_server(proxy):
    run_id = push(run_folder("base"))
    experiment = stored_run(run_id).info.experiment_id
    link = reprotrack("ui", "--no-browser").stdout
    assert link == f"{proxy.url}/#/experiments/{experiment}/runs?workflowType=machine_learning\n"

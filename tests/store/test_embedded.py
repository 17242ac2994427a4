"""Without MLflow, the embedded store must give and get exactly what it does through MLflow."""

import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from reprotrack.publish.metrics import MetricLogger
from reprotrack.publish.push import push
from reprotrack.store import keys, tracking
from reprotrack.store.client import Point
from reprotrack.store.embedded import EmbeddedStore
from reprotrack.store.location import tracking_uri
from reprotrack.store.search import summarize
from reprotrack.store.tracking import connect, connect_quickly
from tests.support.commands import python, reprotrack
from tests.support.stores import empty_store
from tests.support.tracked import history, run_folder

pytestmark = pytest.mark.slow


def contents():
    """Every row of every table, and every artifact."""
    with closing(sqlite3.connect("mlflow.db")) as database:
        rows = sorted(database.iterdump())
    return rows, {path: path.read_bytes() for path in Path(".reprotrack/artifacts").rglob("*") if path.is_file()}


@pytest.fixture
def both_ways(tmp_path_factory, monkeypatch):
    """Does something without MLflow, and then from the same state through it."""

    def both_ways(action):
        before, saved = contents(), tmp_path_factory.mktemp("saved") / "project"
        shutil.copytree(".", saved)
        with monkeypatch.context() as patched:
            patched.setattr(tracking, "connect", None)
            action()
        direct = contents()
        shutil.rmtree(".reprotrack")
        shutil.copytree(saved, ".", dirs_exist_ok=True)
        assert contents() == before != direct
        monkeypatch.setattr(tracking, "can_do_without_mlflow", lambda uri: False)
        action()
        assert direct == contents()

    return both_ways


def test_compare_leaves_the_rows_and_files_that_mlflow_would(both_ways):
    for name, off in (("base", []), ("twin", [2, 3]), ("new", [2, 3])):
        push(run_folder(name, off=off, lr=str(len(off))))

    def compare():
        assert reprotrack("compare", "base", "new", code=1).stderr == ""
        assert reprotrack("compare", "twin", "new").stderr == ""  # it removes tags, too

    both_ways(compare)


def test_odd_and_repeated_values_are_stored_as_mlflow_would(both_ways):
    run_id = push(run_folder("base"))
    points = [
        Point("a", 2, 5, 3),
        Point("a", 9, 9, 1),
        Point("a", 1, 5, 3),
        Point("a", 2, 5, 3),
        Point("b", 2**70, 1, 0),
    ]
    points += [Point(f"odd {value}", value, 1, 0) for value in (math.nan, math.inf, -math.inf)]
    points += [Point("of several statements", step / 7, 1, step * 7 % 450) for step in range(450)]

    def log():
        with connect_quickly(tracking_uri()) as store:
            for text in ("first", "it's \0 \udcff" + "é" * 9000):
                store.log(run_id, points=points, tags={"t:?": text}, params={"p": "x" * 9000})
            store.log(run_id, points=[Point("a", 0, 4, 3), Point("b", 0, 0, 1)])
            store.delete_tag(run_id, "absent")

    both_ways(log)


def test_searches_find_the_runs_that_mlflow_finds():
    run_ids = [push(run_folder(name, started=1e9 + number)) for number, name in enumerate(["a", "A", "a", "a", "it's"])]
    with connect() as store:
        store.delete_run(run_ids[3])
        gone = store.experiment("gone")
        store.create_run(gone, "a", 1e9, {keys.ID: "1", keys.NAME: "a"})
        store.client.delete_experiment(gone)
    named = keys.equals(keys.tag(keys.NAME), "a")
    counts = {
        named: 2,
        f"{named} AND attributes.start_time <= {10**12}": 1,
        f"{keys.tag(keys.ID)} != ''": 4,
        f"{keys.tag(keys.NAME)} LIKE 'A%'": 1,
        f"run_id LIKE '{run_ids[1][:8]}%'": 1,
        keys.equals("attributes.run_name", "A"): 1,
        keys.equals("attributes.run_name", "it's"): 1,  # this one is left to MLflow
    }
    with connect() as slow, connect_quickly(tracking_uri()) as quick:
        assert isinstance(quick, EmbeddedStore)
        assert (quick.experiments(), quick.find_experiment()) == (slow.experiments(), slow.find_experiment())
        for query, count in counts.items():
            assert len(quick.runs(query)) == count, query
            for options in ({}, {"limit": 1}, {"deleted_too": True}, {"experiments": ["0"]}):
                found, expected = (list(map(summarize, store.runs(query, **options))) for store in (quick, slow))
                assert found == expected, (query, options)


@pytest.mark.parametrize(
    "change", ["ALTER TABLE tags ADD COLUMN owner", "UPDATE alembic_version SET version_num = '0'"]
)
def test_a_database_with_another_schema_is_left_to_mlflow(change):
    uri = empty_store()
    push(run_folder("base"))
    assert tracking.can_do_without_mlflow(uri)
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.execute(change)
    assert not tracking.can_do_without_mlflow(uri)


def test_compare_and_list_import_neither_mlflow_nor_the_scanner():
    push(run_folder("base"))
    run_id = push(run_folder("new", off=[2]))
    chosen = {"MLFLOW_TRACKING_URI": tracking_uri()}
    for command, code in ((["compare", "base", "new"], 1), (["list"], 0)):
        imports = python("-X", "importtime", "-m", "reprotrack", *command, code=code, env=chosen).stderr
        loaded = {line.rpartition(" ")[2] for line in imports.splitlines()}
        assert "sqlite3" in loaded and not loaded & {"mlflow", "sqlalchemy", "pandas", "torch", "detect_secrets"}
    assert (2, 3) in history(run_id, keys.ULP)


def test_a_compare_that_was_cut_short_is_completed_by_the_next(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    push(run_folder("base"))
    run_id = push(run_folder("new", off=[2]))
    with monkeypatch.context() as patched:
        patched.setattr(MetricLogger, "complete_distances", interrupt)
        reprotrack("compare", "base", "new", code=130)
    reprotrack("compare", "base", "new", code=1)
    assert (2, 3) in history(run_id, keys.ULP)

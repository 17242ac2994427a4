import sqlite3
from contextlib import closing

import pytest

from reprotrack.errors import ReprotrackError
from reprotrack.publish.push import push
from reprotrack.schema.record import open_record
from reprotrack.store import keys
from reprotrack.store.search import search_runs
from reprotrack.store.tracking import connect
from tests.support.tracked import run_folder


def add_runs(experiment, count):
    """Straight into MLflow's tables, which is a hundred times faster than its client."""
    ids = [f"{number:032x}" for number in range(count)]
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.executemany(
            "INSERT INTO runs (run_uuid, name, status, start_time, lifecycle_stage, artifact_uri, experiment_id,"
            " user_id) VALUES (?, 'night', 'FINISHED', ?, 'active', '', ?, '')",
            [(run_id, 1 + number // 7, experiment) for number, run_id in enumerate(ids)],
        )
        database.executemany("INSERT INTO tags (key, value, run_uuid) VALUES (?, ?, ?)", [(keys.ID, i, i) for i in ids])
    return ids


def test_every_page_is_read_while_runs_arrive(monkeypatch):
    with connect() as store:
        experiment = store.experiment()
        ids = add_runs(experiment, 1201)
        assert sorted(run.run_id for run in search_runs(experiment="reprotrack")) == ids
        assert {run.run_id for run in search_runs(limit=4)} == set(ids[-4:])

        search, arrivals = store.client.search_runs, iter([0.001, 5000.0, 0.001])

        def search_and_add(*args, **kwargs):
            store.create_run(experiment, "arrival", next(arrivals), {})
            return search(*args, **kwargs)

        monkeypatch.setattr(store.client, "search_runs", search_and_add)
        assert sorted(run.info.run_id for run in store.runs() if run.info.run_name == "night") == ids


def test_only_a_complete_record_has_a_hash_to_go_by():
    whole, cut = run_folder("whole"), run_folder("cut", status="killed", ended=False)
    push(whole), push(cut)
    with connect() as store:
        store.create_run(store.experiment(), "no record", 1.0, {})
    assert {run.name: run.hash for run in search_runs()} == {"whole": open_record(whole).hash, "cut": None}


def test_filters_and_experiments_select_and_bad_ones_are_explained():
    push(run_folder("base"))
    push(run_folder("new", off=[2], lr="0.2", baseline="base"))
    for text in ("tags.reprotrack.verdict = 'diverged'", "params.config.optim.lr = '0.2'"):
        assert [run.name for run in search_runs(filter=text)] == ["new"]
    assert search_runs(experiment="Default") == search_runs(experiment="0") == []
    with pytest.raises(ReprotrackError, match='Did you mean "reprotrack"'):
        search_runs(experiment="reprotrak")
    for text in ("verdict is diverged", "tags.a = 'b' or tags.a = 'c'", "tags.a > 'b'"):
        with pytest.raises(ReprotrackError, match="bad-filter"):
            search_runs(filter=text)

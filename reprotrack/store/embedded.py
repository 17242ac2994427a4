"""Reads and writes the embedded store's rows and files itself, since importing MLflow takes longer than any answer.

It writes what MLflow would have, before the command exits, and never changes a table. It is used only where the
database has the schema of the installed MLflow, and the columns below. All that it does not do is left to MLflow.
"""

from __future__ import annotations

import math
import os
import re
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from reprotrack.errors import swallowing
from reprotrack.schema.sealed import encodable, write_atomically
from reprotrack.store import keys, location
from reprotrack.store.client import BatchKind, Store, batches
from reprotrack.store.database_schema import is_known_as_own
from reprotrack.store.moved import open_database
from reprotrack.store.wait_limit import WaitLimit

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import FileInfo, Run

_PAIR = {"run_uuid", "key", "value"}
_POINT = {*_PAIR, "timestamp", "step", "is_nan"}
_WRITTEN = {"tags": _PAIR, "params": _PAIR, "metrics": _POINT, "latest_metrics": _POINT}
_RUNS = """
    SELECT run_uuid AS run_id, name AS run_name, CAST(experiment_id AS TEXT) AS experiment_id,
        status, start_time, end_time, lifecycle_stage, artifact_uri
    FROM runs WHERE
"""
_EXPERIMENTS = (
    "SELECT CAST(experiment_id AS TEXT) AS experiment_id, name, lifecycle_stage FROM experiments ORDER BY 1 DESC"
)
_POINT_COLUMNS = "(run_uuid, key, step, timestamp, value, is_nan)"
_POINTS_A_STATEMENT = 200  # an old SQLite takes 999 parameters
_KEEP_LATEST = f"""
    INSERT INTO latest_metrics {_POINT_COLUMNS} VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (key, run_uuid) DO UPDATE
    SET value = excluded.value, timestamp = excluded.timestamp, step = excluded.step, is_nan = excluded.is_nan
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)
"""
# The clauses that reprotrack itself puts into a filter.
_FIELDS = {"attributes.run_name": "name", "run_id": "run_uuid"}
_CLAUSE = re.compile(
    r"(?:tags\.`(?P<tag>[\w.]+)`|(?P<field>attributes\.run_name|run_id)) (?P<test>=|!=|LIKE) '(?P<text>[^'\"\\]*)'"
    r"|(?P<time>attributes\.start_time) <= (?P<latest>[0-9]{1,15})"
)


def can_do_without_mlflow(uri: str) -> bool:
    database = location.sqlite_path(uri)
    has_workspaces = any(name.startswith("MLFLOW_") and "WORKSPACE" in name for name in os.environ)
    if database is None or "?" in uri or has_workspaces or not database.is_file():
        return False
    with swallowing(sqlite3.Error), closing(open_database(database, "ro")) as connection:
        connection.execute(f"{_RUNS} 0")
        columns = {table: {row[1] for row in connection.execute(f"PRAGMA table_info({table})")} for table in _WRITTEN}
        revisions = [revision for (revision,) in connection.execute("SELECT version_num FROM alembic_version")]
        return columns == _WRITTEN and len(revisions) == 1 and is_known_as_own(revisions[0])
    return False


class EmbeddedStore(Store):
    """Its runs and files have the fields of MLflow's entities that reprotrack reads."""

    metrics_batch = 20_000  # each batch is a commit, which waits for the disk

    def __init__(self, uri: str, open_client: Callable[[], MlflowClient], cwd: Path, wait_limit: WaitLimit) -> None:
        super().__init__(uri, open_client, cwd, wait_limit)
        self._database = cast(Path, location.sqlite_path(uri))

    @contextmanager
    def _transaction(self, *, metrics: int = 0) -> Iterator[sqlite3.Connection]:
        with self.request(metrics=metrics), closing(open_database(self._database, "rw")) as connection, connection:
            connection.execute("PRAGMA case_sensitive_like = true")
            connection.execute("PRAGMA foreign_keys = ON")
            yield connection

    def _experiment_with(self, field: str, value: str) -> Any:
        return next((each for each in self._all_experiments() if getattr(each, field) == value), None)

    def _all_experiments(self) -> list[SimpleNamespace]:
        with self._transaction() as connection:
            return _rows(connection, _EXPERIMENTS)

    def experiments(self) -> dict[str, str]:
        return {each.experiment_id: each.name for each in self._all_experiments() if each.lifecycle_stage == "active"}

    def run(self, run_id: str) -> Run | None:
        return next(iter(self._runs_where("run_uuid = ?", [run_id])), None)

    def runs(
        self,
        filter: str = "",
        experiments: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        deleted_too: bool = False,
    ) -> list[Run]:
        clauses = [_CLAUSE.fullmatch(clause) for clause in filter.split(" AND ")]
        conditions = [_condition(clause) for clause in clauses if clause]
        if len(conditions) < len(clauses):
            return super().runs(filter, experiments, limit=limit, deleted_too=deleted_too)
        ids = list(self.experiments() if experiments is None else experiments)
        conditions.append((f"experiment_id IN ({', '.join('?' * len(ids))})", ids))
        if not deleted_too:
            conditions.append(("lifecycle_stage = 'active'", []))
        query = " AND ".join(text for text, _ in conditions) + " ORDER BY start_time DESC, run_uuid LIMIT ?"
        newest = self._runs_where(query, [*(value for _, values in conditions for value in values), limit or -1])
        return sorted(newest, key=lambda run: run.info.start_time or 0)

    def _runs_where(self, query: str, values: Sequence[object]) -> list[Run]:
        with self._transaction() as connection:

            def pairs(table: str, run_id: str) -> dict[str, Any]:
                return dict(connection.execute(f"SELECT key, value FROM {table} WHERE run_uuid = ?", [run_id]))

            runs = []
            for info in _rows(connection, f"{_RUNS} {query}", values):
                data = SimpleNamespace(tags=pairs("tags", info.run_id), params=pairs("params", info.run_id))
                info.run_name = info.run_name or data.tags.get(keys.RUN_NAME)
                runs.append(cast("Run", SimpleNamespace(info=info, data=data)))
            return runs

    def delete_tag(self, run_id: str, key: str) -> None:
        with self._transaction() as connection:
            connection.execute("DELETE FROM tags WHERE run_uuid = ? AND key = ?", [run_id, key])

    def _log_batch(self, run_id: str, kind: BatchKind, rows: Sequence[tuple[Any, ...]]) -> None:
        if kind == "metrics":
            return self._log_points(run_id, rows)
        if any(key == keys.RUN_NAME for key, *_ in rows):  # that also renames the run
            return super()._log_batch(run_id, kind, rows)
        fitted = [(run_id, *self._fitted(kind, *row)) for row in rows]
        action = "UPDATE SET value = excluded.value" if kind == "tags" else "NOTHING"  # a param never changes
        insert = f"INSERT INTO {kind} (run_uuid, key, value) VALUES (?, ?, ?)"
        with self._transaction(metrics=len(rows)) as connection:
            connection.executemany(f"{insert} ON CONFLICT (key, run_uuid) DO {action}", fitted)

    def _log_points(self, run_id: str, points: Sequence[tuple[Any, ...]]) -> None:
        """Key by key, which is the order of the table's indices."""
        series = defaultdict(list)
        for key, value, timestamp, step in points:
            series[key].append(_stored_point(value, timestamp, step))
        with self._transaction(metrics=len(points)) as connection:
            for key, rows in series.items():
                names = run_id, *self._fitted("metrics", key)
                for some in batches(rows, _POINTS_A_STATEMENT):
                    values = ", ".join(["(?1, ?2, ?, ?, ?, ?)"] * len(some))
                    insert = f"INSERT INTO metrics {_POINT_COLUMNS} VALUES {values} ON CONFLICT DO NOTHING"
                    connection.execute(insert, [*names, *chain.from_iterable(some)])
                connection.execute(_KEEP_LATEST, names + max(rows))

    def _artifact_folder(self, run_id: str) -> Path | None:
        run = self.run(run_id)
        return location.local_path(run.info.artifact_uri or "") if run else None

    def log_text(self, run_id: str, text: str, artifact: str) -> None:
        root = self._artifact_folder(run_id)
        if root is None:
            return super().log_text(run_id, text, artifact)
        with self.request(size=len(text)):
            (root / artifact).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(root / artifact, encodable(text).encode())

    def list_files(self, run_id: str, folder: str) -> list[FileInfo]:
        root = self._artifact_folder(run_id)
        if root is None:
            return super().list_files(run_id, folder)
        with self.request():
            return [_file_info(root, path) for path in sorted((root / folder).glob("*"))]

    def read_file(self, run_id: str, artifact: str) -> bytes:
        root = self._artifact_folder(run_id)
        if root is None:
            return super().read_file(run_id, artifact)
        with self.request():
            return (root / artifact).read_bytes()


def _rows(connection: sqlite3.Connection, query: str, values: Sequence[object] = ()) -> list[SimpleNamespace]:
    cursor = connection.execute(query, values)
    names = [column[0] for column in cursor.description]
    return [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor]


def _condition(clause: re.Match[str]) -> tuple[str, Sequence[object]]:
    if clause["time"]:
        return "start_time <= ?", [int(clause["latest"])]
    if clause["field"]:
        return f"{_FIELDS[clause['field']]} {clause['test']} ?", [clause["text"]]
    has_tag = f"run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value {clause['test']} ?)"
    return has_tag, [clause["tag"], clause["text"]]


def _stored_point(value: float, timestamp: int, step: int) -> tuple[int, int, float, int]:
    """The latest sorts last. MLflow stores NaN as a flagged 0, and an infinity as the largest number."""
    if math.isfinite(value):
        return int(step), int(timestamp), float(value), 0
    if math.isnan(value):
        return int(step), int(timestamp), 0.0, 1
    return int(step), int(timestamp), math.copysign(sys.float_info.max, value), 0


def _file_info(root: Path, path: Path) -> FileInfo:
    size = None if path.is_dir() else path.stat().st_size
    found = SimpleNamespace(path=path.relative_to(root).as_posix(), is_dir=size is None, file_size=size)
    return cast("FileInfo", found)

"""Creates a SQLite store so that no process, ours or the user's, ever sees it half made."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from reprotrack.errors import swallowing
from reprotrack.store.location import sqlite_uri

_MIGRATION_SECONDS = 300
_QUIET_SECONDS = 15


@contextmanager
def creation_lock() -> Iterator[None]:
    """MLflow builds a new database's tables without a lock, and of two builders one fails."""
    from filelock import FileLock

    user = os.getuid() if hasattr(os, "getuid") else ""
    with ExitStack() as stack:
        with swallowing(OSError):  # without a temporary folder, or behind a stuck process, go on unlocked
            path = Path(tempfile.gettempdir(), f"reprotrack-store-{user}.lock")
            stack.enter_context(FileLock(path, timeout=_MIGRATION_SECONDS))
        yield


def prepare(path: Path, cwd: Path) -> bool:
    """Whether a whole store is at `path` now. If not, some other file was there already."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f"{path.name}.{os.getpid()}.tmp")
        try:
            _copy_empty_store(scratch)
            with closing(sqlite3.connect(scratch)) as database, database:
                # The Default experiment is the user's, and looks as if their own MLflow had made it here and now.
                now = int(time.time() * 1000)
                database.execute(
                    "UPDATE experiments SET artifact_location = ?, creation_time = ?, last_update_time = ?",
                    ((cwd / "mlruns" / "0").as_uri(), now, now),
                )
            _publish(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
    return _await_other_builder(path)


def _publish(scratch: Path, path: Path) -> None:
    try:
        os.link(scratch, path)  # unlike a rename, this never replaces a store that appeared meanwhile
    except OSError:
        if not path.exists():
            os.replace(scratch, path)


def _copy_empty_store(target: Path) -> None:
    """MLflow's migrations take seconds, so their result is cached for each version."""
    from mlflow import __version__

    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "reprotrack")
    template = cache / f"empty-mlflow-{__version__}.db"
    if not _is_whole(template):
        with creation_lock():
            if not _is_whole(template):
                _migrate(target)
                with swallowing(OSError):  # a read-only home only costs time
                    cache.mkdir(parents=True, exist_ok=True)
                    os.replace(shutil.copyfile(target, template.with_suffix(".tmp")), template)
                return
    shutil.copyfile(template, target)


def _migrate(target: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory(prefix="reprotrack-") as folder:
        built = Path(folder, "mlflow.db")
        SqlAlchemyStore(sqlite_uri(built), folder).engine.dispose()
        shutil.copyfile(built, target)


def _is_whole(path: Path) -> bool:
    """MLflow adds the Default experiment last."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=20)) as database:
            return database.execute("SELECT 1 FROM experiments LIMIT 1").fetchone() is not None
    except sqlite3.Error:
        return False


def _await_other_builder(path: Path) -> bool:
    """The user's own MLflow may be building this store. Joining in would crash their script."""
    deadline = time.monotonic() + _MIGRATION_SECONDS
    while not _is_whole(path):
        with path.open("rb") as file:
            is_database = b"SQLite format 3".startswith(file.read(15))
        if not is_database or abs(time.time() - path.stat().st_mtime) > _QUIET_SECONDS or time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True

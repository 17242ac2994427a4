"""Notices the MLflow runs that the user's script starts, so that the record can land on one of them.

This runs in the observed process. It only watches: it never imports MLflow and never calls a store.
"""

from __future__ import annotations

import os
import sys

from reprotrack.errors import swallowing

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from typing import Any

# One JSON object a line. Its event is "imported", "active", "started", "logged" or "ended".
EVENTS_FILE = "mlflow-script.jsonl"
# Holds the path of the uploader's named pipe. Credentials that the script sets go through it, never through a file.
PIPE_FILE = ".mlflow-pipe"
HANDED_OVER = ("MLFLOW_", "DATABRICKS_", "AWS_", "AZURE_", "GOOGLE_APPLICATION_", "REQUESTS_CA_")

_MOST_EVENTS = 1000  # a sweep can start runs without end


def watch_script_runs(on_import: Callable[[str, Callable[[Any], None]], object], folder: Path) -> Callable[[], None]:
    """Returns the function that stops watching."""
    watcher = _Watcher(folder)
    on_import("mlflow", watcher.install)
    return watcher.undo


class _Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._closed = False
        self._seen: set[tuple[str, str]] = set()
        self._uris: set[str] = set()
        self._patches: list[tuple[type, str, Any, Any]] = []

    def install(self, mlflow: Any) -> None:
        if self._closed:
            return
        try:
            client = sys.modules["mlflow.tracking._tracking_service.client"].TrackingServiceClient
            active_run = sys.modules["mlflow.tracking.fluent"].ActiveRun
            self._write("imported")

            def logged(result: Any, client: Any, run_id: str, *args: Any, **kwargs: Any) -> None:
                self._note("logged", run_id, client)

            def ended(result: Any, client: Any, run_id: str, *args: Any, **kwargs: Any) -> None:
                self._note("ended", run_id, client)

            def created(run: Any, client: Any, *args: Any, **kwargs: Any) -> None:
                self._note("started", run.info.run_id, client)

            def entered(result: Any, run: Any, *args: Any, **kwargs: Any) -> None:
                self._note("started", run.info.run_id, mlflow.MlflowClient()._tracking_client)

            self._after(client, "create_run", created)
            self._after(active_run, "__init__", entered)  # `start_run(run_id=...)` creates nothing
            for name in ("log_batch", "log_metric", "log_param"):  # nor does a logger that is given a run id
                self._after(client, name, logged)
            self._after(client, "set_terminated", ended)
            if run := mlflow.active_run():
                self._note("active", run.info.run_id, mlflow.MlflowClient()._tracking_client)
        except Exception:
            pass  # not the MLflow we know: the record gets a run of its own

    def undo(self) -> None:
        self._closed = True
        for owner, name, original, wrapper in self._patches:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)
        self._patches.clear()
        if self._uris:
            self._hand_over()  # the uploader may not have been listening the first time

    def _after(self, owner: type, name: str, notice: Callable[..., None]) -> None:
        from functools import wraps

        original = vars(owner)[name]

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if error.__traceback__:
                    error.__traceback__ = error.__traceback__.tb_next
                raise
            if not self._closed:
                with swallowing(Exception):
                    notice(result, *args, **kwargs)
            return result

        setattr(owner, name, wrapper)
        self._patches.append((owner, name, original, wrapper))

    def _note(self, event: str, run_id: str, client: Any) -> None:
        if (event, run_id) in self._seen or len(self._seen) > _MOST_EVENTS:
            return
        self._seen -= {("started", run_id), ("ended", run_id)} if event in ("started", "ended") else set()
        self._seen.add((event, run_id))
        uri = _absolute_uri(client)
        self._uris.add(uri)
        self._hand_over()
        if not uri.startswith(("sqlite", "file:")):
            scheme, separator, rest = uri.partition("://")
            uri = (scheme + separator + rest.rpartition("@")[2]).partition("?")[0].rstrip("/")
        early = not any(name.startswith("trace") for name in os.listdir(self._folder))
        rank, origin = os.environ.get("RANK", "0"), str(os.stat(self._folder).st_ino)
        self._write(event, run_id=run_id, uri=uri, rank=rank, early=early, origin=origin)

    def _write(self, event: str, **details: object) -> None:
        import json

        file = os.open(self._folder / EVENTS_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            os.write(file, json.dumps({"event": event, **details}).encode() + b"\n")
        finally:
            os.close(file)

    def _hand_over(self) -> None:
        import json
        import stat

        variables = {name: value for name, value in os.environ.items() if name.startswith(HANDED_OVER)}
        with swallowing(OSError, AttributeError):  # no uploader, or no named pipes
            # Opened for reading too, so that a vanished uploader cannot send the script a SIGPIPE.
            pipe = os.open((self._folder / PIPE_FILE).read_bytes(), os.O_RDWR | os.O_NONBLOCK)
            try:
                status = os.fstat(pipe)
                if stat.S_ISFIFO(status.st_mode) and status.st_uid == os.getuid():
                    os.write(pipe, b"\n%s\n" % json.dumps({"uris": list(self._uris), "environ": variables}).encode())
            finally:
                os.close(pipe)


def _absolute_uri(client: Any) -> str:
    uri = str(client.tracking_uri)
    if uri.startswith("sqlite:///") and not uri.startswith("sqlite:////"):
        # A relative path was fixed when the store was first opened, perhaps in another working folder.
        with client.store.engine.connect() as connection:
            path = connection.exec_driver_sql("PRAGMA database_list").fetchone()[2]
        return str(client.store.engine.url.set(database=path))
    if uri.startswith("file:") or os.path.isabs(uri) or (":" not in uri and uri != "databricks"):
        from pathlib import Path

        return Path(os.path.realpath(client.store.root_directory)).as_uri()
    return uri

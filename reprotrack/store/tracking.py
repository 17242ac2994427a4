"""A connection to an MLflow store, with MLflow's harmful defaults turned off and its errors made plain."""

from __future__ import annotations

import gc
import logging
import os
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_text
from reprotrack.store import keys, location
from reprotrack.store.patience import BYTES_PER_SECOND, METRICS_PER_SECOND, REQUEST_SECONDS, Patience

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PAGE = 500
_BATCH = 1000
_CONNECT_SECONDS = 2.0
_PORTS = {"http": 80, "https": 443, "postgresql": 5432, "mysql": 3306}

# By default one call to a server that is down blocks for four minutes.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_FORCED = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int  # milliseconds. MLflow drops a repeated point only if this is equal too
    step: int


class StoreError(ReprotrackError):
    """`problem` is the message without the advice."""

    def __init__(self, problem: str, advice: str, slug: str) -> None:
        super().__init__(f"{problem}. {advice}", slug)
        self.args = (problem, advice, slug)
        self.problem = problem


class Store:
    """`client` is a plain MlflowClient, for whatever the methods here do not cover."""

    def __init__(self, uri: str, client: MlflowClient, cwd: Path, patience: Patience | None) -> None:
        self.uri = location.public_uri(uri)
        self.client = client
        self._artifact_root = location.artifact_root(uri, cwd)
        self._patience = patience

    def request(self, *, metrics: int = 0, size: int = 0) -> AbstractContextManager[None]:
        """Goes around each call to `client` that somebody may be waiting for."""
        expected = REQUEST_SECONDS + metrics / METRICS_PER_SECOND + size / BYTES_PER_SECOND
        return _waiting(self._patience, self.uri, expected)

    def find_experiment(self, name: str | None = None) -> str | None:
        """The id of the named experiment, by default of the one that the environment chooses."""
        if not name and not _experiment_name() and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found = self._or_none(self.client.get_experiment, number)
            if found is None:
                raise StoreError(
                    f"{self.uri} has no experiment with the id {number}",
                    "Correct or unset MLFLOW_EXPERIMENT_ID.",
                    "unknown-experiment",
                )
        else:
            found = self._or_none(
                self.client.get_experiment_by_name, name or _experiment_name() or location.DEFAULT_EXPERIMENT
            )
        if found is not None and found.lifecycle_stage != "active":
            raise StoreError(
                f'the experiment "{found.name}" in {self.uri} was deleted',
                f"Run `mlflow experiments restore -x {found.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME.",
                "deleted-experiment",
            )
        return found.experiment_id if found is not None else None

    def experiment(self, name: str | None = None) -> str:
        """Like `find_experiment`, but creates it where it is missing."""
        from mlflow.exceptions import MlflowException

        if found := self.find_experiment(name):
            return found
        root = self._artifact_root.absolute().as_uri() if self._artifact_root else None
        try:
            with self.request():
                return self.client.create_experiment(
                    name or _experiment_name() or location.DEFAULT_EXPERIMENT,
                    artifact_location=root,
                    tags={"mlflow.experimentKind": "custom_model_development"},
                )
        except MlflowException:
            if found := self.find_experiment(name):  # another run was faster
                return found
            raise

    def experiments(self) -> dict[str, str]:
        """Names by id."""
        pages = self._pages(lambda token: self.client.search_experiments(max_results=PAGE, page_token=token))
        return {found.experiment_id: found.name for found in pages}

    def landing_experiment(self) -> str:
        """The chosen experiment, or else the one with the newest run."""
        found = self.find_experiment()
        if found is None:
            found = next((run.info.experiment_id for run in self.runs(limit=1)), "0")
        return found

    def run(self, run_id: str) -> Run | None:
        return self._or_none(self.client.get_run, run_id)

    def runs(
        self, filter: str = "", experiments: Sequence[str] | None = None, *, limit: int | None = None
    ) -> list[Run]:
        """Every run that matches, or the newest `limit` of them, oldest first. By default from all experiments."""
        ids = list(self.experiments() if experiments is None else experiments)
        # A page token is an offset. Going from old to new, runs that start meanwhile cannot shift the pages.
        order = [f"attributes.start_time {'DESC' if limit else 'ASC'}"]
        size = min(limit or PAGE, PAGE)
        found: dict[str, Run] = {}
        for at in range(0, len(ids), PAGE):

            def page(token: str | None, some: list[str] = ids[at : at + PAGE]) -> Any:
                return self.client.search_runs(some, filter, max_results=size, order_by=order, page_token=token)

            for number, run in enumerate(self._pages(page), 1):
                found[run.info.run_id] = run
                if number == limit:
                    break
        ordered = sorted(found.values(), key=lambda run: run.info.start_time or 0)
        return ordered[-limit:] if limit else ordered

    def create_run(self, experiment: str, name: str, started: float, tags: Mapping[str, str]) -> Run:
        # Without a name MLflow would draw one from Python's global generator.
        name = keys.safe_value(name, keys.KEY_LENGTH) or "run"
        safe = {keys.safe_key(key): keys.safe_value(value) for key, value in tags.items() if key != "mlflow.runName"}
        with self.request():
            return self.client.create_run(experiment, int(started * 1000), safe, name)

    def end_run(self, run_id: str, status: str, ended: float | None = None) -> None:
        with self.request():
            self.client.set_terminated(run_id, status, int(ended * 1000) if ended else None)

    def log(
        self,
        run_id: str,
        *,
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        points: Iterable[Point] = (),
    ) -> None:
        """Takes any key and value. Tags go last, so one that is there vouches for the rest."""
        from mlflow.entities import Metric, Param, RunTag

        metrics = [Metric(keys.safe_key(key), *rest) for key, *rest in points]
        pairs = [Param(keys.safe_key(k), keys.safe_value(v, keys.PARAM_LENGTH)) for k, v in (params or {}).items()]
        labels = [RunTag(keys.safe_key(k), keys.safe_value(v)) for k, v in (tags or {}).items()]
        for kind, items, size in (("metrics", metrics, _BATCH), ("params", pairs, 100), ("tags", labels, 100)):
            for at in range(0, len(items), size):
                batch = items[at : at + size]
                with self.request(metrics=len(batch)):
                    self.client.log_batch(run_id, **{kind: batch}, synchronous=True)

    def delete_run(self, run_id: str) -> None:
        self._or_none(self.client.delete_run, run_id)

    def delete_tag(self, run_id: str, key: str) -> None:
        self._or_none(self.client.delete_tag, run_id, key)

    def log_file(self, run_id: str, path: Path, folder: str = "") -> None:
        with self.request(size=path.stat().st_size):
            self.client.log_artifact(run_id, str(path), folder or None)

    def log_text(self, run_id: str, text: str, artifact: str) -> None:
        with self.request(size=len(text)):
            self.client.log_text(run_id, text.encode(errors="backslashreplace").decode(), artifact)

    def _or_none(self, call: Callable[..., Any], *arguments: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            with self.request():
                return call(*arguments)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def _pages(self, fetch: Callable[[str | None], Any]) -> Iterator[Any]:
        token = None
        while True:
            with self.request():
                page = fetch(token)
            yield from page
            token = page.token
            if not token or not page:
                return


def exists(uri: str) -> bool:
    """False for a local store that nothing has created yet. Reading must not create one."""
    path = location.sqlite_path(uri)
    return path is None or path.exists()


@contextmanager
def connect(
    uri: str | None = None, *, cwd: location.Folder = None, patience: Patience | None = None
) -> Iterator[Store]:
    """Opens the store, by default the one in use, creating a local one. MLflow's errors leave as StoreError.

    Inside the block os.environ holds settings for MLflow, so start the user's commands outside it.
    """
    folder = Path(cwd or os.getcwd()).absolute()
    uri = location.absolute_uri(uri, folder) if uri else location.tracking_uri(folder)
    with _settings():
        try:
            with _waiting(patience, uri, REQUEST_SECONDS):
                _knock(uri)
            with _quiet_mlflow():
                yield Store(uri, _client(uri, folder, patience), folder, patience)
        except ReprotrackError:
            raise
        except Exception as error:
            if not _comes_from_store(error):
                raise
            raise plain_error(error, uri) from None


def warm_up(uri: str, patience: Patience) -> None:
    """Does the slow part of connecting ahead of time, without touching the store."""
    with _settings():
        with patience.waiting(uri, REQUEST_SECONDS):
            _knock(uri)
        with _quiet_mlflow():
            if location.sqlite_path(uri):
                import mlflow.store.tracking.sqlalchemy_store  # noqa: F401


def plain_error(error: Exception, uri: str) -> StoreError:
    text = redact_text(location.without_credentials(str(error) or type(error).__name__, uri))
    where = location.public_uri(uri)
    code = getattr(error, "error_code", "")
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED") or re.search(
        r"error code 40[13]|40[13] Client Error|authentication failed", text
    ):
        return StoreError(
            f"the MLflow store {where} refused the credentials",
            "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
            "store-refused",
        )
    if reason := re.search(r"(?i)connection (refused|reset|aborted)|timed out|too many 5\d\d error responses", text):
        return _unreachable(uri, reason[0].lower())
    return StoreError(
        f"the MLflow store {where} failed: {' '.join(text.split())[:300].rstrip('.')}",
        "Check MLFLOW_TRACKING_URI and the store.",
        "store-failed",
    )


def _unreachable(uri: str, reason: str) -> StoreError:
    return StoreError(
        f"cannot reach the MLflow store {location.public_uri(uri)} ({reason})",
        "Check MLFLOW_TRACKING_URI and that the server is up.",
        "store-unreachable",
    )


def _comes_from_store(error: Exception) -> bool:
    """A fault in the caller's own code inside the block must not be blamed on the store."""
    trace = error.__traceback__
    while trace:
        module = trace.tb_frame.f_globals.get("__name__", "")
        if module.startswith("mlflow") or module == "reprotrack.store.embedded":
            return True
        trace = trace.tb_next
    return False


def _experiment_name() -> str | None:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or None


def _waiting(patience: Patience | None, uri: str, expected: float) -> AbstractContextManager[None]:
    return patience.waiting(uri, expected) if patience else nullcontext()


def _knock(uri: str) -> None:
    """Finds a dead server at once, before the seconds that importing MLflow takes and the minutes of its retries."""
    from urllib.request import getproxies, proxy_bypass

    try:
        parts = urlsplit(location.public_uri(uri))
        scheme = parts.scheme.partition("+")[0]
        if scheme not in _PORTS or not parts.hostname:
            return
        if location.is_server(uri) and {scheme, "all"} & set(getproxies()) and not proxy_bypass(parts.hostname):
            return
        socket.create_connection((parts.hostname, parts.port or _PORTS[scheme]), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise _unreachable(uri, (getattr(error, "strerror", None) or str(error)).lower()) from None


def _client(uri: str, cwd: Path, patience: Patience | None) -> MlflowClient:
    from mlflow import MlflowClient

    if location.is_server(uri) or uri.startswith(("file:", "databricks")):
        return MlflowClient(uri)
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401  (slow, so neither under the lock nor on the clock)

    from reprotrack.store import embedded

    path = location.sqlite_path(uri)
    if path and embedded.prepare(path, cwd):
        return MlflowClient(uri)
    with embedded.creation_lock(), _waiting(patience, uri, 2.0):
        return MlflowClient(uri)


@contextmanager
def _settings() -> Iterator[None]:
    wanted = {**_DEFAULTS, **{name: os.environ[name] for name in _DEFAULTS if name in os.environ}, **_FORCED}
    before = {name: os.environ.get(name) for name, value in wanted.items() if os.environ.get(name) != value}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _quiet_mlflow() -> Iterator[None]:
    """MLflow's log lines can quote the URI with its password."""
    with ExitStack() as stack:
        if "mlflow" not in sys.modules and gc.isenabled():
            gc.disable()  # collections take a quarter of the import's time
            stack.callback(gc.enable)
        import mlflow  # noqa: F401
    loggers = [logging.getLogger(name) for name in ("mlflow", "alembic", "urllib3")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)

"""A connection to an MLflow store, with MLflow's harmful defaults turned off and its errors made plain."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from reprotrack.errors import ReprotrackError
from reprotrack.store import embedded, location
from reprotrack.store.client import Point, Store
from reprotrack.store.failures import StoreError, comes_from_store, plain_error, unreachable
from reprotrack.store.patience import REQUEST_SECONDS, Patience, waiting

if TYPE_CHECKING:
    from mlflow import MlflowClient

__all__ = ["Point", "Store", "StoreError", "connect", "exists", "warm_up"]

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


def exists(uri: str) -> bool:
    """False for a local store that nothing has created yet. Reading must not create one."""
    path = Path(unquote(urlsplit(uri).path)) if uri.startswith("file:") else location.sqlite_path(uri)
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
            with waiting(patience, uri, REQUEST_SECONDS):
                _knock(uri)
            with _quiet_mlflow():
                yield Store(uri, _client(uri, folder, patience), folder, patience)
        except ReprotrackError:
            raise
        except Exception as error:
            if not comes_from_store(error):
                raise
            raise plain_error(error, uri) from None


def warm_up(uri: str, patience: Patience) -> None:
    """Does the slow part of connecting ahead of time, without touching the store. Only for a process of our own."""
    with _settings():
        with patience.waiting(uri, REQUEST_SECONDS):
            _knock(uri)
        # MLflow loads these if it can, for data sets and models. They are a quarter of its import.
        hidden = [name for name in ("pandas", "scipy", "pyarrow") if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            _load("mlflow.store.tracking.sqlalchemy_store" if location.sqlite_path(uri) else "mlflow")
        finally:
            for name in hidden:
                del sys.modules[name]
        gc.freeze()


def _load(module: str) -> None:
    was_enabled = gc.isenabled()
    gc.disable()  # collections find nothing here, and take another quarter
    try:
        importlib.import_module(module)
    finally:
        if was_enabled:
            gc.enable()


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
        raise unreachable(uri, (getattr(error, "strerror", None) or str(error)).lower()) from None


def _client(uri: str, cwd: Path, patience: Patience | None) -> MlflowClient:
    from mlflow import MlflowClient

    if location.is_server(uri) or uri.startswith(("file:", "databricks")):
        return MlflowClient(uri)
    _load("mlflow.store.tracking.sqlalchemy_store")  # slow, so neither under the lock nor on the clock
    path = location.sqlite_path(uri)
    if path and embedded.prepare(path, cwd):
        return MlflowClient(uri)
    with embedded.creation_lock(), waiting(patience, uri, 2.0):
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
    _load("mlflow")
    loggers = [logging.getLogger(name) for name in ("mlflow", "alembic", "urllib3")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)

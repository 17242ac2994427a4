"""Real MLflow stores for tests, without paying for MLflow's migrations or a server's start each time.

A conftest or a test file imports the fixtures that it wants (`# noqa: F401`). However many do, there is one server.

- `empty_store()` makes a SQLite store from a cached copy, in under a tenth of a second, by default the ./mlflow.db
  that reprotrack and MLflow both fall back on. reprotrack makes a missing store from the same copy, so the call is
  needed only where a script's own MLflow would come first, and would take seconds.
- The fixture `own_store` makes one outside the working folder, sets MLFLOW_TRACKING_URI, and gives the URI.
- The fixture `shared_server` gives the URL of the session's `mlflow server`, which keeps the artifacts too. It sets
  MLFLOW_TRACKING_URI, and MLFLOW_EXPERIMENT_NAME to a new name. Other tests' runs are in other experiments there.
- A fixture of a wider scope calls `session_server(request)`, and passes `own_experiment(url)` as `env=`.
"""

import contextlib
import uuid
from pathlib import Path

import pytest

from reprotrack.store import sqlite_setup
from reprotrack.store.location import sqlite_uri
from tests.support.servers import mlflow_server

_SERVER_URL = pytest.StashKey[str]()


def empty_store(path="mlflow.db"):
    """Returns its URI. The Default experiment keeps its artifacts in mlruns/ beside it, as MLflow's own would."""
    path = Path(path).absolute()
    assert sqlite_setup.ensure_store(path, path.parent)
    return sqlite_uri(path)


def session_server(request):
    """The URL of the one server. The first call starts it, and it ends with the session."""
    config = request.config
    if _SERVER_URL not in config.stash:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[_SERVER_URL] = stack.enter_context(mlflow_server(server_folder(request)))
    return config.stash[_SERVER_URL]


def server_folder(request):
    """Where that server keeps its database, its artifacts and its log."""
    return request.getfixturevalue("tmp_path_factory").getbasetemp() / "session-server"


def own_experiment(uri):
    """The variables that send runs to a new experiment in that store."""
    return {
        "MLFLOW_TRACKING_URI": uri,
        "MLFLOW_EXPERIMENT_NAME": f"test-{uuid.uuid4().hex}",
        "REPROTRACK_UPLOAD_WAIT": "300",  # a loaded machine makes a healthy store look slow
    }


@pytest.fixture
def own_store(tmp_path_factory, monkeypatch):
    """reprotrack's artifacts lie beside it, in mlflow.db-artifacts/."""
    uri = empty_store(tmp_path_factory.mktemp("store") / "mlflow.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return uri


@pytest.fixture
def shared_server(request, monkeypatch):
    url = session_server(request)
    for name, value in own_experiment(url).items():
        monkeypatch.setenv(name, value)
    return url

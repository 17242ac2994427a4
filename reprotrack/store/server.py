"""Runs the stock MLflow server on a store, for this machine alone."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.launch.processes import running
from reprotrack.schema.run import home
from reprotrack.store import location
from reprotrack.store.links import DEFAULT_PORT, PORT_FILE
from reprotrack.text import last_lines_of

HOST = "127.0.0.1"
_START_SECONDS = 300

_SETTINGS = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # saves nine processes and 2 GB that none of our pages needs
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def free_port(wanted: int | None) -> int:
    """The wanted port, or else the first free one from the default on."""
    for port in [wanted] if wanted else range(DEFAULT_PORT, DEFAULT_PORT + 100):
        with socket.socket() as probe, swallowing(OSError):
            if sys.platform == "linux":  # elsewhere this would also take a port that is in use
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, port))
            return port
    raise ReprotrackError(
        f"port {wanted or DEFAULT_PORT} is in use or not allowed. Choose one with --port.", "port-busy"
    )


@contextmanager
def serving(uri: str, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the server once it answers, and ends it afterwards."""
    # The URI goes in a variable, because anybody can read a command line. In an empty working folder none of the
    # user's files can shadow a module.
    environ = {**os.environ, **_SETTINGS, "MLFLOW_BACKEND_STORE_URI": uri}
    environ.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += [
        "--artifacts-destination",
        os.environ.get("MLFLOW_ARTIFACTS_DESTINATION") or os.path.abspath("mlartifacts"),
    ]
    with (
        tempfile.TemporaryDirectory(prefix="reprotrack-") as empty,
        open(os.path.join(empty, "log"), "wb") as log,
        running(command, cwd=empty, env=environ, stdout=log, stderr=log) as server,
    ):
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                last = "".join(last_lines_of(log.name, 1))
                problem = redact_text(location.without_credentials(last, uri))
                raise ReprotrackError(
                    f"the MLflow server did not start: {problem}. Try `mlflow server` to see more.", "ui-failed"
                )
            time.sleep(0.2)
        with _announced(port):
            yield server


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


@contextmanager
def _announced(port: int) -> Iterator[None]:
    """Lets the other commands print links to this port."""
    note = home() / PORT_FILE
    with swallowing(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(str(port))
    try:
        yield
    finally:
        with swallowing(OSError):
            note.unlink()

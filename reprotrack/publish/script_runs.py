"""Decides which of the script's own MLflow runs gets the record, from what `capture.script_mlflow` noted."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.observed.watch.mlflow_runs import EVENTS_FILE, HANDED_OVER, PIPE_FILE
from reprotrack.schema.sealed import read_limited, write_atomically
from reprotrack.store import location

# By event, and by whether it came before the first tensor.
_LOGGED, _ENDED_EARLY = 4, 5
_STRENGTHS = {
    ("started", True): 1,
    ("active", True): 2,  # open before the recording began, like the parent run of a sweep
    ("active", False): 2,
    ("started", False): 3,
    ("logged", True): _LOGGED,
    ("logged", False): _LOGGED,
}


@dataclass(frozen=True)
class ScriptRun:
    uri: str  # without credentials
    run_id: str
    origin: str  # see `receipt.origin`


def uses_mlflow(folder: Path) -> bool:
    return (folder / EVENTS_FILE).exists()


def script_run(folder: Path, *, final: bool) -> ScriptRun | None:
    """The run that the training belongs to. Until the end, only one that no later event can displace."""
    claims: dict[ScriptRun, tuple[bool, int]] = {}  # rank 0 wins, then the lowest number, then the earliest
    for event in _events(folder):
        run = ScriptRun(str(event.get("uri")), str(event.get("run_id")), str(event.get("origin")))
        other_rank, early = event.get("rank") != "0", bool(event.get("early"))
        if event.get("event") == "ended":
            if early and run in claims:
                claims[run] = (other_rank, _ENDED_EARLY)
        elif strength := _STRENGTHS.get((str(event.get("event")), early)):
            claim = (other_rank, strength)
            claims[run] = min(claims.get(run, claim), claim)
    best = min(claims, key=claims.__getitem__, default=None)
    return best if best and (final or claims[best] < (False, _LOGGED)) else None


def _events(folder: Path) -> list[dict[str, object]]:
    events = []
    with swallowing(ReprotrackError):
        for line in read_limited(folder / EVENTS_FILE, 16 << 20).splitlines():
            with swallowing(ValueError, RecursionError):  # a line that is still being written
                events.append(json.loads(line))
    return [event for event in events if isinstance(event, dict)]


class Handover:
    """Receives the credentials that the script set in its own process, through a named pipe outside the run folder."""

    def __init__(self, folder: Path) -> None:
        self._note = folder / PIPE_FILE
        self._private: str | None = None
        self._pipe: int | None = None
        self._uris: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        with swallowing(OSError, AttributeError):
            self._private = tempfile.mkdtemp(prefix="reprotrack-")
            path = os.path.join(self._private, "pipe")
            os.mkfifo(path, 0o600)
            self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            write_atomically(self._note, os.fsencode(path))

    def receive(self) -> None:
        data = b""
        with swallowing(OSError):
            while self._pipe is not None:
                data += os.read(self._pipe, 1 << 16)
        for line in data.splitlines():
            with swallowing(ValueError, KeyError, TypeError):
                message = json.loads(line)
                self._uris.update({location.public_uri(uri): uri for uri in message["uris"]})
                self._variables.update(message["environ"])

    def adopt(self, run: ScriptRun) -> str:
        """Gives this process the script's settings, and returns the URI of the script's store with its credentials."""
        self.receive()
        in_use = location.tracking_uri()
        kept = ("MLFLOW_TRACKING_URI", "MLFLOW_HTTP_REQUEST_", "MLFLOW_EXPERIMENT_", "MLFLOW_DISABLE_TELEMETRY")
        for name, value in self._variables.items():
            if name.startswith(HANDED_OVER) and not name.startswith(kept):
                os.environ[name] = value
        return self._uris.get(run.uri) or (in_use if location.public_uri(in_use) == run.uri else run.uri)

    def close(self) -> None:
        with swallowing(OSError):
            self._note.unlink()
        if self._private:
            shutil.rmtree(self._private, ignore_errors=True)

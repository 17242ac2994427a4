"""Decides which of the script's own MLflow runs gets the record, from the events that its processes noted."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.observed.watch.mlflow_runs import EVENTS_FILE, ScriptEvent
from reprotrack.schema.sealed import read_limited
from reprotrack.store.notes import parse_note

_EVENTS_BYTES = 16 << 20


@dataclass(frozen=True)
class ScriptRun:
    uri: str  # without credentials
    run_id: str
    origin: str  # see `folder_origin`


class _Evidence(IntEnum):
    """Why the training may belong to a run, from the strongest reason to the weakest."""

    STARTED_BEFORE_TRAINING = auto()
    OPEN_BEFORE_RECORDING = auto()  # like the parent run of a sweep
    STARTED_LATER = auto()
    LOGGED_TO = auto()
    ENDED_BEFORE_TRAINING = auto()


class _Candidacy(NamedTuple):
    """The lowest wins: a run of rank 0 before any other, and then by the evidence."""

    on_other_rank: bool
    evidence: _Evidence


# A run with this candidacy, or a better one, keeps its place whatever the script does once it trains.
_CERTAIN = _Candidacy(False, _Evidence.STARTED_LATER)


def uses_mlflow(folder: Path) -> bool:
    return (folder / EVENTS_FILE).exists()


def script_run(folder: Path, *, final: bool) -> ScriptRun | None:
    """The run that the training belongs to. Until the end, only one that no later event can displace."""
    candidates: dict[ScriptRun, _Candidacy] = {}
    for event in _read_events(folder):
        run = ScriptRun(event.uri, event.run_id, event.origin)
        evidence = _evidence(event)
        if evidence is None:
            continue
        candidacy = _Candidacy(event.rank != "0", evidence)
        if event.event != "ended":
            candidates[run] = min(candidates.get(run, candidacy), candidacy)
        elif run in candidates:
            candidates[run] = candidacy
    if not candidates:
        return None
    best = min(candidates, key=lambda run: candidates[run])  # of equals, the earliest
    if final or candidates[best] <= _CERTAIN:
        return best
    return None


def _evidence(event: ScriptEvent) -> _Evidence | None:
    match event.event:
        case "started" if event.early:
            return _Evidence.STARTED_BEFORE_TRAINING
        case "started":
            return _Evidence.STARTED_LATER
        case "active":
            return _Evidence.OPEN_BEFORE_RECORDING
        case "logged":
            return _Evidence.LOGGED_TO
        case "ended" if event.early:
            return _Evidence.ENDED_BEFORE_TRAINING
    return None


def _read_events(folder: Path) -> list[ScriptEvent]:
    content = b""
    with swallowing(ReprotrackError):
        if uses_mlflow(folder):
            content = read_limited(folder / EVENTS_FILE, _EVENTS_BYTES)
    *lines, _still_being_written = content.split(b"\n")
    events = [parse_note(line, ScriptEvent) for line in lines]
    return [event for event in events if event is not None]

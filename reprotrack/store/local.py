"""The runs recorded from this working folder: those under `home()`, and those that `--out` put elsewhere."""

from __future__ import annotations

import json
import os
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema.run import ELSEWHERE, RUN_FILE, home, read_run, was_abandoned
from reprotrack.schema.sealed import read_limited
from reprotrack.store.location import Folder
from reprotrack.store.receipt import read_receipt


def local_runs(cwd: Folder = None) -> list[RunSummary]:
    """Oldest first. A remembered run whose folder is gone, or holds another run now, has no `folder`."""
    found = [summarize(path.parent) for path in (home(cwd) / "runs").glob(f"*/{RUN_FILE}")]
    for path in (home(cwd) / ELSEWHERE).glob("*.json"):
        with swallowing(ReprotrackError, ValueError, TypeError, KeyError):
            entry = json.loads(read_limited(path, 1 << 20))
            folder = Path(entry["folder"])
            run = summarize(folder) if os.path.lexists(folder / RUN_FILE) else None
            if run is None or run.id not in (path.stem, ""):
                run = RunSummary(path.stem, str(entry["name"]), float(entry["started"]), "missing")
            found.append(run)
    return sorted({run.id or run.folder: run for run in found}.values(), key=lambda run: run.started)


def summarize(folder: Path) -> RunSummary:
    receipt = read_receipt(folder)
    run_id, experiment_id = (receipt.run_id or None, receipt.experiment_id or None) if receipt else (None, None)
    try:
        info = read_run(folder)
    except ReprotrackError:
        return _unreadable(folder)
    status = "killed" if was_abandoned(info) else info.status
    return RunSummary(info.id, info.name, info.started, status, folder, run_id, experiment_id, tags=dict(info.tags))


def _unreadable(folder: Path) -> RunSummary:
    """Keeps the name if it can, so that it leads to the damage and not silently to an older run of that name."""
    name, started = folder.name, 0.0
    with swallowing(ReprotrackError, ValueError, TypeError, KeyError, RecursionError, OSError):
        started = (folder / RUN_FILE).lstat().st_mtime
        body = json.loads(read_limited(folder / RUN_FILE, 1 << 20))
        name, started = str(body["name"]), min(started, float(body["started"]))
    return RunSummary("", name, started, "damaged", folder)

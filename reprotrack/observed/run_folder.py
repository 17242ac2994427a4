"""Makes a run folder, and writes how its run ended."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reprotrack import __version__
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_command, redact_text
from reprotrack.observed import claims
from reprotrack.observed.plan import Plan
from reprotrack.schema.run import (
    ELSEWHERE,
    RUN_FILE,
    Entry,
    Note,
    RunInfo,
    Status,
    default_folder,
    home,
    new_run_id,
    write_run,
)
from reprotrack.schema.sealed import write_atomically
from reprotrack.schema.trace_format import trace_keys

_RANK_WAIT = 60


def locate(plan: Plan, cwd: str, run_id: str, started: float) -> Path:
    folder = Path(cwd, os.path.expanduser(plan.out)) if plan.out else default_folder(run_id, started, cwd)
    return Path(os.path.realpath(folder))


def begin_run(
    plan: Plan,
    entry: Entry,
    command: Sequence[str],
    cwd: str,
    *,
    ordinal: int = 0,
    shared: tuple[str, float] | None = None,
) -> tuple[Path, RunInfo]:
    """Raises ReprotrackError if `plan.out` is taken, and OSError if nothing can be written.

    `shared` is the id and time from which the ranks of one job each work out the same folder.
    """
    started = time.time()
    run_id, folder_time = shared or (new_run_id(), started)
    folder = locate(plan, cwd, run_id, folder_time)
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        held = "another run" if (folder / RUN_FILE).exists() else "something else"
        raise ReprotrackError(f"{folder} already holds {held}. Name a new or empty folder.", "folder-in-use")
    folder.mkdir(parents=True, exist_ok=True)
    if not plan.out and not os.environ.get("REPROTRACK_HOME") and not (home(cwd) / ".gitignore").exists():
        (home(cwd) / ".gitignore").write_text("*\n")
    info = RunInfo(
        id=run_id,
        name=redact_text(plan.name or (folder.name if plan.out else f"run-{run_id[:8]}")),
        entry=entry,
        command=redact_command(command),
        cwd=cwd,
        started=started,
        host=socket.gethostname(),
        pid=os.getpid(),
        version=__version__,
        level=plan.level,
        keep_bytes=plan.keep_bytes,
        ordinal=ordinal,
        baseline=plan.baseline,
        tags=plan.tags,
    )
    try:
        if plan.out:
            (folder / RUN_FILE).touch(exist_ok=False)
    except FileExistsError:
        raise ReprotrackError(f"another run has just taken {folder}. Name another folder.", "folder-in-use") from None
    write_run(folder, info)
    return folder, info


def read_identity(folder: Path) -> tuple[str, float]:
    """The run's id and start. Waits, since a rank may be ahead of the one that makes the folder."""
    deadline = time.monotonic() + (_RANK_WAIT if os.environ.get("LOCAL_RANK", "0") != "0" else 0)
    while time.monotonic() < deadline:
        with swallowing(OSError):
            if (folder / RUN_FILE).stat().st_size:
                break
        time.sleep(0.05)
    body = json.loads((folder / RUN_FILE).read_bytes())
    return body["id"], body["started"]


def end_run(folder: Path, info: RunInfo, status: Status, exit_code: int | None, error: str | None = None) -> RunInfo:
    """Raises OSError if run.json cannot be written; readers then take the run for killed."""
    notes = claims.settle(folder)
    keys = tuple(trace_keys(folder))
    if not keys:
        notes += (Note("nothing-recorded", "it recorded no tensor", gap=True),)
    info = replace(info, status=status, exit_code=exit_code, error=error, ended=time.time(), traces=keys, notes=notes)
    write_run(folder, info)
    return info


def remember(folder: Path, info: RunInfo, cwd: str | os.PathLike[str] | None = None) -> None:
    """Lets a run outside `home()` be found by name without asking the store."""
    if folder.resolve().parent == (home(cwd) / "runs").resolve():
        return
    entry = {"folder": str(folder.resolve()), "name": info.name, "started": info.started}
    with swallowing(OSError):
        (home(cwd) / ELSEWHERE).mkdir(parents=True, exist_ok=True)
        if not os.environ.get("REPROTRACK_HOME") and not (home(cwd) / ".gitignore").exists():
            (home(cwd) / ".gitignore").write_text("*\n")
        write_atomically(home(cwd) / ELSEWHERE / f"{info.id}.json", json.dumps(entry).encode())

"""Decides which of a command's processes are the run, and gives each its trace.

A rank always is. Any other process is, unless it is a pool or data-loader worker, or a process above it computes too:
then it is that one's helper, even if it came first.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from reprotrack.errors import swallowing
from reprotrack.schema.facts import facts_path
from reprotrack.schema.run import Note
from reprotrack.schema.sealed import write_atomically
from reprotrack.schema.trace_format import TENSORS, trace_key, trace_path

_CLAIMS = ".claims"
_UNRECORDED = "unrecorded-training"
_POOLS = ("multiprocessing.pool", "concurrent.futures.process", "joblib.externals.loky.process_executor")


def _is_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        return True
    frame: Any = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") in _POOLS and frame.f_code.co_name in ("worker", "_process_worker"):
            return True
        frame = frame.f_back
    return False


def _rank(ancestors: list[str]) -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    values = [os.environ.get("RANK", ""), os.environ.get("LOCAL_RANK", "")]
    if ancestors and ancestors[-1].split("/")[1:] == values:
        return None  # only inherited, as by a rank's helper
    return next((int(value) for value in values if value.isdecimal() and len(value) <= 6), None)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    directory.mkdir(exist_ok=True)
    with (directory / "lock").open("w") as file:
        with swallowing(ImportError, OSError):  # without locks, exclusive creation still keeps traces apart
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _claims(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.stem: json.loads(path.read_text()) for path in (folder / _CLAIMS).glob("*.json")}


def _drop(folder: Path, key: str) -> None:
    segments = (folder / TENSORS).glob(f"{key}-*")
    for path in (trace_path(folder, key), facts_path(folder, key), folder / _CLAIMS / f"{key}.json", *segments):
        path.unlink(missing_ok=True)


def claim(folder: Path, ancestors: list[str]) -> str | None:
    """This process's trace key, or None if it is no part of the run."""
    if ancestors and _is_worker():  # a Hydra job in a launcher's worker has none: it is a run of its own
        return None
    rank = _rank(ancestors)
    above = [int(entry.partition("/")[0]) for entry in ancestors]
    with _locked(folder / _CLAIMS):
        others = _claims(folder)
        if rank is None and any(other["pid"] in above for other in others.values()):
            return None
        for key, other in list(others.items()):
            if other["rank"] is None and os.getpid() in other["above"]:
                _drop(folder, key)
                del others[key]
        # Siblings from multiprocessing start in a fixed order, but reach their first tensor in any.
        process = sys.modules.get("multiprocessing.process")
        birth = process.current_process()._identity[-1:] if process and ancestors and rank is None else ()
        keys = (trace_key(rank or 0, number) for number in count(birth[0] - 1 if birth else 0))
        key = next(key for key in keys if key not in others)
        entry = {"pid": os.getpid(), "above": above, "rank": rank}
        write_atomically(folder / _CLAIMS / f"{key}.json", json.dumps(entry).encode())
    return key


def mark_closed(folder: Path, key: str, *, trained: bool) -> None:
    with swallowing(OSError):
        (folder / _CLAIMS / f"{key}.closed").touch()
        if trained:
            (folder / _CLAIMS / "trained").touch()


def mark_unrecorded_training(folder: Path) -> None:
    with swallowing(OSError):
        (folder / _CLAIMS).mkdir(exist_ok=True)
        (folder / _CLAIMS / _UNRECORDED).touch()


def wait_for_ranks(folder: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        ranks = (key for key, other in _claims(folder).items() if other["rank"] is not None)
        if all((folder / _CLAIMS / f"{key}.closed").exists() for key in ranks):
            return
        time.sleep(0.05)


def settle(folder: Path) -> tuple[Note, ...]:
    """Clears the claims away once the run has ended, and says what they show."""
    claims = folder / _CLAIMS
    notes: tuple[Note, ...] = ()
    if (claims / _UNRECORDED).exists():
        text = "a worker or helper process trained, and was not recorded"
        notes = (Note("unrecorded-process", text, gap=not (claims / "trained").exists()),)
    shutil.rmtree(claims, ignore_errors=True)
    return notes

"""Recording from Python. This runs in the observed process, so it loads no framework."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Literal, TypeVar

from reprotrack.errors import ReprotrackError
from reprotrack.observed import observer
from reprotrack.observed.background_upload import BackgroundUpload
from reprotrack.observed.messages import say_recorded
from reprotrack.observed.plan import Plan, parse_size
from reprotrack.observed.recorder.failures import stop_recording
from reprotrack.observed.recorder.recorder import Recorder
from reprotrack.observed.recorder.threads import admit
from reprotrack.observed.recorder.watched_values import pieces
from reprotrack.observed.run_folder import remember
from reprotrack.observed.session import Session, own_command
from reprotrack.schema.run import DEFAULT_KEEP_BYTES, Entry

T = TypeVar("T")


class Recording:
    """What `record` returns. It can be passed wherever a run is asked for."""

    def __init__(self, plan: Plan, mlflow: bool, entry: Entry, command: Sequence[str], cwd: str | None = None) -> None:
        self._plan, self._mlflow, self._entry, self._command, self._cwd = plan, mlflow, entry, command, cwd
        self._session: Session | None = None
        self._upload: BackgroundUpload | None = None

    @property
    def folder(self) -> Path | None:
        """The run folder. None before the block, and if recording could not start."""
        return self._session.folder if self._session else None

    def __fspath__(self) -> str:
        if self.folder is None:
            raise ReprotrackError("this run was not recorded. Use it as `with reprotrack.record():`.", "not-a-run")
        return str(self.folder)

    def __enter__(self) -> Recording:
        self._session = session = Session(self._plan, self._entry, self._command, self._cwd or os.getcwd())
        if session.info and session.folder and (self._mlflow or self._plan.baseline):
            self._upload = BackgroundUpload(session.folder, mlflow=self._mlflow)
            self._upload.start()
        elif session.info and session.folder and self._plan.name:
            remember(session.folder, session.info, session.info.cwd)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        session, upload, self._upload = self._session, self._upload, None
        if session and session.end(error) and session.info and session.folder:
            say_recorded(session.info, session.folder, upload.finish() if upload else [])


def record(
    name: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    level: Literal["light", "default", "modules", "full"] = "default",
    keep: int | str = DEFAULT_KEEP_BYTES,
    mlflow: bool = True,
) -> Recording:
    """Records what runs inside a `with` block. The options are those of `reprotrack run`."""
    plan = Plan(
        out=None if out is None else os.fspath(out),
        name=None if name is None else str(name),
        baseline=None if baseline is None else os.fspath(baseline),
        level=level,
        keep_bytes=parse_size(keep),
    )
    return Recording(plan, mlflow, "record", own_command())


def _recorder() -> Recorder | None:
    recorder = admit(observer.current) if observer.current else None
    return None if recorder is None or recorder.stopped else recorder


def watch(name: str, value: T) -> T:
    """Adds a value to the current step, and returns it. Does nothing where no run is being recorded.

    It takes torch, numpy and CuPy arrays, pandas objects, numbers, text, and lists and dicts of these.
    """
    torch = sys.modules.get("torch")
    if torch and torch.compiler.is_dynamo_compiling():
        return value
    if recorder := _recorder():
        found = list(pieces(name, value))
        try:
            recorder.watch(str(name), found)
        except BaseException as error:
            stop_recording(recorder, error)
    return value


def step() -> None:
    """Ends the current step. Only for loops without a `torch.optim` optimizer, whose steps are counted anyway."""
    if recorder := _recorder():
        try:
            recorder.manual_step()
        except BaseException as error:
            stop_recording(recorder, error)

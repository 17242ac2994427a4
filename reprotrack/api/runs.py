"""Opening a run from Python. It needs neither torch nor a GPU."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from reprotrack.diff import frames
from reprotrack.errors import ReprotrackError
from reprotrack.schema.record import Record
from reprotrack.store.refs import resolve

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """A recorded run, from `load`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.id: str = record.info.id
        self.name: str = record.info.name
        self.status: str = record.info.status
        self.folder: Path = record.folder
        self.hash: str = record.hash
        self.incomplete: str | None = record.incomplete  # why it cannot vouch for a whole run
        self.notes: tuple[str, ...] = tuple(f"{note.text} [{note.slug}]" for note in record.notes)

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each step of each trace, with its hash and loss."""
        return frames.steps_frame(self._record)

    @property
    def facts(self) -> pd.DataFrame:
        return frames.facts_frame(self._record)

    def sites(self, step: int = 0) -> pd.DataFrame:
        """A row for each digest of one step, in the order taken. A negative step counts from the end."""
        return frames.sites_frame(self._record, step)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.status}, {self._record.steps:,} steps>"


Ref = str | os.PathLike[str]


def warn(line: str) -> None:
    warnings.warn(line, stacklevel=2)


def open_run(ref: Ref, tell: Callable[[str], None] = warn) -> Record:
    if not isinstance(ref, str | os.PathLike):
        raise ReprotrackError(f"{ref!r} is not a run. Pass a folder, a name or an id, as text.", "not-a-run")
    if not isinstance(ref, str):  # only text can be a name or an id
        ref = Path(ref)
    return resolve(ref, tell=tell)


def load(run: Ref) -> Run:
    """Opens a run by its folder, name, or id or a prefix of it, here or in MLflow."""
    return Run(open_run(run))

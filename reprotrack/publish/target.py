"""The MLflow run that a record lands on: the script's own, or one made for it."""

from __future__ import annotations

import getpass
import posixpath
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from reprotrack.errors import swallowing
from reprotrack.schema.run import RunInfo
from reprotrack.store import keys
from reprotrack.store.receipt import Receipt, read_receipt, write_receipt
from reprotrack.store.tracking import Store

if TYPE_CHECKING:
    from mlflow.entities import Run

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "killed": "KILLED"}


class Target:
    """On a script's run we add only what is named `reprotrack`. Its status, name, params and description stay."""

    def __init__(self, store: Store, run: Run, folder: Path, info: RunInfo, *, own: bool) -> None:
        self.store, self.folder, self.own = store, folder, own
        self.run_id: str = run.info.run_id
        self.experiment_id: str = run.info.experiment_id
        self.status: str = run.info.status
        self.tags: dict[str, str] = dict(run.data.tags)
        self._params = set(run.data.params)
        self._info = info

    @property
    def is_current(self) -> bool:
        """A script's run can get several records, as when it is resumed. Its tags describe the newest."""
        return self.tags.get(keys.ID) == self._info.id

    def artifact(self, name: str) -> str:
        return name if self.own else posixpath.join("reprotrack", self._info.id, name)

    def set_tags(self, tags: dict[str, str | None]) -> None:
        """None removes a tag."""
        wanted = {keys.safe_key(key): value for key, value in tags.items()}
        for key in [key for key, value in wanted.items() if value is None and key in self.tags]:
            self.store.delete_tag(self.run_id, key)
            del self.tags[key]
        safe = {key: keys.safe_value(value) for key, value in wanted.items() if value is not None}
        changed = {key: value for key, value in safe.items() if self.tags.get(key) != value}
        self.store.log(self.run_id, tags=changed)
        self.tags.update(changed)

    def add_params(self, params: dict[str, str]) -> None:
        """A param cannot change, and trying would fail its whole batch."""
        new = {key: value for key, value in params.items() if keys.safe_key(key) not in self._params}
        if self.own:
            self.store.log(self.run_id, params=new)
            self._params.update(map(keys.safe_key, new))

    def end(self, info: RunInfo, ended: float | None) -> None:
        status = _STATUSES.get(info.status)
        if self.own and status and status != self.status:
            self.store.end_run(self.run_id, status, ended)
            self.status = status

    def note(self, **changes: str) -> None:
        """Updates the folder's receipt."""
        receipt = read_receipt(self.folder)
        if receipt is None or (receipt.uri, receipt.run_id) != (self.store.uri, self.run_id):
            receipt = Receipt(self.store.uri, self.run_id, self.experiment_id)
        write_receipt(self.folder, replace(receipt, **changes))

    def claim(self) -> None:
        """Tags the run as this record's, unless a newer record is on it."""
        newest = self.tags.get(keys.STARTED, "")
        if not self.is_current and newest.isdecimal() and int(newest) > self._info.started * 1000:
            return
        if not self.is_current and keys.ID in self.tags:
            self.set_tags({key: None for key in self.tags if key.startswith(keys.PREFIX)})
        tags = _identity(self.folder, self._info)
        if not self.own:
            tags = {k: v for k, v in tags.items() if not k.startswith("mlflow.")}
            tags = {k: v for k, v in tags.items() if k.startswith(keys.PREFIX) or k not in self.tags}
            tags[keys.ARTIFACTS] = posixpath.dirname(self.artifact(keys.RECORD))
        # Who ran it and how it stands are not for a later `push` to change.
        self.set_tags({k: v for k, v in tags.items() if k not in self.tags or k == keys.FOLDER})


def attach(store: Store, folder: Path, info: RunInfo, script_run_id: str | None = None, *, new: bool = False) -> Target:
    """Finds or creates the run. `new` says that no upload of this record was tried before."""
    run = _active(store, script_run_id)
    if run is not None:
        target = Target(store, run, folder, info, own=False)
    else:
        run = None if new else remove_twins(store, info, keep=_noted_run_id(store, folder))
        run = run or store.create_run(store.experiment(), info.name, info.started, _identity(folder, info))
        target = Target(store, run, folder, info, own=keys.ARTIFACTS not in run.data.tags)
    target.note()
    target.claim()
    if not target.own and not new:
        remove_twins(store, info, keep=target.run_id)
    return target


def reopen(store: Store, folder: Path, info: RunInfo) -> Target | None:
    """The run that the folder's receipt names, if it still describes this record."""
    run = _active(store, _noted_run_id(store, folder))
    if run is None or run.data.tags.get(keys.ID) != info.id:
        return None
    return Target(store, run, folder, info, own=keys.ARTIFACTS not in run.data.tags)


def remove_twins(store: Store, info: RunInfo, keep: str | None) -> Run | None:
    """Of the runs with this record, returns the one to go on with and deletes those that we made in vain.

    One is left when the reply to its creation was lost, or when the script started its own run late.
    """
    runs = store.runs(keys.equals(keys.tag(keys.ID), info.id))
    runs.sort(key=lambda run: (keys.ARTIFACTS not in run.data.tags, run.info.run_id != keep))
    for run in runs[1:]:
        if keys.ARTIFACTS not in run.data.tags and keys.UPLOADED not in run.data.tags:
            store.delete_run(run.info.run_id)
    return runs[0] if runs else None


def _active(store: Store, run_id: str | None) -> Run | None:
    run = store.run(run_id) if run_id else None
    return run if run is not None and run.info.lifecycle_stage == "active" else None


def _noted_run_id(store: Store, folder: Path) -> str | None:
    receipt = read_receipt(folder)
    return receipt.run_id if receipt and receipt.uri == store.uri else None


def _identity(folder: Path, info: RunInfo) -> dict[str, str]:
    tags = {"mlflow.source.type": "LOCAL", "mlflow.source.name": shlex.join(info.command) or info.name}
    with swallowing(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return {
        **tags,
        **{key: value for key, value in info.tags.items() if key != "mlflow.runName"},
        keys.NAME: info.name,
        keys.STARTED: str(int(info.started * 1000)),
        keys.HOST: info.host,
        keys.FOLDER: str(folder),
        keys.LEVEL: info.level,
        keys.STATUS: "running",
        keys.ID: info.id,
    }

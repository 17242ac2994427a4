"""Uploads a run folder now. Whatever an earlier upload left undone is done, and nothing is added twice."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.observed.run_folder import remember
from reprotrack.publish.mirror import Mirror, last_change
from reprotrack.publish.script_runs import script_run
from reprotrack.publish.target import attach
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema.record import Record, open_record
from reprotrack.store import keys, location
from reprotrack.store.local import local_runs
from reprotrack.store.receipt import Receipt, read_receipt, usable_uri, write_receipt
from reprotrack.store.refs import resolve
from reprotrack.store.tracking import StoreError, connect, exists

LOCK_FILE = ".mlflow-lock"
_LOCK_SECONDS = 600
_SILENT_SECONDS = 600  # a run of another machine that wrote nothing for this long is taken for killed


def push(
    folder: str | os.PathLike[str],
    *,
    uri: str | None = None,
    data: bool = False,
    tell: Callable[[str], None] | None = None,
) -> str:
    """Returns the MLflow run id. `data` uploads the kept data files too. `tell` gets warnings."""
    record = _ended(open_record(folder))
    with upload_lock(record.folder, _LOCK_SECONDS):
        script = script_run(record.folder, final=True)
        uri = uri or destination(record)
        with connect(uri) as store:
            target = attach(store, record.folder, record.info, script.run_id if script else None)
            remember(record.folder, record.info)
            baseline = comparison = None
            if record.info.baseline and keys.VERDICT not in target.tags:
                cwd = record.info.cwd if os.path.isdir(record.info.cwd) else None
                try:
                    baseline = resolve(record.info.baseline, tell=tell, cwd=cwd, uri=uri, before=record.info)
                    comparison = compare_records(baseline, record)
                except ReprotrackError as error:
                    if tell:
                        tell(no_baseline(record.info.name, error))
            Mirror(target, record.info).complete(record, baseline, comparison, data=data)
            return target.run_id


def no_baseline(name: str, error: ReprotrackError) -> str:
    return f'warning: "{name}" is recorded but NOT COMPARED with its baseline: {error.message} [no-baseline]'


def expect_upload(folder: Path) -> None:
    """Counts the run among the unfinished uploads, even if the store in use is never reached."""
    if read_receipt(folder) is None:
        write_receipt(folder, Receipt(location.public_uri(location.tracking_uri())))


def unfinished_uploads(cwd: location.Folder = None) -> list[RunSummary]:
    """The runs here that have ended, and whose upload began and did not."""
    runs = [run for run in local_runs(cwd) if run.status not in ("running", "damaged")]
    return [run for run in runs if run.folder and (receipt := read_receipt(run.folder)) and not receipt.uploaded]


@contextmanager
def upload_lock(folder: Path, seconds: float) -> Iterator[None]:
    """Two uploaders of one folder would each create a run."""
    with ExitStack() as stack:
        try:
            # A read-only folder, or one without locks, can be uploaded all the same.
            if not (folder / LOCK_FILE).is_symlink():
                stack.enter_context(FileLock(folder / LOCK_FILE, timeout=seconds))
        except Timeout:
            raise ReprotrackError(
                f"another process is uploading {folder}. Try again when it has ended.", "upload-busy"
            ) from None
        except (OSError, NotImplementedError):
            pass
        yield


def _ended(record: Record) -> Record:
    info = record.info
    if info.status != "running":
        return record
    if info.host != socket.gethostname() and time.time() - last_change(record.folder) > _SILENT_SECONDS:
        return replace(record, info=replace(info, status="killed"))
    raise ReprotrackError(
        f'"{info.name}" is still running, as process {info.pid} on {info.host}. Push it when it has ended.',
        "still-running",
    )


def destination(record: Record) -> str:
    """The store of the script's own run; else the chosen one; else the one that the upload was meant for."""
    in_use = location.tracking_uri()
    if script := script_run(record.folder, final=True):
        uri = usable_uri(script.uri, script.origin, record.folder)
        if location.chosen_uri() and uri != in_use and exists(in_use):
            with swallowing(StoreError), connect(in_use) as store:
                if store.run(script.run_id):  # the same store under another address
                    return in_use
        if uri and exists(uri):
            return uri
    receipt = read_receipt(record.folder)
    meant = usable_uri(receipt.uri, receipt.origin, record.folder) if receipt and not location.chosen_uri() else None
    return meant if meant and exists(meant) else in_use

"""Audits that could not end their parent run, because they were killed or the store failed.

An audit's folder holds a receipt for as long as that run is open, and is locked for as long as the audit lives.
"""

from __future__ import annotations

import json
from pathlib import Path

from reprotrack.audit import tags
from reprotrack.audit.children import JSON_FILE, close_parent
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.publish.push import upload_lock
from reprotrack.schema.run import home
from reprotrack.store import location
from reprotrack.store.client import Store
from reprotrack.store.receipt import RECEIPT_FILE, Receipt, read_receipt, usable_uri, write_receipt
from reprotrack.store.tracking import connect


def mark_open(folder: Path, run_id: str) -> None:
    write_receipt(folder, Receipt(location.public_uri(location.tracking_uri()), run_id))


def mark_closed(folder: Path) -> None:
    with swallowing(OSError):  # closing it again does no harm
        (folder / RECEIPT_FILE).unlink()


def postponed_audits() -> list[tuple[Path, str]]:
    """Each one's folder and store, oldest first."""
    found = []
    for folder in sorted(path.parent for path in home().glob(f"audits/*/{RECEIPT_FILE}")):
        with swallowing(ReprotrackError), upload_lock(folder, 0):
            receipt = read_receipt(folder)
            if receipt and (uri := usable_uri(receipt.uri, receipt.origin, folder)):
                found.append((folder, uri))
    return found


def complete_audit(folder: Path, uri: str) -> str:
    """Ends the parent run and returns its id. Upload the jobs' runs first, so that they get their status."""
    receipt = read_receipt(folder)
    if receipt is None or not receipt.run_id:
        raise ReprotrackError(f"{folder / RECEIPT_FILE} names no run. Delete that file.", "upload-failed")
    with connect(uri) as store:
        if (parent := store.run(receipt.run_id)) and parent.info.lifecycle_stage == "active":
            _end(store, receipt.run_id, folder)
    mark_closed(folder)
    return receipt.run_id


def end_killed_audits() -> None:
    """Those of the store in use. Nobody may ever run `push` where a scheduler runs the audits."""
    for folder, uri in postponed_audits():
        if uri == location.tracking_uri() and not (folder / JSON_FILE).exists():
            complete_audit(folder, uri)


def _end(store: Store, run_id: str, folder: Path) -> None:
    try:
        body = json.loads((folder / JSON_FILE).read_bytes())
    except (OSError, ValueError):  # killed before it had written its summary
        store.end_run(run_id, "KILLED")
        store.log(run_id, tags={tags.STATUS: "inconclusive"})
        return
    close_parent(store, run_id, body, folder)
    for job in body["jobs"]:
        for receipt in map(read_receipt, map(Path, job["runs"])):
            run = store.run(receipt.run_id) if receipt and receipt.run_id else None
            if run and run.info.lifecycle_stage == "active" and tags.JOB in run.data.tags:
                store.log(run.info.run_id, tags={tags.STATUS: job["status"]})

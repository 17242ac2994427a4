"""mlflow.json in a run folder: where its copy in MLflow is. It is no part of the record, and holds no credentials."""

from __future__ import annotations

import json
import posixpath
import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema.sealed import read_limited, write_atomically
from reprotrack.store import keys, location

RECEIPT_FILE = "mlflow.json"


@dataclass(frozen=True)
class Receipt:
    uri: str  # see `location.public_uri`
    run_id: str = ""  # empty until the run was created
    experiment_id: str = ""
    uploaded: str = ""  # set once the whole record is there
    report: str = ""  # the artifact that holds the report, once there is one
    origin: str = ""  # see `origin`; `write_receipt` sets it
    judged: str = ""  # sums up the last comparison stored, so that repeating it costs nothing


def receipt_for(uri: str, run: RunSummary) -> Receipt:
    """For a run that was read from the store `uri`."""
    report = posixpath.join(run.tags.get(keys.ARTIFACTS, ""), keys.REPORT) if run.verdict else ""
    uploaded = run.tags.get(keys.UPLOADED, "")
    return Receipt(uri, run.run_id or "", run.experiment_id or "", uploaded, report)


def write_receipt(folder: Path, receipt: Receipt) -> None:
    with swallowing(OSError):  # the run's tags say the same, more slowly
        write_atomically(
            folder / RECEIPT_FILE, json.dumps({**asdict(receipt), "origin": origin(folder)}, indent=1).encode()
        )


def read_receipt(folder: Path) -> Receipt | None:
    try:
        body = json.loads(read_limited(folder / RECEIPT_FILE, 1 << 16))
        receipt = Receipt(**{field.name: body[field.name] for field in fields(Receipt) if field.name in body})
    except (ReprotrackError, ValueError, TypeError, RecursionError):
        return None
    is_text = all(isinstance(value, str) for value in vars(receipt).values())
    return receipt if is_text and re.fullmatch(r"[\w-]*", receipt.run_id) else None


def origin(folder: Path) -> str:
    """Tells a folder from any copy of it."""
    return str(folder.stat().st_ino)


def usable_uri(uri: str, noted_origin: str, folder: Path) -> str | None:
    """How to reach a store that a run folder names: as the store in use, with its credentials, if it is that one.

    A folder from somebody else must not be able to send this user's credentials to an address of its choice.
    """
    in_use = location.tracking_uri()
    if location.public_uri(in_use) == uri:
        return in_use
    return uri if noted_origin == origin(folder) else None

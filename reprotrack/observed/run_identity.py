"""What the processes of one run know it by."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from reprotrack.schema.run import RUN_FILE

_RANK_WAIT_SECONDS = 60


class RunIdentity(NamedTuple):
    """What a default folder is named after."""

    id: str
    started: float  # seconds since the epoch


def is_later_rank() -> bool:
    """The first rank on a machine makes the folder; the others find it."""
    return os.environ.get("LOCAL_RANK", "0") != "0"


def read_identity(folder: Path) -> RunIdentity:
    """A later rank waits for it, since it may be ahead of the one that makes the folder."""
    path = folder / RUN_FILE
    deadline = time.monotonic() + _RANK_WAIT_SECONDS
    while is_later_rank() and time.monotonic() < deadline and not (path.exists() and path.stat().st_size):
        time.sleep(0.05)
    body = json.loads(path.read_bytes())
    return RunIdentity(body["id"], body["started"])

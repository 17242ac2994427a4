"""Copies of installed sources as their packages shipped them, so that a trial can undo a later edit.

An edit overwrites the only copy on the machine, and a record cannot hold whole libraries. So each source is copied once
into the user's cache folder, and named for its checksum in the package's RECORD: "sha256=HASH".
"""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from reprotrack.cache import cache_folder, create_private, keep_newest
from reprotrack.errors import swallowed

MOST_COPIES = 4_000


def is_checksum(checksum: str) -> bool:
    algorithm = checksum.partition("=")[0]
    return algorithm in hashlib.algorithms_guaranteed and not algorithm.startswith("shake")


def has_checksum(content: bytes, checksum: str) -> bool:
    if not is_checksum(checksum):
        return False
    algorithm, _, expected = checksum.partition("=")
    digest = hashlib.new(algorithm, content)
    return expected in (base64.urlsafe_b64encode(digest.digest()).decode().rstrip("="), digest.hexdigest())


def keep_shipped(paths: Mapping[str, str]) -> None:
    """`paths` are by checksum. The oldest copies make room."""
    folder = _folder()
    try:
        present = set(os.listdir(folder)) if folder.is_dir() else set()
        new = {checksum: path for checksum, path in paths.items() if _name_of(checksum) not in present}
        for checksum, path in new.items():
            content = Path(path).read_bytes()
            if has_checksum(content, checksum):
                create_private(folder / _name_of(checksum), content)
        if len(present) + len(new) > MOST_COPIES:
            keep_newest(folder, "*.copy", MOST_COPIES)
    except OSError as error:
        swallowed(error)


def shipped_copy(checksum: str) -> Path | None:
    path = _folder() / _name_of(checksum)
    if os.access(path, os.R_OK) and has_checksum(path.read_bytes(), checksum):
        return path
    return None


def _folder() -> Path:
    return cache_folder() / "shipped"


def _name_of(checksum: str) -> str:
    return f"{xxh3_128_hexdigest(checksum.encode(errors='replace'))}.copy"

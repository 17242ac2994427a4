"""The folder for what reprotrack keeps between runs, outside any record. Deleting it loses no record."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "reprotrack")


def create_private(path: Path, content: bytes) -> None:
    """Whole or not at all, for its owner alone. Of several ranks that start together, the first one's file stays."""
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{os.urandom(8).hex()}.draft")
    try:
        draft.touch(mode=0o600)
        draft.write_bytes(content)
        os.link(draft, path)
    except FileExistsError:
        return
    finally:
        draft.unlink(missing_ok=True)


def keep_newest(folder: Path, pattern: str, count: int) -> None:
    """Removes the older files that match."""
    for old in sorted(folder.glob(pattern), key=os.path.getmtime)[:-count]:
        old.unlink(missing_ok=True)

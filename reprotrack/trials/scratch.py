"""The folder that takes all that trials write."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reprotrack.errors import swallowed, swallowing


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Its path has no links, since the shields compare paths."""
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="reprotrack-")))
    try:
        yield folder
    finally:
        remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """The kernel leaves folders without any permission in an overlay's layers, and scripts can too."""
    for parent, children, _ in os.walk(folder):
        for child in children:
            path = os.path.join(parent, child)
            if not os.path.islink(path):
                with swallowing(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, onerror=lambda function, path, raised: swallowed(raised[1]))

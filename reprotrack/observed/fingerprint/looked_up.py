"""Which of the files that a script asked about are inputs all the same."""

from __future__ import annotations

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

from reprotrack.errors import swallowed
from reprotrack.facts.secret_shapes import is_credential_file
from reprotrack.observed.watch.files import FileWatcher
from reprotrack.observed.watch.lookups import LookupWatcher
from reprotrack.observed.watch.snapshot import COPY_BUDGET, WHOLE_BUDGET, Snapshot, hash_method, stamp

# The script does not pay for reading these files, so their budgets are smaller than those of its inputs.
_COPIED_BYTES = 16 << 20
_HASHED_BYTES = 256 << 20
_NO_INPUTS = (".pyc", ".log", ".out", ".err", ".lock", "mlflow.db")
_RECORDS = f"{os.sep}.reprotrack{os.sep}"


class LookedUpFiles:
    """Those that the run neither opened nor changed. They have limits of their own, and take no input's place."""

    def __init__(self, lookups: LookupWatcher, files: FileWatcher) -> None:
        self._lookups = lookups
        self._files = files
        self._matched: set[tuple[str, str]] = set()  # (pattern, folder)
        self._bytes_by_method = {
            "copy": COPY_BUDGET - _COPIED_BYTES,
            "whole": WHOLE_BUDGET - _HASHED_BYTES,
            "sample": 0,
        }

    def paths(self) -> list[str]:
        self._add_globbed()
        return [path for path, status in dict(self._lookups.files).items() if self._is_input(path, status)]

    def snapshot(self, path: str) -> Snapshot | None:
        status = self._lookups.files[path]
        method = hash_method(status.st_size, self._bytes_by_method["copy"], self._bytes_by_method["whole"])
        self._bytes_by_method[method] += status.st_size
        try:
            return Snapshot(path, status, source=path.endswith(".py"), method=method)
        except OSError as error:
            swallowed(error)
            return None

    def _is_input(self, path: str, status: os.stat_result) -> bool:
        if self._files.knows(path) or path.endswith(_NO_INPUTS) or _RECORDS in path or is_credential_file(path):
            return False
        return os.path.isfile(path) and stamp(os.stat(path)) == stamp(status)

    def _add_globbed(self) -> None:
        for pattern in list(self._lookups.patterns):
            for folder, names in dict(self._files.listed).items():
                if (pattern, folder) not in self._matched:
                    self._matched.add((pattern, folder))
                    for path in _matching(pattern, folder, names):
                        self._lookups.add_if_file(path)


def _matching(pattern: str, folder: str, names: list[str]) -> Iterator[str]:
    any_depth = f"**{os.sep}"
    for name in sorted(names):
        path = os.path.join(folder, name)
        has_depth = any_depth in pattern or path.count(os.sep) == pattern.count(os.sep)
        if has_depth and not name.startswith(".") and fnmatchcase(path, pattern.replace(any_depth, "*")):
            yield path

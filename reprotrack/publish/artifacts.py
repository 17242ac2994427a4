"""Copies a record's files to its run's artifacts."""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
from pathlib import Path

from xxhash import xxh3_64

from reprotrack.publish.target import Target
from reprotrack.schema.files import LOCAL_FILES, SHARED_FILES
from reprotrack.schema.record import Record
from reprotrack.schema.run import RUN_FILE, write_run
from reprotrack.schema.sealed import open_regular
from reprotrack.schema.trace_format import TENSORS
from reprotrack.store import keys
from reprotrack.store.download import size_limit, stored_files


class Artifacts:
    def __init__(self, target: Target, *, new: bool) -> None:
        self._target = target
        self._root = target.artifact(keys.RECORD)
        self._stored = {} if new else stored_files(target.store, target.run_id, self._root)

    def send_settled(self, *, data: bool = False) -> None:
        """The files that never change once they are there, so they can go while the run trains."""
        for subfolder in (SHARED_FILES, TENSORS, *[LOCAL_FILES] * data):
            for name in self._names(subfolder):
                path = self._target.folder / name
                with open_regular(path) as file:  # refuses a link, which could publish any file of the user's
                    size = os.fstat(file.fileno()).st_size
                if self._stored.get(name) != size:
                    self._send(path, name)

    def send_all(self, record: Record, *, data: bool = False) -> str:
        """Returns a hash that changes whenever the uploaded files do."""
        revision = xxh3_64()
        with tempfile.TemporaryDirectory(prefix="reprotrack-") as scratch:
            # Traces before the facts and tensors that they refer to, in case something still writes.
            for name in sorted(self._names(""), key=lambda name: not name.startswith("trace")):
                path, is_trace = record.folder / name, name.startswith("trace")
                if name == RUN_FILE:
                    # Another machine cannot see that the process of a "running" run is gone.
                    write_run(Path(scratch), record.info)
                    path = Path(scratch, name)
                elif not any(trace.ended and trace.path == path for trace in record.traces.values()):
                    with open_regular(path) as original, open(path := Path(scratch, name), "wb") as copy:
                        shutil.copyfileobj(original, copy)
                if not is_trace:
                    revision.update(path.read_bytes())
                if not is_trace or self._stored.get(name) != path.stat().st_size:
                    self._send(path, name)
        self.send_settled(data=data)
        revision.update(repr(sorted(self._stored.items())).encode())
        return revision.hexdigest()

    def _names(self, subfolder: str) -> list[str]:
        folder = self._target.folder / subfolder
        names = (posixpath.join(subfolder, name) for name in sorted(os.listdir(folder) if folder.is_dir() else ()))
        return [name for name in names if size_limit(name) is not None]

    def _send(self, path: Path, name: str) -> None:
        self._target.store.log_file(self._target.run_id, path, posixpath.dirname(f"{self._root}/{name}"))
        self._stored[name] = path.stat().st_size

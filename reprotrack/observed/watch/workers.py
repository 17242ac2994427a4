"""How forked data-loader workers tell the recorded process which files they open."""

from __future__ import annotations

import os

_MOST_BYTES = 4 << 20


class WorkerLog:
    """An anonymous file that children append to. Linux only; elsewhere workers are spawned, and go unseen."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._identity = (0, 0)
        self._position = 0

    def open(self) -> None:
        """In the parent, before a fork."""
        if self._descriptor is None and hasattr(os, "memfd_create"):
            anonymous = os.memfd_create("reprotrack-reads")
            try:
                self._descriptor = os.open(f"/proc/self/fd/{anonymous}", os.O_RDWR | os.O_APPEND)
            finally:
                os.close(anonymous)
            status = os.fstat(self._descriptor)
            self._identity = (status.st_dev, status.st_ino)

    def _size(self) -> int | None:
        """None if the script closed our descriptor, whose number may now be a file of its own."""
        try:
            status = os.fstat(-1 if self._descriptor is None else self._descriptor)
        except OSError:
            return None
        return status.st_size if (status.st_dev, status.st_ino) == self._identity else None

    def append(self, path: str, *, written: bool) -> None:
        size = self._size()
        if self._descriptor is not None and size is not None and size < _MOST_BYTES:
            os.write(self._descriptor, (b"w" if written else b"r") + os.fsencode(path) + b"\0")

    def drain(self) -> list[tuple[str, bool]]:
        """The new entries, as (path, written)."""
        size = self._size()
        if self._descriptor is None or size is None:
            return []
        *entries, unfinished = os.pread(self._descriptor, size - self._position, self._position).split(b"\0")
        self._position = size - len(unfinished)
        return [(os.fsdecode(entry[1:]), entry[:1] == b"w") for entry in entries]

    def close(self) -> None:
        if self._descriptor is not None and self._size() is not None:
            os.close(self._descriptor)
        self._descriptor = None

"""How forked data-loader workers tell the recorded process which files they open."""

from __future__ import annotations

import os

from reprotrack.errors import swallowed

_MOST_BYTES = 4 << 20


class WorkerLog:
    """An anonymous file that children append to. Linux only; elsewhere workers are spawned, and go unseen.

    An entry is "r" or "w", a path, and a NUL.
    """

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._identity = (0, 0)  # device and inode
        self._drained_bytes = 0

    def open(self) -> None:
        """In the parent, before a fork."""
        if self._descriptor is not None or not hasattr(os, "memfd_create"):
            return
        anonymous = os.memfd_create("reprotrack-reads")
        try:
            # Opened again for O_APPEND, with which workers cannot write over each other.
            self._descriptor = os.open(f"/proc/self/fd/{anonymous}", os.O_RDWR | os.O_APPEND)
        finally:
            os.close(anonymous)
        status = os.fstat(self._descriptor)
        self._identity = (status.st_dev, status.st_ino)

    def _own_descriptor(self) -> int | None:
        """None if the script closed it, since its number may now be a file of the script's."""
        if self._descriptor is None:
            return None
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            swallowed(error)
            return None
        return self._descriptor if (status.st_dev, status.st_ino) == self._identity else None

    def append(self, path: str, *, written: bool) -> None:
        descriptor = self._own_descriptor()
        if descriptor is not None and os.fstat(descriptor).st_size < _MOST_BYTES:
            mode = b"w" if written else b"r"
            os.write(descriptor, mode + os.fsencode(path) + b"\0")

    def drain(self) -> list[tuple[str, bool]]:
        """The new entries, as (path, written)."""
        descriptor = self._own_descriptor()
        if descriptor is None:
            return []
        size = os.fstat(descriptor).st_size
        *entries, unfinished = os.pread(descriptor, size - self._drained_bytes, self._drained_bytes).split(b"\0")
        self._drained_bytes = size - len(unfinished)
        return [(os.fsdecode(entry[1:]), entry.startswith(b"w")) for entry in entries]

    def close(self) -> None:
        descriptor = self._own_descriptor()
        if descriptor is not None:
            os.close(descriptor)
        self._descriptor = None

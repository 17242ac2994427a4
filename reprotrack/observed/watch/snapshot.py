"""A file as it was when the script read it."""

from __future__ import annotations

import _thread
import os

SAMPLE_BLOCKS = 64
BLOCK_BYTES = 64 << 10


class Snapshot:
    """A small file is copied at once. A large one is hashed later, but before the script overwrites it."""

    def __init__(self, path: str, status: os.stat_result, *, source: bool, method: str) -> None:
        self.path = path
        self.size = status.st_size
        self.source = source  # it was run as code
        self.method = method  # "copy", "whole" or "sample"
        self.content: bytes | None = None
        self.digest: str | None = None
        self.problem: str | None = None
        self._stamp = _stamp(status)
        self._lock = _thread.allocate_lock()
        if method == "copy":
            with open(path, "rb") as file:
                self.content = file.read(self.size)

    def settle(self) -> None:
        """Sets `digest` or `problem` for a file that was not copied."""
        with self._lock:
            if self.method == "copy" or self.digest or self.problem:
                return
            try:
                digest = self._hash()
                if _stamp(os.stat(self.path)) == self._stamp:
                    self.digest = digest
                else:
                    self.problem = "it changed before it could be hashed"
            except OSError as error:
                self.problem = f"it could not be read again: {error.strerror}"

    def forget_lock(self) -> None:
        """After a fork, when the thread that may hold it is gone."""
        self._lock = _thread.allocate_lock()

    def _hash(self) -> str:
        from xxhash import xxh3_64

        state = xxh3_64()
        with open(self.path, "rb") as file:
            if self.method == "whole" or self.size <= SAMPLE_BLOCKS * BLOCK_BYTES:
                # Large blocks, since each read has to win the interpreter lock back from the training loop.
                while block := file.read(8 << 20):
                    state.update(block)
            else:
                for index in range(SAMPLE_BLOCKS):  # the first and the last block are among them
                    file.seek((self.size - BLOCK_BYTES) * index // (SAMPLE_BLOCKS - 1))
                    state.update(file.read(BLOCK_BYTES))
        return state.hexdigest()


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns

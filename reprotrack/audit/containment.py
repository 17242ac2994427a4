"""Ends every process that a job leaves behind."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator

import psutil

from reprotrack.errors import swallowing

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_GRACE_SECONDS = 3


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Ends the processes that were started inside the block and outlive it.

    A process group is not enough: torchrun's workers and daemons start sessions of their own. On Linux, this process
    adopts whatever is orphaned below it, so none can slip away. Elsewhere only those with a living parent are found.
    """
    earlier = set(psutil.Process().children())
    adopted_before = _adopt_orphans(True)
    try:
        yield
    finally:
        try:
            _end_descendants(earlier)
        finally:
            _adopt_orphans(adopted_before)


def _adopt_orphans(adopt: bool) -> bool:
    """Returns the earlier setting."""
    if sys.platform != "linux":
        return False
    prctl, before, zero = ctypes.CDLL(None).prctl, ctypes.c_int(), ctypes.c_ulong(0)
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), zero, zero, zero)
    prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt), zero, zero, zero)
    return bool(before.value)


def _descendants(earlier: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for child in set(psutil.Process().children()) - earlier:
        with swallowing(psutil.Error):
            found += [child, *child.children(recursive=True)]
    return found


def _end_descendants(earlier: set[psutil.Process]) -> None:
    # Later rounds catch what forked meanwhile. They are few, since a process stuck in a driver cannot be ended at all.
    for end in (psutil.Process.terminate, *[psutil.Process.kill] * 3):
        if not (processes := _descendants(earlier)):
            return
        for process in processes:
            with swallowing(psutil.Error):
                end(process)
        psutil.wait_procs(processes, timeout=_GRACE_SECONDS)

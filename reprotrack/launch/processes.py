"""Starts a command, and ends it with every process that it started.

A process group is not enough for that: torchrun's workers and daemons start sessions of their own, and outlive their
parents. So on Linux this process adopts whatever is orphaned below it while a command runs. Elsewhere only processes
with a living parent are found.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from reprotrack.errors import swallowing

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_GRACE_SECONDS = 3


@contextmanager
def running(command: Sequence[str], *, own_session: bool = True, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the command's process, started with the `options` of Popen. Leaving the block ends all that is left.

    With `own_session` the terminal's signals do not reach the command. It also tells the command's orphans from
    processes that another thread starts meanwhile, which are spared.
    """
    earlier = set(psutil.Process().children())

    def is_commands(child: psutil.Process) -> bool:
        with swallowing(ProcessLookupError):
            return child not in earlier and not (own_session and os.getsid(child.pid) == os.getsid(0))
        return False

    def roots() -> list[psutil.Process]:
        return [child for child in psutil.Process().children() if is_commands(child)]

    options.setdefault("stdin", subprocess.DEVNULL)
    with _adopting_orphans():
        process = subprocess.Popen(command, start_new_session=own_session, **options)
        try:
            yield process
        finally:
            _end_trees(roots)
            process.poll()  # before the others are collected, so that it keeps its exit code
            psutil.wait_procs([orphan for orphan in roots() if orphan.pid != process.pid], timeout=0)


def end_now(process: subprocess.Popen[bytes]) -> None:
    """Ends one of several running commands. What it has orphaned already goes when its block is left."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        _end_trees(lambda: [root])
        process.poll()


def _end_trees(roots: Callable[[], list[psutil.Process]]) -> None:
    """Asks first, then kills. Later rounds catch what forked meanwhile.

    The rounds are few, since a process that is stuck in a driver cannot be ended at all.
    """
    alive: list[psutil.Process] = []
    for end in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill, psutil.Process.kill):
        alive = _alive(_with_descendants([*roots(), *alive]))
        for process in alive:
            with swallowing(psutil.Error):
                end(process)
        if not alive:
            return
        deadline = time.monotonic() + _GRACE_SECONDS
        while _alive(alive) and time.monotonic() < deadline:
            time.sleep(0.01)


def _with_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    found = list(roots)
    for root in roots:
        with swallowing(psutil.Error):
            found += root.children(recursive=True)
    return list(dict.fromkeys(found))


def _alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with swallowing(psutil.Error):
            # A process whose main thread has ended shows as a zombie until its other threads have too.
            if process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                found.append(process)
    return found


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    before, unused = ctypes.c_int(), [ctypes.c_ulong(0)] * 3
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), *unused)
    prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), *unused)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value), *unused)

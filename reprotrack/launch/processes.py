"""Starts a command, and ends it with every process that it started.

A process group is not enough for that: torchrun's workers and daemons start sessions of their own, and outlive their
parents. So on Linux this process adopts whatever is orphaned below it while a command runs. Elsewhere only processes
with a living parent are found.

The system does not say where an adopted process came from, so `_RunningBlock` works that out by exclusion.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from reprotrack.errors import swallowed

GRACE_SECONDS = 3.0  # between asking a process to end and killing it
_KILL_ROUNDS = 3  # few, since a process that is stuck in a driver cannot be ended at all
_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37


@contextmanager
def running(command: Sequence[str], *, own_session: bool = True, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the command's process, started with the `options` of Popen. Leaving the block ends all that is left.

    Blocks may nest and overlap, in one thread or several. With `own_session` the terminal's signals do not reach the
    command, and processes that are started meanwhile by a plain Popen are spared. Without it they cannot be told from
    the command's orphans, and are ended too.
    """
    options.setdefault("stdin", subprocess.DEVNULL)
    with _BLOCKS.added(own_session) as block:
        try:
            with _BLOCKS.lock:  # or another thread could take the new process for an orphan
                block.process = subprocess.Popen(command, start_new_session=own_session, **options)
            yield block.process
        finally:
            block.end()


def end_now(process: subprocess.Popen[bytes]) -> None:
    """Ends one of several running commands. What it has orphaned already goes when its block is left."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        _end_trees(lambda: [root])
        process.poll()


class _RunningBlock:
    """One `running` block.

    Its processes are the command itself, and each child of this process that nothing else accounts for: one that is
    newer than the block, is not another command or in another command's session, and is not in our session while the
    command has its own. A child that a later block could also claim is left to that block, which ends it in turn.

    One doubt remains. A process that goes into a new session while the block is open passes for this command's daemon,
    whoever started it.
    """

    def __init__(self, own_session: bool) -> None:
        self.own_session = own_session
        self.earlier = set(psutil.Process().children(recursive=True))
        self.process: subprocess.Popen[bytes] | None = None

    def end(self) -> None:
        try:
            _end_trees(self._roots)
        finally:
            if self.process:
                self.process.poll()  # before the orphans are collected, so that it keeps its exit code
            psutil.wait_procs([child for child in self._roots() if not self._is_itself(child)], timeout=0)

    def _roots(self) -> list[psutil.Process]:
        with _BLOCKS.lock:
            return [child for child in psutil.Process().children() if _BLOCKS.owner_of(child) is self]

    def _is_itself(self, child: psutil.Process) -> bool:
        return self.process is not None and self.process.returncode is None and child.pid == self.process.pid

    def surely_started(self, child: psutil.Process) -> bool:
        if self._is_itself(child):
            return True
        return self.own_session and self.process is not None and _session_of(child.pid) == self.process.pid

    def may_have_started(self, child: psutil.Process) -> bool:
        if child in self.earlier:
            return False
        return not self.own_session or _session_of(child.pid) != _session_of(os.getpid())


class _OpenBlocks:
    """The blocks that are open in any thread, oldest first. This process adopts orphans as long as there is one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._blocks: list[_RunningBlock] = []
        self._adopted_before = False

    @contextmanager
    def added(self, own_session: bool) -> Iterator[_RunningBlock]:
        with self.lock:
            block = _RunningBlock(own_session)
            adopted = _adopt_orphans(True)
            if not self._blocks:
                self._adopted_before = adopted
            self._blocks.append(block)
        try:
            yield block
        finally:
            with self.lock:
                self._blocks.remove(block)
                if not self._blocks:
                    _adopt_orphans(self._adopted_before)

    def owner_of(self, child: psutil.Process) -> _RunningBlock | None:
        for block in self._blocks:
            if block.surely_started(child):
                return block
        for block in reversed(self._blocks):
            if block.may_have_started(child):
                return block
        return None


_BLOCKS = _OpenBlocks()


def _adopt_orphans(adopt: bool) -> bool:
    """Returns the setting as it was."""
    if sys.platform != "linux":
        return False
    prctl = ctypes.CDLL(None).prctl
    before = ctypes.c_int()
    unused = [ctypes.c_ulong(0)] * 3
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), *unused)
    prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt), *unused)
    return bool(before.value)


def _session_of(pid: int) -> int | None:
    if sys.platform == "win32":
        return None
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


def _end_trees(roots: Callable[[], list[psutil.Process]]) -> None:
    """Asks first, then kills. Each round looks again, to catch what forked meanwhile."""
    alive = _alive_trees(roots())
    try:
        _signal_and_wait(alive, psutil.Process.terminate)
    finally:  # a second Ctrl-C cuts the grace short, and still leaves nothing behind
        for _ in range(_KILL_ROUNDS):
            alive = _alive_trees([*roots(), *alive])
            if not alive:
                break
            _signal_and_wait(alive, psutil.Process.kill)


def _signal_and_wait(processes: Sequence[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        try:
            send(process)
        except psutil.NoSuchProcess:
            continue  # it ended by itself
        except psutil.Error as error:  # it belongs to another user, as under sudo
            swallowed(error)
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _alive_trees(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    found: list[psutil.Process] = []
    for root in filter(_is_alive, roots):
        if root not in found:
            found += [root, *_descendants(root)]
    return list(filter(_is_alive, dict.fromkeys(found)))


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has ended shows as a zombie until its other threads have too.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied as error:
        swallowed(error)
        return False

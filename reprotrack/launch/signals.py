"""Makes the launcher transparent to signals: the script gets each one exactly once."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator

from reprotrack.errors import swallowing

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_PR_SET_PDEATHSIG = 1

# A terminal or a scheduler signals the whole process group, script included; `kill PID` only the launcher. A handler
# cannot tell which, so it asks this process of the same group whether the signal is pending there too.
_SENTINEL = """
import os, _signal
while number := os.read(0, 1):
    os.write(1, b"y" if _signal.sigtimedwait([number[0]], 0.05) else b"n")
"""


def die_with_launcher() -> Callable[[], object] | None:
    """A `preexec_fn` by which `kill -9` of the launcher ends the script, as it would have ended plain Python."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start_sentinel() -> subprocess.Popen[bytes]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # which the child inherits
    try:
        command = [sys.executable, "-I", "-S", "-c", _SENTINEL]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def forwarding(child: subprocess.Popen[bytes]) -> Iterator[set[int]]:
    """Passes on the signals that reach only this process. Yields the set of all that came."""
    received: set[int] = set()
    sentinel = _start_sentinel() if hasattr(signal, "sigtimedwait") else None

    def reached_group(number: int) -> bool:
        if not (sentinel and sentinel.stdin and sentinel.stdout):
            return number == signal.SIGINT  # the likely case: Ctrl-C in a terminal
        with swallowing(OSError):
            sentinel.stdin.write(bytes([number]))
            return sentinel.stdout.read(1) == b"y"
        return False

    def forward(number: int, frame: object) -> None:
        received.add(number)
        if not reached_group(number):
            child.send_signal(number)

    handled = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if sentinel:
            sentinel.kill()
            sentinel.communicate()


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Makes `kill` and a closed terminal raise KeyboardInterrupt, as Ctrl-C does. `nohup` stays in force."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    changed = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in changed:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in changed:
            signal.signal(number, signal.SIG_DFL)


def exit_like(code: int) -> int:
    """Dies of the signal that the script died of. Returns the exit code otherwise."""
    if code >= 0:
        return code
    number = -code
    with swallowing(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the script's core file is the one that matters
        if number != signal.SIGKILL:  # which has no handler to reset
            signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number  # as a shell reports it, should the signal be blocked here

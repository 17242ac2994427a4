"""Runs a function in a fresh process, so that a crash or a hang is an outcome like any other.

The function reports by sending dataclasses as it goes. What it sent before it died still arrives.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from reprotrack.errors import debugging, swallowed
from reprotrack.facts.redact import redact_text
from reprotrack.launch import isolated_main
from reprotrack.launch.isolated_main import FUNCTION_FILE, MESSAGES_FILE, STOP_FILE, Channel, FunctionEnded
from reprotrack.launch.processes import end_now, running
from reprotrack.text import last_lines_of, printable

T = TypeVar("T")

POLL_SECONDS = 0.05
_OUTPUT_FILE = "output"
_PICKLE_PROTOCOL = 4  # which an older interpreter reads too


@dataclass(frozen=True)
class IsolatedCall:
    """`function` is a module's own function, or a `partial` of one.

    Both processes import its module, so that must load no framework. Under another interpreter, the module and the
    arguments can use only what is installed there.
    """

    function: Callable[[Channel], object]
    sends: tuple[type, ...]  # the classes of its messages
    env: Mapping[str, str] = field(default_factory=dict)  # added to this process's
    python: str = sys.executable
    timeout: float = 300  # seconds that `run_calls` waits


@dataclass(frozen=True)
class CallOutcome:
    messages: tuple[object, ...]
    problem: str | None  # why the function did not return

    def all(self, kind: type[T]) -> list[T]:
        return [message for message in self.messages if isinstance(message, kind)]

    def last(self, kind: type[T]) -> T | None:
        return next(reversed(self.all(kind)), None)


class RunningCall:
    """A call that `started` began."""

    def __init__(self, call: IsolatedCall, process: subprocess.Popen[bytes], folder: Path) -> None:
        self._call = call
        self._process = process
        self._folder = folder
        self._kinds = {kind.__name__: kind for kind in (*call.sends, FunctionEnded)}
        self._deadline = time.monotonic() + call.timeout
        self._bytes_received = 0
        self._ending: FunctionEnded | None = None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def is_due(self) -> bool:
        return self.exit_code is not None or time.monotonic() >= self._deadline

    def receive(self) -> Iterator[object]:
        """What was sent since the last call, without waiting. A message that Ctrl-C interrupts is given again."""
        with open(self._folder / MESSAGES_FILE, "rb") as file:
            file.seek(self._bytes_received)
            *whole_lines, _ = file.read().split(b"\n")
        for line in whole_lines:
            kind, fields = json.loads(line.decode())  # msgspec's own parser would refuse NaN
            message: object = msgspec.convert(fields, self._kinds[kind])
            if isinstance(message, FunctionEnded):
                self._ending = message
            else:
                yield message
            self._bytes_received += len(line) + 1

    def ask_to_stop(self) -> None:
        (self._folder / STOP_FILE).touch()

    def end(self) -> None:
        end_now(self._process)

    def problem(self) -> str | None:
        """Why the function did not return. For after the process has ended and its messages were received."""
        if self._ending:
            return self._ending.error and redact_text(self._ending.error)
        code = self.exit_code or 0
        problem = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended early with exit code {code}"
        last_words = " / ".join(line.strip() for line in last_lines_of(self._folder / _OUTPUT_FILE, 3))
        if last_words:
            problem += f": {redact_text(last_words)[-500:]}"
        return problem

    def outcome(self) -> CallOutcome:
        """Ends the process if it still runs."""
        timed_out = self.exit_code is None
        self.end()
        messages = tuple(self.receive())
        if timed_out and not self._ending:
            return CallOutcome(messages, f"gave no answer within {self._call.timeout:g} s")
        return CallOutcome(messages, self.problem())


@contextmanager
def started(call: IsolatedCall) -> Iterator[RunningCall]:
    """Leaving the block ends the process and whatever it started."""
    with tempfile.TemporaryDirectory(prefix="reprotrack-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / FUNCTION_FILE).write_bytes(pickle.dumps(call.function, _PICKLE_PROTOCOL))
        (folder / MESSAGES_FILE).touch()
        command = [call.python, isolated_main.__file__, scratch, str(sys.modules["reprotrack"].__file__)]
        # In our session, so that Ctrl-Z and a closed terminal reach it as they reach us.
        with (
            open(folder / _OUTPUT_FILE, "wb") as output,
            running(command, own_session=False, env={**os.environ, **call.env}, stdout=output, stderr=output) as child,
        ):
            try:
                yield RunningCall(call, child, folder)
            finally:
                if debugging():  # the errors that it swallowed are in its output
                    for line in last_lines_of(output.name, 200):
                        print(printable(redact_text(line)), file=sys.stderr)


def run_calls(calls: Sequence[IsolatedCall], *, at_once: int = 1) -> list[CallOutcome]:
    outcomes: dict[int, CallOutcome] = {}
    waiting = deque(enumerate(calls))
    under_way: dict[int, RunningCall] = {}
    with ExitStack() as blocks:
        while waiting or under_way:
            while waiting and len(under_way) < at_once:
                number, call = waiting.popleft()
                try:
                    under_way[number] = blocks.enter_context(started(call))
                except OSError as error:
                    swallowed(error)
                    outcomes[number] = CallOutcome((), f"could not start {call.python}: {error.strerror}")
            time.sleep(POLL_SECONDS)
            for number in list(under_way):
                if under_way[number].is_due:
                    outcomes[number] = under_way.pop(number).outcome()
    return [outcomes[number] for number in range(len(calls))]


def run_call(call: IsolatedCall) -> CallOutcome:
    return run_calls([call])[0]

"""Runs a function in a fresh process, so that a crash or a hang is an answer like any other."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from reprotrack.checks import child_main
from reprotrack.errors import swallowing
from reprotrack.facts.redact import redact_text

Message = dict[str, Any]

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Call:
    target: str  # "module:function"; the function takes a Channel and `arguments`
    arguments: Mapping[str, object] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)  # added to this process's
    python: str = sys.executable
    timeout: float = 300


@dataclass(frozen=True)
class Answer:
    messages: tuple[Message, ...]
    problem: str | None  # why the function did not return

    def get(self, key: str, default: Any = None) -> Any:
        """The last value sent under `key`."""
        return next(reversed(self.all(key)), default)

    def all(self, key: str) -> list[Any]:
        return [message[key] for message in self.messages if key in message]


class Child:
    """Leaving the `with` block ends the process and whatever it started."""

    def __init__(self, call: Call) -> None:
        self.finished = False
        self._error: str | None = None
        self._read = 0
        self._scratch = tempfile.TemporaryDirectory(prefix="reprotrack-", ignore_cleanup_errors=True)
        self._folder = Path(self._scratch.name)
        request = {"target": call.target, "arguments": dict(call.arguments)}
        (self._folder / child_main.REQUEST).write_text(json.dumps(request), encoding="utf-8")
        (self._folder / child_main.MESSAGES).touch()
        with open(self._folder / "output", "wb") as output:
            self._process = subprocess.Popen(
                [call.python, child_main.__file__, str(self._folder)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **call.env},
            )

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._scratch.cleanup()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def receive(self) -> Iterator[Message]:
        """What was sent since the last call, without waiting. A message that Ctrl-C interrupts is given again."""
        with open(self._folder / child_main.MESSAGES, "rb") as file:
            file.seek(self._read)
            *whole_lines, _ = file.read().split(b"\n")
        for line in whole_lines:
            message = json.loads(line)
            self.finished |= "finished" in message
            self._error = message.get("error", self._error)
            yield message
            self._read += len(line) + 1

    def ask_to_stop(self) -> None:
        (self._folder / child_main.STOP).touch()

    def kill(self) -> None:
        if self.exit_code is not None:
            return
        with swallowing(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with swallowing(psutil.Error):
                    process.kill()
        self._process.kill()
        with swallowing(subprocess.TimeoutExpired):  # a process inside a hung driver cannot die
            self._process.wait(10)

    def problem(self) -> str | None:
        """Why the function did not return. For after the process has ended and its messages were received."""
        if self.finished:
            return None
        if self._error:
            return redact_text(self._error)
        code = self.exit_code or 0
        ending = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended early with exit code {code}"
        return redact_text(f"{ending}: {said}" if (said := self._last_words()) else ending)

    def _last_words(self) -> str:
        with open(self._folder / "output", "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        return " / ".join(lines[-3:])[-500:]


def run_calls(calls: Sequence[Call], *, at_once: int = 1) -> list[Answer]:
    answers: dict[int, Answer] = {}
    waiting = list(enumerate(calls))
    running: dict[int, tuple[Child, float]] = {}
    with contextlib.ExitStack() as children:
        while waiting or running:
            while waiting and len(running) < at_once:
                number, call = waiting.pop(0)
                try:
                    running[number] = children.enter_context(Child(call)), time.monotonic() + call.timeout
                except OSError as error:
                    answers[number] = Answer((), f"could not start {call.python}: {error.strerror}")
            time.sleep(POLL_SECONDS)
            for number, (child, deadline) in list(running.items()):
                late = child.exit_code is None
                if late and time.monotonic() < deadline:
                    continue
                child.kill()
                messages = tuple(child.receive())
                hung = f"gave no answer within {calls[number].timeout:g} s"
                answers[number] = Answer(messages, hung if late and not child.finished else child.problem())
                del running[number]
    return [answers[number] for number in range(len(calls))]

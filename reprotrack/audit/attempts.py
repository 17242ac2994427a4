"""Runs a job's command once, in a fresh process, and leaves none behind."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from reprotrack.audit.invocation import Invocation
from reprotrack.audit.suite import Job
from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import learn_secret, redact_command, redact_text, variable_placeholder
from reprotrack.facts.secret_shapes import is_secret
from reprotrack.launch.processes import running
from reprotrack.launch.recorded_command import Launch, check_command, unobserved
from reprotrack.observed.plan import Plan
from reprotrack.schema.run import default_folder, new_run_id
from reprotrack.schema.sealed import write_atomically
from reprotrack.text import last_lines_of

LOG_BYTES = 4 << 20
_TAIL_LINES, _TAIL_WIDTH = 12, 300


@dataclass(frozen=True)
class Attempt:
    code: int | None  # negative for a signal; None if it timed out or could not start
    problem: str | None  # None for exit code 0
    timed_out: bool = False
    folder: Path | None = None  # of its record


def attempt(job: Job, call: Invocation, name: str, log: Path) -> Attempt:
    """Records the command under `name`, unless it is a check."""
    if not call.cwd.is_dir():
        return Attempt(None, f"could not start: its folder {call.cwd} does not exist")
    _learn_secrets(call)
    try:
        with logged(log) as output:
            return _unrecorded(job, call, output) if call.check else _recorded(job, call, name, output)
    except (ReprotrackError, OSError) as error:
        return Attempt(None, redact_text(f"could not start: {getattr(error, 'message', error)}".rstrip(".")))


def _learn_secrets(call: Invocation) -> None:
    """The job's own variables and arguments are not this process's, yet its output may repeat them."""
    redact_command(call.argv)
    for name, value in call.env.items():
        if os.environ.get(name) != value and is_secret(name, value, variable=True):
            learn_secret(value, variable_placeholder(name))


def _recorded(job: Job, call: Invocation, name: str, output: BinaryIO) -> Attempt:
    # Beside the audit's other runs, not in the job's own folder.
    folder = default_folder(new_run_id(), time.time(), os.getcwd())
    plan = Plan(out=str(folder), name=name, level=job.level, keep_bytes=job.keep)
    launch = Launch(call.argv, plan, env=call.env, cwd=call.cwd)
    info = launch.run_contained(output, job.timeout)
    if (info.error or "").startswith("timed out"):
        return _timed_out(job, launch.folder)
    return Attempt(info.exit_code, _problem(info.exit_code or 0), folder=launch.folder)


def _unrecorded(job: Job, call: Invocation, output: BinaryIO) -> Attempt:
    check_command(call.argv, call.env, str(call.cwd))
    with running(call.argv, env=unobserved(call.env), cwd=call.cwd, stdout=output, stderr=output) as child:
        try:
            code = child.wait(job.timeout)
        except subprocess.TimeoutExpired:
            return _timed_out(job, None)
    return Attempt(code, _problem(code))


def _timed_out(job: Job, folder: Path | None) -> Attempt:
    return Attempt(None, f"timed out after {job.timeout:g} s, and its processes were ended", True, folder)


def _problem(code: int) -> str | None:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}" if code else None


@contextmanager
def logged(log: Path) -> Iterator[BinaryIO]:
    """What the command printed, of which the end is kept, with secrets removed."""
    with open(log, "w+b", opener=lambda path, flags: os.open(path, flags | os.O_APPEND, 0o600)) as file:
        try:
            yield file
        finally:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - LOG_BYTES))
            if size > LOG_BYTES:
                file.readline(4096)  # a cut line could start inside a secret, where nothing would recognise it
            text = redact_text(file.read().decode(errors="replace"))
            write_atomically(log, (b"(the start is left out)\n" if size > LOG_BYTES else b"") + text.encode())


def last_lines(log: Path) -> str:
    if not log.exists():
        return ""
    return "\n".join(line[:_TAIL_WIDTH] for line in last_lines_of(log, _TAIL_LINES))

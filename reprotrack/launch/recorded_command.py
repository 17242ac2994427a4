"""Runs any command with every Python process in it observed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import xxhash

from reprotrack.errors import ReprotrackError
from reprotrack.launch.processes import end_now, running
from reprotrack.launch.signals import die_with_launcher, forwarding
from reprotrack.observed import boot, observer
from reprotrack.observed.messages import describe, say
from reprotrack.observed.plan import Plan
from reprotrack.observed.run_folder import begin_run, end_run
from reprotrack.schema.run import RunInfo, Status

BOOT = str(Path(boot.__file__).parent)


def unobserved(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` as it was before any launch."""
    ours = (observer.FOLDER, observer.PLAN, observer.RERUN, observer.XXHASH, observer.LINEAGE, observer.SESSION)
    plain = {name: value for name, value in environ.items() if name not in ours}
    paths = plain.get("PYTHONPATH", "").split(os.pathsep)
    if BOOT in paths:
        plain["PYTHONPATH"] = os.pathsep.join(path for path in paths if path != BOOT)
        if not plain["PYTHONPATH"]:
            del plain["PYTHONPATH"]
    return plain


def check_command(command: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
    program = command[0] if command else ""
    if not shutil.which(os.path.join(cwd, program) if os.path.dirname(program) else program, path=env.get("PATH")):
        hint = f"Write `python {program}`" if program.endswith(".py") else "Check its name, its permissions and PATH"
        raise ReprotrackError(f'cannot run "{program}": there is no such program. {hint}.', "cannot-run")


def _status(code: int, signals: set[int]) -> tuple[Status, str | None]:
    if code == -signal.SIGINT or (code >= 0 and signals & {signal.SIGINT, signal.SIGTERM}):
        return "interrupted", None
    if code < 0:
        return "killed", signal.strsignal(-code)
    return "failed" if code else "finished", None


class Launch:
    """Raises ReprotrackError for a bad command or a folder in use, and OSError if the folder cannot be written."""

    def __init__(
        self,
        command: Sequence[str],
        plan: Plan,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        self._command, self._plan = list(command), plan
        self._env = unobserved(os.environ if env is None else env)
        self._cwd = os.path.abspath(cwd or os.getcwd())
        check_command(self._command, self._env, self._cwd)
        self.folder, self.info = begin_run(plan, "run", self._command, self._cwd)

    def run_in_our_place(self) -> RunInfo:
        """The command gets this process's terminal, signals and open files, as if the user had started it."""
        with self._starting():
            child = subprocess.Popen(
                self._command, env=self._observed_env(), cwd=self._cwd, close_fds=False, preexec_fn=die_with_launcher()
            )
        try:
            with forwarding(child) as signals:
                code = child.wait()
        except BaseException:
            end_now(child)
            self._end("interrupted", child.returncode, None)
            raise
        status, cause = _status(code, signals)
        return self._end(status, code, cause)

    def run_contained(self, output: IO[bytes], timeout: float | None = None) -> RunInfo:
        """Every process of the command is ended when it exits, times out or this one is interrupted."""
        options: dict[str, Any] = {"env": self._observed_env(), "cwd": self._cwd, "stdout": output, "stderr": output}
        child = None
        try:
            with contextlib.ExitStack() as stack:
                with self._starting():
                    child = stack.enter_context(running(self._command, preexec_fn=die_with_launcher(), **options))
                code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            return self._end("killed", child.returncode if child else None, f"timed out after {timeout:g} s")
        except BaseException:
            if child:
                self._end("interrupted", child.returncode, None)
            raise
        status, cause = _status(code, set())
        return self._end(status, code, cause)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._end("failed", None, describe(error))
            problem = f'cannot run "{self._command[0]}": {error.strerror}. A script needs a #! line, or `python` first.'
            raise ReprotrackError(problem, "cannot-run") from None

    def _observed_env(self) -> dict[str, str]:
        plan = self._plan
        added = {
            "PYTHONPATH": os.pathsep.join(filter(None, (BOOT, self._env.get("PYTHONPATH")))),
            observer.FOLDER: str(self.folder),
            observer.PLAN: json.dumps(vars(replace(plan, name=None, baseline=None, tags={}))),
            observer.XXHASH: str(Path(xxhash.__file__).parents[1]),
        }
        if plan.extension or plan.only_block is not None or plan.stop_after is not None:
            added[observer.RERUN] = "1"
        return {**self._env, **added}

    def _end(self, status: Status, code: int | None, error: str | None) -> RunInfo:
        try:
            self.info = end_run(self.folder, self.info, status, code, error)
        except OSError as problem:
            say(f"WARNING: the record in {self.folder} could not be finished: {describe(problem)} [not-recording]")
            self.info = replace(self.info, status="killed", exit_code=code, error=describe(problem))
        return self.info

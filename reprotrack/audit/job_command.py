"""What a job really runs: its words, variables and folder."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reprotrack.audit.suite import Job

_CHECK_COMMANDS = ("doctor", "soak", "ops")
_LITERAL_QUOTES = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")  # with nothing inside that a shell would expand
_SHELL_SYNTAX = re.compile(r"""[|&;<>()$`\\"'*?\[\]{}~#!\n]""")
_SHELL_BUILTINS = ("exec", "time", "command", "eval", "exit", "cd", "export", "source", ".", ":", "ulimit", "set")
_COMMAND_SEPARATOR = re.compile(r"[;|\n]|&&")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
_VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


@dataclass(frozen=True)
class JobCommand:
    argv: tuple[str, ...]
    env: dict[str, str]  # the whole environment
    cwd: Path
    is_check: bool  # it is not recorded, and its exit code is its verdict
    notes: tuple[str, ...] = ()


def job_command(job: Job, suite_folder: Path, environ: Mapping[str, str]) -> JobCommand:
    """Uses a shell only where it must, since `explain` cannot change the arguments and variables in a shell line."""
    env = _environment(job, environ)
    if isinstance(job.command, str) and _needs_shell(job.command):
        line = " ".join([job.command, *map(shlex.quote, job.overrides)])
        argv = [*_shell(env), line]
        words = [word.strip("'\"") for word in line.split()]  # good enough to find a script or a check
    else:
        assigned, words = _split(job.command)
        env |= assigned
        words = _without_reprotrack_run(words)
        argv = [*_program(words[0], env), *words[1:], *job.overrides]

    cwd = Path(os.path.realpath(suite_folder / os.path.expanduser(_expand(job.cwd or ".", env))))
    notes = []
    script = _script(words)
    if job.cwd is None and script and os.path.exists(script) and not os.path.exists(suite_folder / script):
        cwd = Path.cwd()
        notes.append(
            f"It ran in the current folder, since {script} is not beside the suite. Set `cwd:` to fix the folder."
        )
    return JobCommand(tuple(argv), env | {"PWD": str(cwd)}, cwd, _is_check(job, words), tuple(notes))


def _environment(job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    inherited = {**environ, "PATH": _with_our_python(environ.get("PATH") or os.defpath)}
    env = dict(inherited)
    for name, value in job.env.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = _expand(value, inherited)
    return env


def _with_our_python(path: str) -> str:
    """Under cron, the environment that holds reprotrack is not on PATH. Where it is, the user's order stands."""
    ours = os.path.dirname(sys.executable)
    if ours in path.split(os.pathsep):
        return path
    return ours + os.pathsep + path


def _expand(text: str, environ: Mapping[str, str]) -> str:
    def value_of(variable: re.Match[str]) -> str:
        if variable[0] == "$$":
            return "$"
        return environ.get(variable[1] or variable[2], "")

    return _VARIABLE.sub(value_of, text)


def _needs_shell(line: str) -> bool:
    if _SHELL_SYNTAX.search(_LITERAL_QUOTES.sub("", line)):
        return True
    return shlex.split(line)[0] in _SHELL_BUILTINS


def _split(command: str | tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """The variables that a line sets before its program, as in `A=1 python train.py`, and the other words."""
    if not isinstance(command, str):
        return {}, list(command)
    assigned = {}
    words = shlex.split(command)
    while len(words) > 1 and _ASSIGNMENT.match(words[0]):
        name, _, value = words.pop(0).partition("=")
        assigned[name] = value
    return assigned, words


def _without_reprotrack_run(words: list[str]) -> list[str]:
    """The audit records the command itself."""
    if _reprotrack_command(words) == "run" and "--" in words[:-1]:
        return words[words.index("--") + 1 :]
    return words


def _reprotrack_command(words: list[str]) -> str | None:
    """Such as "soak" for `reprotrack soak` or `python -m reprotrack soak`."""
    if words[1:2] == ["-m"]:
        words = words[2:]
    if len(words) > 1 and Path(words[0]).stem == "reprotrack":
        return words[1]
    return None


def _is_check(job: Job, words: list[str]) -> bool:
    if job.check is not None:
        return job.check
    if isinstance(job.command, str) and _COMMAND_SEPARATOR.search(_LITERAL_QUOTES.sub("", job.command)):
        return False  # `reprotrack doctor && python train.py` trains, so its numbers must be judged
    return _reprotrack_command(words) in _CHECK_COMMANDS


def _shell(env: Mapping[str, str]) -> list[str]:
    """With bash, a failure anywhere in a pipe or a list of lines fails the job."""
    if os.name == "nt":
        return [env.get("COMSPEC", "cmd.exe"), "/c"]
    if bash := shutil.which("bash", path=env.get("PATH")):
        return [bash, "-eo", "pipefail", "-c"]
    return ["/bin/sh", "-ec"]


def _program(name: str, env: Mapping[str, str]) -> list[str]:
    stand_ins = {"python": [sys.executable], "reprotrack": [sys.executable, "-m", "reprotrack"]}
    if name in stand_ins and not shutil.which(name, path=env.get("PATH")):
        return stand_ins[name]
    return [name]


def _script(words: Sequence[str]) -> str | None:
    return next((word for word in words if word.endswith((".py", ".sh")) and "=" not in word), None)

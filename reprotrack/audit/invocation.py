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

CHECKS = ("doctor", "soak", "ops")

_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
_SHELL_SYNTAX = re.compile(r"""[|&;<>()$`\\"'*?\[\]{}~#!\n]""")
_SHELL_WORDS = ("exec", "time", "command", "eval", "exit", "cd", "export", "source", ".", ":", "ulimit", "set")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


@dataclass(frozen=True)
class Invocation:
    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: Path
    check: bool
    notes: tuple[str, ...] = ()


def invocation(job: Job, suite_folder: Path, environ: Mapping[str, str]) -> Invocation:
    env = _environment(job, environ)
    words = _plain_words(job.command)
    if words is None:
        line = " ".join([str(job.command), *map(shlex.quote, job.overrides)])
        argv = [*_shell(env), line]
        words = [word.strip("'\"") for word in line.split()]
    else:
        while isinstance(job.command, str) and len(words) > 1 and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            env[assignment[1]] = assignment[2]
            del words[0]
        if _subcommand(words) == "run" and "--" in words[:-1]:  # the audit records the command itself
            words = words[words.index("--") + 1 :]
        argv = [*_program(words[0], env), *words[1:], *job.overrides]

    check = _subcommand(words) in CHECKS and _is_one_command(job.command) if job.check is None else job.check
    script = _script(words)
    if job.cwd is None and script and not os.path.exists(suite_folder / script) and os.path.exists(script):
        note = f"It ran in the current folder, since {script} is not beside the suite. Set `cwd:` to fix the folder."
        return Invocation(tuple(argv), _with_pwd(env, Path.cwd()), Path.cwd(), check, (note,))
    cwd = Path(os.path.realpath(suite_folder / os.path.expanduser(_expand(job.cwd or ".", env))))
    return Invocation(tuple(argv), _with_pwd(env, cwd), cwd, check)


def _environment(job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    base = dict(environ)
    # Under cron the environment that holds reprotrack is not on PATH. Where it is, the user's order stands.
    own, path = os.path.dirname(sys.executable), base.get("PATH") or os.defpath
    base["PATH"] = path if own in path.split(os.pathsep) else own + os.pathsep + path
    env = dict(base)
    for name, value in job.env.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = _expand(value, base)
    return env


def _with_pwd(env: dict[str, str], cwd: Path) -> dict[str, str]:
    return {**env, "PWD": str(cwd)}


def _expand(value: str, environ: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: "$" if match[0] == "$$" else environ.get(match[1] or match[2], ""), value)


def _plain_words(command: str | tuple[str, ...]) -> list[str] | None:
    """None where it takes a shell. Without one, `explain` can change the command's arguments and variables."""
    if not isinstance(command, str):
        return list(command)
    if _SHELL_SYNTAX.search(_QUOTED.sub("", command)):
        return None
    words = shlex.split(command)
    return None if words[0] in _SHELL_WORDS else words


def _subcommand(words: Sequence[str]) -> str | None:
    """Of a command that is reprotrack's own."""
    words = words[2:] if list(words[1:2]) == ["-m"] else words
    return words[1] if len(words) > 1 and Path(words[0]).stem == "reprotrack" else None


def _is_one_command(command: str | tuple[str, ...]) -> bool:
    """`reprotrack doctor && python train.py` trains, so its numbers must be judged."""
    return not isinstance(command, str) or not re.search(r"[;|\n]|&&", _QUOTED.sub("", command))


def _shell(env: Mapping[str, str]) -> list[str]:
    """With bash, a failure anywhere in a pipe or a list of lines fails the job."""
    if os.name == "nt":
        return [env.get("COMSPEC", "cmd.exe"), "/c"]
    bash = shutil.which("bash", path=env.get("PATH"))
    return [bash, "-eo", "pipefail", "-c"] if bash else ["/bin/sh", "-ec"]


def _program(name: str, env: Mapping[str, str]) -> list[str]:
    stand_ins = {"python": [sys.executable], "reprotrack": [sys.executable, "-m", "reprotrack"]}
    return stand_ins[name] if name in stand_ins and not shutil.which(name, path=env.get("PATH")) else [name]


def _script(words: Sequence[str]) -> str | None:
    return next((word for word in words if word.endswith((".py", ".sh")) and "=" not in word), None)

"""A suite file, as a list of jobs with every default and matrix filled in."""

from __future__ import annotations

import itertools
import math
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from reprotrack.audit import suite_values as values
from reprotrack.audit.located_yaml import Mistake, Node, read_yaml
from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_command, redact_text
from reprotrack.numerics.difference import Tolerance
from reprotrack.schema.run import DEFAULT_KEEP_BYTES, LEVELS

MAX_JOBS = 10_000
MAX_REPEATS = 100
MAX_NAME = 500
MAX_SETTINGS = 1000  # overrides and variables of one job
DEFAULT_TIMEOUT = 6 * 3600.0
DEFAULT_APP = "python train.py"


@dataclass(frozen=True)
class Job:
    name: str
    command: str | tuple[str, ...]
    overrides: tuple[str, ...] = ()
    env: dict[str, str | None] = field(default_factory=dict)
    cwd: str | None = None  # as written: relative to the suite's folder
    timeout: float | None = DEFAULT_TIMEOUT
    repeats: int = 1
    tolerance: Tolerance | None = None
    level: str = "default"
    keep: int = DEFAULT_KEEP_BYTES
    explain: bool = True
    check: bool | None = None  # judged by its exit code alone; None leaves it to the command


@dataclass(frozen=True)
class Launcher:
    name: str
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Suite:
    name: str
    path: Path
    jobs: tuple[Job, ...]
    launcher: Launcher | None = None

    def only(self, patterns: Sequence[str]) -> Suite:
        """The jobs with these names. A matrix's name, or a pattern with `*`, selects several."""
        chosen: set[str] = set()
        for pattern in patterns:
            wildcard = pattern.replace("[", "[[]")
            names = {
                job.name
                for job in self.jobs
                if fnmatchcase(job.name, wildcard) or fnmatchcase(job.name, f"{wildcard}[[]*]")
            }
            if not names:
                hint = values.suggestion(pattern, [job.name for job in self.jobs]) or " --list shows its jobs."
                raise ReprotrackError(f'{self.path} has no job "{pattern}".{hint}', "unknown-job")
            chosen |= names
        return replace(self, jobs=tuple(job for job in self.jobs if job.name in chosen)) if patterns else self


# A job's settings. At the top of the file, each is the default of every job.
_SETTINGS: dict[str, Callable[[Node, str], Any]] = {
    "command": values.command,
    "overrides": values.overrides,
    "matrix": values.matrix,
    "env": values.variables,
    "cwd": values.text,
    "timeout": values.duration,
    "repeats": lambda node, key: values.whole_number(node, key, 1, MAX_REPEATS),
    "tolerance": values.tolerance,
    "level": lambda node, key: values.choice(node, key, LEVELS),
    "keep": values.size,
    "explain": values.switch,
    "check": values.switch,
}


def is_suite_file(suite: str) -> bool:
    """For an option that takes a suite's name or its file."""
    return suite.lower().endswith((".yaml", ".yml"))


def read_suite(path: str | os.PathLike[str]) -> Suite:
    try:
        return _suite(read_yaml(Path(path)), Path(os.path.abspath(path)))
    except Mistake as mistake:
        raise mistake.located(Path(path)) from None


def suite_json(suite: Suite) -> dict[str, Any]:
    def row(job: Job) -> dict[str, Any]:
        line = redact_text(job.command) if isinstance(job.command, str) else shlex.join(redact_command(job.command))
        limits = job.tolerance and {"ulp": job.tolerance.ulp, "atol": job.tolerance.atol, "rtol": job.tolerance.rtol}
        return {
            "name": job.name,
            "command": " ".join([line, *map(shlex.quote, redact_command(job.overrides))]),
            "repeats": job.repeats,
            "timeout": job.timeout,
            "tolerance": limits,
        }

    return {"suite": suite.name, "launcher": suite.launcher and suite.launcher.name, "jobs": list(map(row, suite.jobs))}


def _suite(root: Node, path: Path) -> Suite:
    example = "Start with: jobs: [{name: train, command: python train.py}]"
    if not isinstance(root.value, dict):
        raise Mistake(root.line, f'a suite is a mapping with the key "jobs". {example}')
    top = values.fields(root, "a suite", ("name", "jobs", "launcher", *_SETTINGS))
    listed = top.get("jobs", Node(None, root.line))
    if not listed.value:
        raise Mistake(listed.key_line or listed.line, f"the suite has no jobs, so it would check nothing. {example}")
    if not isinstance(listed.value, list):
        raise values.wrong(listed, "jobs", 'a list, with "- " before each job')

    defaults = _settings(top)
    jobs: list[Job] = []
    lines: dict[str, int] = {}
    for node in listed.value:
        for job in _jobs(node, defaults, MAX_JOBS - len(jobs)):
            if job.name in lines:
                problem = f'there is already a job "{job.name}" on line {lines[job.name]}. Each needs its own name.'
                raise Mistake(node.line, problem)
            lines[job.name] = node.line
            jobs.append(job)
    name = _name(top["name"]) if "name" in top else path.stem
    return Suite(name, path, tuple(jobs), _launcher(top["launcher"]) if "launcher" in top else None)


def _settings(given: dict[str, Node]) -> dict[str, Any]:
    return {key: _SETTINGS[key](node, key) for key, node in given.items() if key in _SETTINGS}


def _name(node: Node) -> str:
    name = values.word(node, "name").strip()
    if len(name) > MAX_NAME or "\n" in name:
        raise values.wrong(node, "name", f"one line of at most {MAX_NAME} characters")
    return name


def _jobs(node: Node, defaults: dict[str, Any], room: int) -> list[Job]:
    given = values.fields(node, "a job", ("name", *_SETTINGS))
    if "name" not in given:
        raise Mistake(node.line, 'this job has no "name". Give it one: its baseline is kept under that name.')
    name, own = _name(given["name"]), _settings(given)
    settings = {**defaults, **own}
    settings["env"] = {**defaults.get("env", {}), **own.get("env", {})}
    shared = (*defaults.get("overrides", ()), *own.get("overrides", ()))
    axes = settings.pop("matrix", [])
    if "command" not in settings and not shared and not axes:
        raise Mistake(node.line, f'the job "{name}" has no "command". Give it one, or overrides for train.py.')
    if len(shared) + len(settings["env"]) > MAX_SETTINGS:
        problem = f'"{name}" has more than {MAX_SETTINGS:,} overrides and variables. Move them to a config file.'
        raise Mistake(node.line, problem, "suite-too-large")
    if math.prod(map(len, axes)) > room:
        problem = f'with "{name}" the suite has more than {MAX_JOBS:,} jobs. Shrink the matrix, or split the suite.'
        raise Mistake(node.line, problem, "suite-too-large")

    jobs = []
    for point in itertools.product(*axes):
        if sum(map(len, point)) > MAX_NAME:
            problem = (
                f'a point of the matrix of "{name}" has over {MAX_NAME} characters. Move fixed values to overrides.'
            )
            raise Mistake(node.line, problem, "suite-too-large")
        full_name = f"{name}[{','.join(map(redact_text, point))}]" if point else name
        jobs.append(Job(full_name, **{"command": DEFAULT_APP, **settings, "overrides": (*shared, *point)}))
    return jobs


def _launcher(node: Node) -> Launcher | None:
    if not isinstance(node.value, dict):
        return Launcher(values.text(node, "launcher")) if node.value else None
    options = dict(node.value)
    if "name" not in options:
        raise Mistake(node.line, 'the launcher has no "name". Write launcher: {name: joblib, n_jobs: 4}.')
    name = values.text(options.pop("name"), "the launcher's name")
    return Launcher(name, tuple(values.override(f"hydra.launcher.{key}", item) for key, item in options.items()))

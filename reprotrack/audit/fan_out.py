"""Hands a suite's jobs to one of Hydra's launchers.

This module is also the Hydra app, run in a process of its own with a multirun job for each job of the suite. A worker
only starts the job's command in yet another process, so nothing leaks from job to job. Results come back as files.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from reprotrack.audit.attempts import last_lines, logged
from reprotrack.audit.job import run_job
from reprotrack.audit.order import Order
from reprotrack.audit.suite import Launcher, Suite, read_suite
from reprotrack.audit.suite_values import suggestion
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.launch.processes import running
from reprotrack.report.plain import jsonable
from reprotrack.results.audit import JobResult
from reprotrack.schema.sealed import read_sealed, write_atomically, write_sealed

_FOLDER = "launcher"
_POLL_SECONDS = 0.2
_PACKAGES = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "ray": "ray", "rq": "rq"}
# Their workers are children of the audit. joblib caps the threads of each, which would change the jobs' bits.
_LOCAL = ("basic", "joblib")


@dataclass(frozen=True)
class _Batch:
    order: Order
    jobs: tuple[str, ...]
    launcher: str


def _overrides(launcher: Launcher) -> list[str]:
    return [f"hydra/launcher={launcher.name}", *launcher.overrides]


def check_launcher(launcher: Launcher) -> None:
    """Finds a missing plugin or a misspelt option before any job runs."""
    from hydra import compose, initialize
    from hydra.errors import HydraException, MissingConfigException

    try:
        with initialize(version_base="1.3", config_path=None):
            compose(overrides=_overrides(launcher), return_hydra_config=True)
    except MissingConfigException as error:
        package = _PACKAGES.get(launcher.name)
        advice = f" Run `pip install hydra-{package}-launcher`." if package else ""
        advice = advice or suggestion(launcher.name, [*_PACKAGES, *(error.options or ())]) or " Install its plugin."
        raise ReprotrackError(f'Hydra has no launcher "{launcher.name}" here.{advice}', "bad-launcher") from None
    except HydraException as error:
        problem = redact_text(str(error).partition("\n")[0].rstrip("."))
        raise ReprotrackError(
            f'the launcher "{launcher.name}" refuses its options: {problem}. See its documentation.', "bad-launcher"
        ) from None


def fan_out(
    suite: Suite, launcher: Launcher, order: Order, environ: Mapping[str, str]
) -> Generator[JobResult, None, None]:
    """Yields each job's result as it arrives."""
    folder = Path(order.folder, _FOLDER)
    folder.mkdir()
    write_sealed(folder / "batch.json", _Batch(order, tuple(job.name for job in suite.jobs), launcher.name))
    command = [sys.executable, "-m", __name__, str(folder), "--multirun", f"+number=range({len(suite.jobs)})"]
    command += [
        *_overrides(launcher),
        "hydra.sweep.dir=${results:}",
        "hydra.output_subdir=null",
        "hydra.job.name=audit",
    ]
    waiting = dict(enumerate(suite.jobs))
    with (
        logged(folder / "launcher.log") as log,
        running(command, own_session=False, env=environ, stdout=log, stderr=log) as child,
    ):
        while child.returncode is None:
            with swallowing(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            present = set(os.listdir(folder))
            for number in [number for number in waiting if f"{number}.json" in present]:
                del waiting[number]
                yield msgspec.json.decode((folder / f"{number}.json").read_bytes(), type=JobResult)
    problem = last_lines(folder / "launcher.log").rpartition("\n")[2]
    for job in waiting.values():
        summary = f"the launcher {launcher.name} ended without a result for it"
        yield JobResult(job.name, "not_run", summary, log=str(folder / "launcher.log"), output=problem)


@dataclass(frozen=True)
class _Task:
    """Pickled to the workers."""

    folder: Path
    cwd: str
    environ: dict[str, str] | None  # None leaves the worker's own, in which a scheduler names the GPUs

    def __call__(self, config: Any) -> None:
        os.chdir(self.cwd)
        batch, number = read_sealed(self.folder / "batch.json", _Batch), int(config.number)
        name = batch.jobs[number]
        # Read again rather than passed along, since a command can hold a secret.
        try:
            job = {job.name: job for job in read_suite(batch.order.suite_file).jobs}[name]
        except (ReprotrackError, KeyError):
            result = JobResult(name, "not_run", "not run: the suite file changed while it waited")
        else:
            result = run_job(
                job, number, batch.order, self.environ or dict(os.environ), logging.getLogger(__name__).info
            )
        write_atomically(self.folder / f"{number}.json", json.dumps(jsonable(result)).encode())


def _main(arguments: Sequence[str]) -> None:
    import hydra
    from omegaconf import OmegaConf

    folder = Path(arguments[0])
    batch = read_sealed(folder / "batch.json", _Batch)
    sys.argv[1:] = arguments[1:]
    OmegaConf.register_new_resolver("results", lambda: str(folder))  # a path need not fit the grammar of overrides
    task = _Task(folder, os.getcwd(), dict(os.environ) if batch.launcher in _LOCAL else None)

    @hydra.main(version_base="1.3", config_path=None)
    def app(config: Any) -> None:
        task(config)

    app()


if __name__ == "__main__":
    from reprotrack.audit import fan_out as importable  # so that workers unpickle the task by name

    importable._main(sys.argv[1:])

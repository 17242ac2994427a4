"""Hands a suite's jobs to one of Hydra's launchers.

The audit starts `fan_out_app` in a process of its own, as a multirun with one Hydra job for each job of the suite. The
launcher takes a `BatchWorker` to wherever it runs them. The worker starts the job's command in yet another process, so
nothing leaks from job to job. The two sides share only a folder, which holds the batch and a file for each result.
"""

from __future__ import annotations

import json
import logging
import os
import sys
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from reprotrack.audit.context import AuditContext
from reprotrack.audit.job_process import log_tail, redacted_log
from reprotrack.audit.job_runner import JobRunner
from reprotrack.audit.overrides import hydra_quoted
from reprotrack.audit.suite import HydraLauncher, Job, Suite, read_suite
from reprotrack.audit.suite_values import suggestion
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.launch.processes import running
from reprotrack.report.plain import strict_json
from reprotrack.results.audit import JobResult
from reprotrack.schema.sealed import write_atomically, write_sealed
from reprotrack.schema.unseal import read_sealed

_BATCH_FILE = "batch.json"
_POLL_SECONDS = 0.2
_PLUGINS = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "ray": "ray", "rq": "rq"}
_LOCAL_LAUNCHERS = ("basic", "joblib")


@dataclass(frozen=True)
class _JobBatch:
    context: AuditContext
    job_names: tuple[str, ...]  # not the jobs themselves, since a command can hold a secret
    launcher: str


def check_launcher(launcher: HydraLauncher) -> None:
    """Finds a missing plugin or a misspelt option before any job runs."""
    from hydra import compose, initialize
    from hydra.errors import HydraException, MissingConfigException

    try:
        with initialize(version_base="1.3", config_path=None):
            compose(overrides=_launcher_overrides(launcher), return_hydra_config=True)
    except MissingConfigException as error:
        advice = suggestion(launcher.name, [*_PLUGINS, *(error.options or ())]) or " Install its plugin."
        if launcher.name in _PLUGINS:
            advice = f" Run `pip install hydra-{_PLUGINS[launcher.name]}-launcher`."
        raise ReprotrackError(f'Hydra has no launcher "{launcher.name}" here.{advice}', "bad-launcher") from None
    except HydraException as error:
        problem = redact_text(str(error).partition("\n")[0].rstrip("."))
        raise ReprotrackError(
            f'the launcher "{launcher.name}" refuses its options: {problem}. See its documentation.', "bad-launcher"
        ) from None


def fan_out(
    suite: Suite, launcher: HydraLauncher, context: AuditContext, environ: Mapping[str, str]
) -> Generator[JobResult, None, None]:
    """Yields one result for each job, as it arrives."""
    folder = Path(context.folder, "launcher")
    folder.mkdir()
    batch = _JobBatch(context, tuple(job.name for job in suite.jobs), launcher.name)
    write_sealed(folder / _BATCH_FILE, batch)
    command = _app_command(folder, launcher, len(suite.jobs))
    log = folder / "launcher.log"
    awaited = {_result_file(index): name for index, name in enumerate(batch.job_names)}
    with (
        redacted_log(log) as output,
        running(command, own_session=False, env=environ, stdout=output, stderr=output) as app,
    ):
        has_ended = False
        while not has_ended:
            time.sleep(_POLL_SECONDS)
            has_ended = app.poll() is not None  # before looking, so that the last look misses no result
            for file in sorted(awaited.keys() & os.listdir(folder)):
                del awaited[file]
                yield decode_result((folder / file).read_bytes())
    summary = f"the launcher {launcher.name} ended without a result for it"
    last_line = log_tail(str(log), lines=1)
    for name in awaited.values():
        yield JobResult(name, "not_run", summary, log=str(log), output=last_line)


def _launcher_overrides(launcher: HydraLauncher) -> list[str]:
    return [f"hydra/launcher={launcher.name}", *launcher.overrides]


def _app_command(folder: Path, launcher: HydraLauncher, jobs: int) -> list[str]:
    sweep_folder = str(folder).replace("${", r"\${")  # even in quotes, that would start an interpolation
    return [
        *(sys.executable, "-m", "reprotrack.audit.fan_out_app", str(folder)),
        "--multirun",
        f"+job_index=range({jobs})",
        *_launcher_overrides(launcher),
        f"hydra.sweep.dir={hydra_quoted(sweep_folder)}",
        "hydra.output_subdir=null",
        "hydra.job.name=audit",
    ]


def _result_file(index: int) -> str:
    return f"{index}.json"


def decode_result(content: bytes) -> JobResult:
    """Not strict, because the JSON spells NaN and the infinities as text."""
    return msgspec.convert(json.loads(content), JobResult, strict=False)


class BatchWorker:
    """Made in the Hydra app's process, then pickled to each of the launcher's workers, where it runs one job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._batch = read_sealed(folder / _BATCH_FILE, _JobBatch)
        self._cwd = os.getcwd()
        # joblib caps its workers' threads by variables, which would change the jobs' bits. On a cluster the worker's
        # own variables must hold, since the scheduler names the GPUs in them.
        self._environ = dict(os.environ) if self._batch.launcher in _LOCAL_LAUNCHERS else None

    def run(self, index: int) -> None:
        os.chdir(self._cwd)
        name = self._batch.job_names[index]
        if job := self._read_job(name):
            environ = self._environ or dict(os.environ)
            result = JobRunner(job, index, self._batch.context, environ, logging.getLogger("reprotrack").info).run()
        else:
            result = JobResult(name, "not_run", "not run: the suite file changed while it waited")
        write_atomically(self._folder / _result_file(index), strict_json(result).encode())

    def _read_job(self, name: str) -> Job | None:
        jobs: tuple[Job, ...] = ()
        with swallowing(ReprotrackError):
            jobs = read_suite(self._batch.context.suite_file).jobs
        return next((job for job in jobs if job.name == name), None)

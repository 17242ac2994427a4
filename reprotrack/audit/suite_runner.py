"""Runs a suite."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from reprotrack.audit import parent_run
from reprotrack.audit.context import AuditContext, AuditOptions
from reprotrack.audit.fan_out import check_launcher, fan_out
from reprotrack.audit.job_runner import JobRunner
from reprotrack.audit.suite import Suite
from reprotrack.errors import ReprotrackError, swallowed, swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.observed.run_folder import hide_home_from_git
from reprotrack.publish.push import upload_lock
from reprotrack.results.audit import Audit, JobResult, timestamp
from reprotrack.schema.run import home
from reprotrack.store.failures import StoreError

_LOCK_SECONDS = 60


def run_audit(suite: Suite, options: AuditOptions, tell: Callable[[str], None]) -> Audit:
    """`tell` gets progress and warnings. After Ctrl-C it returns what is known, with the remaining jobs not run."""
    environ = dict(os.environ)  # before any import can add to it
    if suite.launcher:
        check_launcher(suite.launcher)
    if options.reason:
        options = replace(options, reason=redact_text(options.reason))
    started = time.time()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started))
    folder = _new_folder(stamp)
    with upload_lock(folder, _LOCK_SECONDS):  # tells others that this audit lives; see `parent_run`
        audit = Audit(suite=suite.name, started=timestamp(started), folder=str(folder))
        audit = _open(audit, f"{suite.name}-{stamp}", started, tell)
        context = AuditContext(suite.name, str(suite.path), audit.folder, stamp, audit.run_id, options)
        if suite.launcher:
            results = fan_out(suite, suite.launcher, context, environ)
        else:
            results = _run_in_turn(suite, context, environ, tell)
        audit = _collect(audit, suite, results, tell)
        return _close(replace(audit, seconds=round(time.time() - started, 2)))


def _new_folder(stamp: str) -> Path:
    folder = home() / parent_run.AUDITS_FOLDER / f"{stamp}-{os.urandom(4).hex()}"
    try:
        folder.mkdir(parents=True)
        hide_home_from_git(None)
    except OSError as error:
        raise ReprotrackError(
            f"cannot create {folder}: {error.strerror}. Set REPROTRACK_HOME to a folder that can be written.",
            "cannot-write",
        ) from None
    return folder


def _open(audit: Audit, run_name: str, started: float, tell: Callable[[str], None]) -> Audit:
    try:
        audit = parent_run.open_parent_run(audit, run_name, started)
    except StoreError as error:
        swallowed(error)
        tell(f"warning: {error}\nThe jobs are run and recorded here all the same, but cannot be compared.")
        return _with_note(audit, str(error))
    with swallowing(ReprotrackError):  # the next audit tries again
        parent_run.end_killed_audits()
    return audit


def _run_in_turn(
    suite: Suite, context: AuditContext, environ: Mapping[str, str], tell: Callable[[str], None]
) -> Generator[JobResult, None, None]:
    for index, job in enumerate(suite.jobs):
        tell(f"[{index + 1}/{len(suite.jobs)}] {job.name} ...")
        yield JobRunner(job, index, context, environ, tell).run()


def _collect(
    audit: Audit, suite: Suite, results: Generator[JobResult, None, None], tell: Callable[[str], None]
) -> Audit:
    """Adds the jobs' results in the suite's order, whatever order they arrive in."""
    unfinished = "not run to its end: the audit was interrupted"
    by_name = {job.name: JobResult(job.name, "not_run", unfinished) for job in suite.jobs}
    interrupted = False
    try:
        with closing(results):  # which ends a launcher's processes
            for finished, result in enumerate(results, 1):
                by_name[result.name] = result
                tell(f"[{finished}/{len(suite.jobs)}] {result.name}: {result.status} ({result.seconds:.0f} s)")
                if result.explanation and result.explanation.interrupted:  # the search took the Ctrl-C
                    interrupted = True
                    break
    except KeyboardInterrupt:
        interrupted = True
    return replace(audit, jobs=tuple(by_name.values()), interrupted=interrupted)


def _close(audit: Audit) -> Audit:
    """The verdict stands even where its summaries cannot be kept."""
    try:
        parent_run.write_summaries(audit)
    except OSError as error:
        swallowed(error)
        audit = _with_note(audit, f"The summaries were not written to {audit.folder}: {error}")
    if not audit.run_id:
        return audit
    try:
        parent_run.close_parent_run(audit.run_id, audit)
    except ReprotrackError as error:
        swallowed(error)
        return _with_note(audit, f"The summary is kept here, and `reprotrack push` uploads it with the runs: {error}")
    return audit


def _with_note(audit: Audit, note: str) -> Audit:
    return replace(audit, notes=(*audit.notes, note))

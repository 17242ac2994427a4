"""Runs a suite."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from reprotrack.audit.children import JSON_FILE, JUNIT_FILE, MARKDOWN_FILE, close_parent, open_parent
from reprotrack.audit.fan_out import check_launcher, fan_out
from reprotrack.audit.job import Progress, run_job
from reprotrack.audit.order import Order
from reprotrack.audit.postponed import end_killed_audits, mark_closed, mark_open
from reprotrack.audit.suite import Suite
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.publish.push import upload_lock
from reprotrack.report.junit import junit_xml
from reprotrack.report.markdown import audit_markdown
from reprotrack.report.plain import strict_json
from reprotrack.results.audit import Audit, JobResult, audit_json
from reprotrack.schema.run import home
from reprotrack.store.failures import StoreError
from reprotrack.store.tracking import connect

_LOCK_SECONDS = 60


def run_audit(
    suite: Suite,
    *,
    bless: bool = False,
    reason: str | None = None,
    platform: str | None = None,
    explain: bool = True,
    progress: Progress = lambda line: None,
) -> Audit:
    """After Ctrl-C it returns what is known, with the remaining jobs not run."""
    environ = dict(os.environ)  # before any import can add to it
    if suite.launcher:
        check_launcher(suite.launcher)
    started = time.time()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started))
    audit = Audit(suite.name, started, 0.0, str(_new_folder(stamp)), ())
    with upload_lock(Path(audit.folder), _LOCK_SECONDS):
        audit = _opened(audit, stamp, progress)
        reason = reason and redact_text(reason)
        order = Order(suite.name, str(suite.path), audit.folder, stamp, audit.run_id, bless, reason, platform, explain)
        results, interrupted = _results(suite, order, environ, progress)
        unfinished = "not run to its end: the audit was interrupted"
        jobs = tuple(results.get(job.name) or JobResult(job.name, "not_run", unfinished) for job in suite.jobs)
        return _store(replace(audit, seconds=time.time() - started, jobs=jobs, interrupted=interrupted))


def _opened(audit: Audit, stamp: str, progress: Progress) -> Audit:
    try:
        run_id, link = open_parent(audit.suite, stamp, audit.started)
    except StoreError as error:
        progress(f"warning: {error}\nThe jobs are run and recorded here all the same, but cannot be compared.")
        return replace(audit, notes=(str(error),))
    mark_open(Path(audit.folder), run_id)
    with swallowing(ReprotrackError):  # the next audit tries again
        end_killed_audits()
    return replace(audit, run_id=run_id, link=link)


def _new_folder(stamp: str) -> Path:
    folder = home() / "audits" / f"{stamp}-{os.urandom(4).hex()}"
    try:
        folder.mkdir(parents=True)
        if not os.environ.get("REPROTRACK_HOME") and not (home() / ".gitignore").exists():
            (home() / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ReprotrackError(
            f"cannot create {folder}: {error.strerror}. Set REPROTRACK_HOME to a folder that can be written.",
            "cannot-write",
        ) from None
    return folder


def _results(
    suite: Suite, order: Order, environ: Mapping[str, str], progress: Progress
) -> tuple[dict[str, JobResult], bool]:
    """By job, and whether the audit was interrupted."""

    def in_turn() -> Generator[JobResult, None, None]:
        for number, job in enumerate(suite.jobs):
            progress(f"[{number + 1}/{len(suite.jobs)}] {job.name} ...")
            yield run_job(job, number, order, environ, progress)

    results: dict[str, JobResult] = {}
    try:
        with closing(fan_out(suite, suite.launcher, order, environ) if suite.launcher else in_turn()) as arriving:
            for result in arriving:
                results[result.name] = result
                progress(f"[{len(results)}/{len(suite.jobs)}] {result.name}: {result.status} ({result.seconds:.0f} s)")
                if result.explanation and result.explanation["interrupted"]:
                    return results, True
    except KeyboardInterrupt:
        return results, True
    return results, False


def _store(audit: Audit) -> Audit:
    """The verdict stands even where its summaries cannot be kept."""
    body = audit_json(audit)
    texts = {JSON_FILE: strict_json(body), JUNIT_FILE: junit_xml(body), MARKDOWN_FILE: audit_markdown(body)}
    try:
        for name, text in texts.items():
            Path(audit.folder, name).write_text(text, encoding="utf-8")
    except OSError as error:
        audit = replace(audit, notes=(*audit.notes, f"The summaries were not written to {audit.folder}: {error}"))
    if audit.run_id:
        try:
            with connect() as store:
                close_parent(store, audit.run_id, audit_json(audit), Path(audit.folder))
            mark_closed(Path(audit.folder))
        except ReprotrackError as error:
            note = f"The summary is kept here, and `reprotrack push` uploads it with the runs: {error}"
            return replace(audit, notes=(*audit.notes, note))
    return audit

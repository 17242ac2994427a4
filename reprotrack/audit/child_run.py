"""A job's run in MLflow, which is a child of the audit's."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from reprotrack.audit import tags
from reprotrack.audit.context import AuditContext
from reprotrack.publish.push import expect_upload
from reprotrack.report.markdown_syntax import escaped
from reprotrack.results.audit import JobResult
from reprotrack.schema.run import write_run
from reprotrack.schema.unseal import read_run
from reprotrack.store import keys
from reprotrack.store.client import Store
from reprotrack.store.links import links_for
from reprotrack.store.tracking import connect


def job_tags(context: AuditContext, job: JobResult) -> dict[str, str]:
    values = {
        tags.SUITE: context.suite_name,
        tags.JOB: job.name,
        tags.PLATFORM: job.platform,
        tags.PARENT: context.parent_run_id,
    }
    return {tag: value for tag, value in values.items() if value}


def prepare_upload(folder: Path, run_tags: Mapping[str, str]) -> None:
    """Puts the tags in the record, so that a later `push` or `bless` has them if the upload fails now."""
    info = read_run(folder)
    write_run(folder, replace(info, tags={**info.tags, **run_tags}))
    expect_upload(folder)


def close_child_run(context: AuditContext, job: JobResult, run_name: str) -> JobResult:
    """Puts the outcome on the job's run, which is created here for a job without a record. Adds its id and link."""
    with connect() as store:
        run = store.run(job.run_id) if job.run_id else None
        if run is None:
            run = store.create_run(store.experiment(), run_name, time.time() - job.seconds, job_tags(context, job))
        _log_outcome(store, run.info.run_id, job, run.data.tags)
    return replace(job, run_id=run.info.run_id, link=links_for().run(run.info.experiment_id, run.info.run_id))


def _log_outcome(store: Store, run_id: str, job: JobResult, present_tags: Mapping[str, str]) -> None:
    new_tags: dict[str, str] = {tags.STATUS: job.status}
    is_scripts_own_run = keys.ARTIFACTS in present_tags  # its state, description and files are not ours to change
    if not is_scripts_own_run:
        if keys.DESCRIPTION not in present_tags:
            summary = f"**{job.status.upper()}** {escaped(job.summary)}"
            new_tags |= {keys.DESCRIPTION: summary, keys.SUMMARY: summary}
        if not job.runs:  # the upload of a record ends its run
            store.end_run(run_id, "FINISHED" if job.status == "passed" else "FAILED")
        if job.log and (job.output or not job.runs):
            store.log_text(run_id, Path(job.log).read_bytes().decode(errors="replace"), "output.txt")
    store.log(run_id, tags=new_tags)

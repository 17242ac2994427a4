"""The audit's runs in MLflow: a parent, and a child for each job."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprotrack.audit import tags
from reprotrack.audit.baselines import current_user
from reprotrack.audit.order import Order
from reprotrack.report.markdown import audit_markdown, escaped
from reprotrack.results.audit import JobResult
from reprotrack.schema.run import read_run, write_run
from reprotrack.store import keys
from reprotrack.store.client import Store
from reprotrack.store.links import links_for
from reprotrack.store.tracking import connect

JSON_FILE, JUNIT_FILE, MARKDOWN_FILE = "audit.json", "junit.xml", "summary.md"


def open_parent(suite: str, stamp: str, started: float) -> tuple[str, str]:
    """The new run's id and link."""
    with connect() as store:
        labels = {tags.SUITE: suite, "mlflow.user": current_user()}
        run = store.create_run(store.experiment(), f"{suite}-{stamp}", started, labels).info
    return run.run_id, links_for().run(run.experiment_id, run.run_id)


def close_parent(store: Store, run_id: str, body: Mapping[str, Any], folder: Path) -> None:
    """`body` is the audit's JSON, and `folder` holds its summaries."""
    # Links within the UI work under any address.
    jobs = [{**job, "link": job["link"] and job["link"][job["link"].index("#/") :]} for job in body["jobs"]]
    # The status first: whatever fails later, the run does not stay "running".
    store.end_run(run_id, "KILLED" if body["interrupted"] else "FINISHED" if body["verdict"] == "passed" else "FAILED")
    summary = audit_markdown({**body, "link": None, "jobs": jobs}, keys.TAG_LENGTH, table=False)
    store.log(run_id, tags={tags.STATUS: body["verdict"], keys.DESCRIPTION: summary})
    for name in (JSON_FILE, JUNIT_FILE, MARKDOWN_FILE):
        if (folder / name).is_file():
            store.log_file(run_id, folder / name)


def job_tags(order: Order, job: str, platform: str | None) -> dict[str, str]:
    found = {tags.SUITE: order.suite, tags.JOB: job, tags.PLATFORM: platform, tags.PARENT: order.parent}
    return {key: value for key, value in found.items() if value}


def label_record(folder: Path, labels: Mapping[str, str]) -> None:
    """In run.json, so that a later `push` or `bless` knows the job too."""
    info = read_run(folder)
    write_run(folder, replace(info, tags={**info.tags, **labels}))


def close_child(order: Order, result: JobResult, name: str) -> JobResult:
    """Puts the outcome on the job's run, which is created here for a job that has no record."""
    with connect() as store:
        run = store.run(result.run_id) if result.run_id else None
        if run is None:
            labels = job_tags(order, result.name, None)
            run = store.create_run(store.experiment(), name, time.time() - result.seconds, labels)
        _describe(store, run.info.run_id, result, run.data.tags)
    return replace(result, run_id=run.info.run_id, link=links_for().run(run.info.experiment_id, run.info.run_id))


def _describe(store: Store, run_id: str, result: JobResult, present: Mapping[str, str]) -> None:
    labels: dict[str, str] = {tags.STATUS: result.status}
    if keys.ARTIFACTS not in present:  # else it is the script's own run, whose status and description stay
        if keys.DESCRIPTION not in present:
            summary = f"**{result.status.upper()}** {escaped(result.summary)}"
            labels |= {keys.DESCRIPTION: summary, keys.SUMMARY: summary}
        if not result.runs:
            store.end_run(run_id, "FINISHED" if result.status == "passed" else "FAILED")
        if result.log and (result.output or not result.runs):
            store.log_text(run_id, Path(result.log).read_bytes().decode(errors="replace"), "output.txt")
    store.log(run_id, tags=labels)

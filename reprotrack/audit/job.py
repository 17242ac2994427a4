"""One job from start to end: run it, judge it, explain it, store it."""

from __future__ import annotations

import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprotrack.audit import baselines, tags
from reprotrack.audit.attempts import Attempt, attempt, last_lines
from reprotrack.audit.children import close_child, job_tags, label_record
from reprotrack.audit.invocation import Invocation, invocation
from reprotrack.audit.judgement import Finding, judge
from reprotrack.audit.order import Order
from reprotrack.audit.suite import Job
from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_text
from reprotrack.publish.explaining import explain_and_store
from reprotrack.publish.push import expect_upload, push
from reprotrack.publish.results import log_comparison
from reprotrack.report.comparison import comparison_json
from reprotrack.report.html import comparison_page
from reprotrack.report.plain import jsonable
from reprotrack.results.audit import JobResult, Key, Verdict
from reprotrack.results.explanation import Proposal
from reprotrack.schema.record import Record, open_record
from reprotrack.store.tracking import connect

Progress = Callable[[str], None]


def run_job(job: Job, number: int, order: Order, environ: Mapping[str, str], progress: Progress) -> JobResult:
    """Raises nothing but KeyboardInterrupt, so that one job's trouble is its own."""
    started = time.monotonic()
    run = _JobRun(job, number, order, progress)
    try:
        run.run(invocation(job, Path(order.suite_file).parent, environ))
    except Exception as error:
        problem = str(error) if isinstance(error, ReprotrackError) else f"{type(error).__name__}: {error}"
        if run.result.status == "failed":
            run.note(redact_text(problem))
        else:
            run.update(verdict="inconclusive", summary=redact_text(f"could not be judged: {problem}"))
    run.update(seconds=time.monotonic() - started)
    if order.parent and (run.result.run_id or not run.result.runs):
        try:
            return close_child(order, run.result, run.name)
        except (ReprotrackError, OSError) as error:
            run.note(f"Its outcome was not stored in MLflow: {error}")
    return run.result


class _JobRun:
    """`result` always holds what is known so far."""

    def __init__(self, job: Job, number: int, order: Order, progress: Progress) -> None:
        self.job, self.order, self.progress = job, order, progress
        # A run's name has at most 250 characters, all printable.
        self.name = "".join(letter if letter.isprintable() else " " for letter in job.name[:200]) + f"-{order.stamp}"
        self.result = JobResult(job.name, "not_run", "not run")
        self._stem = f"{number + 1}-" + re.sub(r"[^\w=-]+", "_", job.name, flags=re.ASCII)[:80].strip("_")

    def update(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)

    def note(self, *notes: str) -> None:
        self.update(notes=(*self.result.notes, *notes))

    def run(self, call: Invocation) -> None:
        self.note(*call.notes)
        last = self._repeat(call)
        if last.problem:
            self._fail(last, call.check)
        elif call.check:
            self.update(verdict="check_passed", summary="exited with code 0")
        else:
            self._judge([open_record(folder) for folder in self.result.runs], call)

    def _repeat(self, call: Invocation) -> Attempt:
        """Stops at the first attempt that fails, and returns the last."""
        for repeat in range(1, self.job.repeats + 1):
            suffix = f"-{repeat}" if repeat > 1 else ""
            log = Path(self.order.folder, f"{self._stem}{suffix}.log")
            done = attempt(self.job, call, self.name + suffix, log)
            self.update(runs=(*self.result.runs, *([str(done.folder)] if done.folder else [])))
            self.update(log=str(log) if log.exists() else None)
            if done.problem:
                return replace(done, problem=f"repeat {repeat} {done.problem}") if repeat > 1 else done
        return done

    def _fail(self, last: Attempt, check: bool) -> None:
        verdict: Verdict = "timed_out" if last.timed_out else "crashed"
        if check and last.code is not None and last.code > 0:
            verdict = "inconclusive" if last.code == 3 else "check_failed"
        output = last_lines(Path(self.result.log)) if self.result.log else ""
        self.update(verdict=verdict, summary=last.problem, output=output)
        if last.folder:
            self._upload(open_record(last.folder))

    def _platform(self, record: Record) -> str | None:
        return self.order.platform or (baselines.platform_of(record.facts) if record.traces else None)

    def _judge(self, records: Sequence[Record], call: Invocation) -> None:
        key = Key(self.order.suite, self.job.name, self._platform(records[0]) or "")
        found = judge(records, key, self.job.tolerance, self.order)
        self.update(verdict=found.verdict, summary=found.summary, baseline=found.blessing, next=found.next)
        self.note(*found.notes)
        if found.record.incomplete and self.result.log:
            self.update(output=last_lines(Path(self.result.log)))
        if found.comparison:
            self.update(comparison=comparison_json(found.comparison))
        self._upload(found.record, found.against if found.verdict == "repeats_differ" else None)
        if found.comparison:
            self.note(*log_comparison(found.comparison))
        if found.verdict == "blessed":
            self._bless(key, found)
        elif found.verdict in ("diverged", "repeats_differ"):
            self._explain(found, call)

    def _upload(self, record: Record, other_repeat: Record | None = None) -> None:
        self.update(platform=self._platform(record))
        label_record(record.folder, job_tags(self.order, self.job.name, self.result.platform))
        expect_upload(record.folder)
        later = shlex.join(["reprotrack", "push", str(record.folder)])
        # A store that has just failed is left alone until the next job: a silent one costs a time-out each time.
        if not self.order.parent or self.result.verdict == "tracking_down":
            self.update(next=self.result.next or later)
            return
        try:
            self.update(run_id=push(record.folder))
            if other_repeat and self.result.run_id:
                label_record(other_repeat.folder, {tags.PARENT: self.result.run_id})
                expect_upload(other_repeat.folder)
                push(other_repeat.folder)
        except ReprotrackError as error:
            self.note(f"The run is kept here, and `{later}` uploads it: {error}")

    def _bless(self, key: Key, found: Finding) -> None:
        later = shlex.join(["reprotrack", "bless", str(found.record.folder)])
        if not self.result.run_id:
            self.update(verdict="tracking_down", summary="not blessed: it could not be uploaded", next=later)
            return
        try:
            with connect() as store:
                self.update(baseline=baselines.bless(store, key, found.record, self.result.run_id, self.order.reason))
        except ReprotrackError as error:
            self.update(verdict="tracking_down", summary=f"not blessed: {error}", next=later)

    def _explain(self, found: Finding, call: Invocation) -> None:
        assert found.against and found.comparison
        explanation = None
        if self.order.explain and self.job.explain and found.comparison.first_divergence:
            try:
                explanation = explain_and_store(
                    found.against,
                    found.record,
                    confirm=self._announce,
                    warn=self.note,
                    environ=call.env,
                    comparison=found.comparison,
                )
            except ReprotrackError as error:
                self.note(f"It could not be explained: {error}")
        page = comparison_page(found.comparison, explanation)
        Path(self.order.folder, f"{self._stem}.html").write_text(page, encoding="utf-8")
        if explanation:
            self.update(explanation=jsonable(explanation))
            if found.verdict == "repeats_differ":
                self.update(next=None)

    def _announce(self, proposal: Proposal) -> bool:
        self.progress(f"{self.job.name}: {self.result.summary}; rerunning it to find the cause")
        for line in _may_run(proposal):
            self.progress(f"  reruns may {line}")
        return True


def _may_run(proposal: Proposal) -> list[str]:
    """What the records bring in beyond the suite's own command. Nobody is asked, so the log must say it."""
    lines = [f"run {shlex.join(command)}" for command in proposal.commands[1:]]
    lines += [f"set {name}={value}" for name, value in proposal.variables]
    return lines + [f"read {copy} in place of {path}" for path, copy in proposal.files]

"""What an audit answers, and its public JSON."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

Status = Literal["passed", "blessed", "failed", "inconclusive"]
Verdict = Literal[
    "identical",
    "within_tolerance",
    "check_passed",
    "blessed",
    "diverged",
    "repeats_differ",
    "crashed",
    "timed_out",
    "check_failed",
    "inconclusive",
    "no_baseline",
    "baseline_lost",
    "tracking_down",
    "not_run",
]
STATUS: dict[Verdict, Status] = {
    "identical": "passed",
    "within_tolerance": "passed",
    "check_passed": "passed",
    "blessed": "blessed",
    "diverged": "failed",
    "repeats_differ": "failed",
    "crashed": "failed",
    "timed_out": "failed",
    "check_failed": "failed",
    "inconclusive": "inconclusive",
    "no_baseline": "inconclusive",
    "baseline_lost": "inconclusive",
    "tracking_down": "inconclusive",
    "not_run": "inconclusive",
}


@dataclass(frozen=True)
class Key:
    """What a baseline is the baseline of."""

    suite: str
    job: str
    platform: str


@dataclass(frozen=True)
class Blessing:
    key: Key
    run_id: str  # in MLflow
    run_name: str
    run_hash: str
    who: str
    when: float
    why: str
    number: int  # counts the blessings of one key, so that no clock decides which is the latest


@dataclass(frozen=True)
class JobResult:
    name: str
    verdict: Verdict
    summary: str  # one sentence
    seconds: float = 0.0
    platform: str | None = None
    runs: tuple[str, ...] = ()  # a run folder for each repeat
    run_id: str | None = None  # in MLflow
    link: str | None = None
    baseline: Blessing | None = None
    comparison: dict[str, Any] | None = None  # as `compare --json` gives it
    explanation: dict[str, Any] | None = None  # as `explain --json` gives it
    notes: tuple[str, ...] = ()
    log: str | None = None
    output: str = ""  # the log's last lines, where the command failed
    next: str | None = None

    @property
    def status(self) -> Status:
        return STATUS[self.verdict]


@dataclass(frozen=True)
class Audit:
    suite: str
    started: float
    seconds: float
    folder: str
    jobs: tuple[JobResult, ...]
    run_id: str | None = None  # of the parent run in MLflow
    link: str | None = None
    notes: tuple[str, ...] = ()
    interrupted: bool = False

    @property
    def verdict(self) -> Literal["passed", "failed", "inconclusive"]:
        statuses = {job.status for job in self.jobs}
        if "failed" in statuses:
            return "failed"
        return "inconclusive" if "inconclusive" in statuses or not statuses else "passed"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def blessing_json(blessing: Blessing) -> dict[str, Any]:
    return {
        "suite": blessing.key.suite,
        "job": blessing.key.job,
        "platform": blessing.key.platform,
        "run_id": blessing.run_id,
        "run_name": blessing.run_name,
        "hash": blessing.run_hash,
        "who": blessing.who,
        "when": timestamp(blessing.when),
        "why": blessing.why,
    }


def job_json(job: JobResult) -> dict[str, Any]:
    return {
        "name": job.name,
        "status": job.status,
        "verdict": job.verdict,
        "summary": job.summary,
        "seconds": round(job.seconds, 2),
        "platform": job.platform,
        "runs": list(job.runs),
        "run_id": job.run_id,
        "link": job.link,
        "baseline": job.baseline and blessing_json(job.baseline),
        "comparison": job.comparison,
        "explanation": job.explanation,
        "notes": list(job.notes),
        "log": job.log,
        "output": job.output,
        "next": job.next,
    }


def audit_json(audit: Audit) -> dict[str, Any]:
    """Also what report/ renders. docs/audit.md describes each field."""
    return {
        "verdict": audit.verdict,
        "suite": audit.suite,
        "started": timestamp(audit.started),
        "seconds": round(audit.seconds, 2),
        "folder": audit.folder,
        "run_id": audit.run_id,
        "link": audit.link,
        "notes": list(audit.notes),
        "interrupted": audit.interrupted,
        "jobs": [job_json(job) for job in audit.jobs],
    }

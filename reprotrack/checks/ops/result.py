"""What ops found, and its JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reprotrack.checks.ops.judge import STATUSES, Judgement, Status
from reprotrack.checks.outcome import Verdict, difference_json
from reprotrack.numerics.difference import Difference


@dataclass(frozen=True)
class BackendState:
    name: str
    version: str | None = None
    device: str | None = None
    tf32: bool = False
    skipped: str | None = None  # why it could not start
    died: str | None = None  # how it ended, if before the last case


@dataclass(frozen=True)
class CaseResult:
    op: str
    label: str
    dtype: str
    shape: tuple[int, ...]  # of the first input
    axis: int | None
    values: int  # in the result
    judgements: dict[str, Judgement]  # by backend
    refusals: dict[str, str]
    pairs: dict[tuple[str, str], Difference]

    @property
    def status(self) -> Status | None:
        """None where no value was checked."""
        worst = max((judgement.status for judgement in self.judgements.values()), key=STATUSES.index, default=None)
        return None if worst == "rounding" and not self.values else worst

    @property
    def nearest(self) -> list[str]:
        """The backends within the bound whose mean error is least."""
        errors = {name: one.mean_abs or 0 for name, one in self.judgements.items() if one.status == "rounding"}
        return [name for name, error in errors.items() if error == min(errors.values())]


@dataclass(frozen=True)
class OpsResult:
    verdict: Verdict
    reason: str
    source: str
    backends: tuple[BackendState, ...]
    cases: tuple[CaseResult, ...]
    notes: tuple[str, ...]


def _judgement_json(backend: str, judgement: Judgement) -> dict[str, Any]:
    worst = judgement.example
    return {
        "backend": backend,
        "status": judgement.status,
        "outside": judgement.outside,
        "bound_used": judgement.bound_used,
        "mean_abs": judgement.mean_abs,
        "error": judgement.difference and difference_json(judgement.difference),
        "example": worst
        and {"index": list(worst.index), "value": worst.value, "expected": worst.expected, "bound": worst.bound},
        "problem": judgement.problem,
    }


def _case_json(case: CaseResult) -> dict[str, Any]:
    return {
        "op": case.op,
        "input": case.label,
        "dtype": case.dtype,
        "shape": list(case.shape),
        "axis": case.axis,
        "values": case.values,
        "status": case.status or "unchecked",
        "nearest": case.nearest,
        "results": [_judgement_json(backend, judgement) for backend, judgement in case.judgements.items()],
        "skipped": [{"backend": backend, "reason": reason} for backend, reason in case.refusals.items()],
        "pairs": [{"backends": list(pair), **difference_json(apart)} for pair, apart in case.pairs.items()],
    }


def ops_json(result: OpsResult) -> dict[str, Any]:
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "source": result.source,
        "backends": [
            {
                "name": b.name,
                "version": b.version,
                "device": b.device,
                "tf32": b.tf32,
                "skipped": b.skipped,
                "died": b.died,
            }
            for b in result.backends
        ],
        "operations": [_case_json(case) for case in result.cases],
        "notes": list(result.notes),
    }

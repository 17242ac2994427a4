"""What `ops` answers. An OpsResult is public as JSON, field for field. docs/checks.md describes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from reprotrack.results.checks import CheckVerdict, DifferenceFigures

# "unclear" is past the usual bound, but some order of additions could explain it.
Grade = Literal["rounding", "unclear", "beyond"]
GRADES: tuple[Grade, ...] = ("rounding", "unclear", "beyond")  # from best to worst


@dataclass(frozen=True)
class BackendState:
    name: str
    version: str | None = None
    device: str | None = None
    tf32: bool = False
    skipped: str | None = None  # why it could not start
    died: str | None = None  # how it ended, if before the last case


@dataclass(frozen=True)
class WrongValue:
    index: tuple[int, ...]
    value: float
    expected: float
    bound: float


@dataclass(frozen=True)
class GradedResult:
    """One backend's result, against the reference."""

    backend: str
    status: Grade
    outside: int = 0  # values past the usual bound
    bound_used: float | None = None  # the largest error, as a share of the usual bound
    mean_abs: float | None = None  # against the reference before it is rounded
    error: DifferenceFigures | None = None  # against the reference rounded to the result's dtype
    example: WrongValue | None = None  # the worst value outside
    problem: str | None = None  # why values could not be compared


@dataclass(frozen=True)
class SkippedBackend:
    backend: str
    reason: str


@dataclass(frozen=True)
class BackendPair(DifferenceFigures):
    backends: tuple[str, str]


@dataclass(frozen=True)
class CaseResult:
    op: str
    input: str  # names the operands
    dtype: str
    shape: tuple[int, ...]  # of the first operand
    axis: int | None
    values: int  # in the result
    status: Grade | Literal["unchecked"]  # the worst of any backend
    nearest: tuple[str, ...]  # the backends within the bound whose mean error is least
    results: tuple[GradedResult, ...]
    skipped: tuple[SkippedBackend, ...]
    pairs: tuple[BackendPair, ...]


@dataclass(frozen=True)
class OpsResult:
    verdict: CheckVerdict
    reason: str
    source: str
    backends: tuple[BackendState, ...]
    operations: tuple[CaseResult, ...]
    notes: tuple[str, ...]

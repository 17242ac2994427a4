"""What the results of doctor, soak and ops share."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal, Protocol, Self

from reprotrack.numerics.difference import Difference

CheckVerdict = Literal["passed", "failed", "inconclusive"]


class CheckResult(Protocol):
    @property
    def verdict(self) -> CheckVerdict: ...


@dataclass(frozen=True)
class DifferenceFigures:
    """The fields of a Difference that the checks publish."""

    total: int
    differing: int
    max_ulp: int | None
    mean_ulp: float | None
    max_abs: float
    max_rel: float
    nonfinite: int

    @classmethod
    def of(cls, difference: Difference, **further_fields: Any) -> Self:
        figures = {field.name: getattr(difference, field.name) for field in fields(DifferenceFigures)}
        return cls(**(figures | further_fields))

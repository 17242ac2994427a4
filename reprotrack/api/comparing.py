"""Judging two runs from Python."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reprotrack.api.runs import Ref, open_run
from reprotrack.diff import frames
from reprotrack.diff.array_files import compare_array_files
from reprotrack.diff.arrays import is_array_file
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from reprotrack.report.comparison import comparison_text
from reprotrack.report.comparison_json import comparison_json
from reprotrack.results import comparison as result
from reprotrack.schema.record import Record
from reprotrack.text import printable

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """What `compare` found. It prints as `reprotrack compare` does."""

    def __init__(self, found: result.Comparison, records: tuple[Record, Record] | None) -> None:
        self._found, self._records = found, records
        self.verdict: result.Verdict = found.verdict
        self.reason: str = found.reason
        self.first_divergence: dict[str, Any] | None = self.to_dict()["first_divergence"]

    @property
    def suspects(self) -> pd.DataFrame:
        """Most likely first."""
        return frames.suspects_frame(self._found)

    @property
    def growth(self) -> pd.DataFrame:
        """A row for each step that both runs have."""
        return frames.every_step_frame(*self._records) if self._records else frames.growth_frame(self._found)

    def to_dict(self) -> dict[str, Any]:
        """What `reprotrack compare --json` prints."""
        return comparison_json(self._found)

    def __repr__(self) -> str:
        return printable(comparison_text(self._found))


def compare(
    baseline: Ref,
    candidate: Ref,
    *,
    ulp: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    resumed: bool = False,
) -> Comparison:
    """Judges two runs, or two files of arrays. The options are those of `reprotrack compare`."""
    for name, bound in (("ulp", ulp), ("atol", atol), ("rtol", rtol)):
        if bound is not None and not (isinstance(bound, int | float) and math.isfinite(bound) and bound >= 0):
            raise ReprotrackError(f"{name}={bound!r} is not a tolerance. Pass a number of at least 0.", "bad-option")
    tolerance = Tolerance(None if ulp is None else int(ulp), atol, rtol)
    if all(isinstance(ref, str | Path) and is_array_file(str(ref)) for ref in (baseline, candidate)):
        return Comparison(compare_array_files(str(baseline), str(candidate), tolerance=tolerance), None)
    records = open_run(baseline), open_run(candidate)
    return Comparison(compare_records(*records, tolerance=tolerance, resumed=resumed), records)

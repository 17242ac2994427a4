"""Reading and judging runs from Python. It needs neither torch nor a GPU."""

from __future__ import annotations

import math
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reprotrack.diff import frames, result
from reprotrack.diff.array_files import compare_array_files
from reprotrack.diff.arrays import is_array_file
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from reprotrack.replay.result import Budget, Proposal, explanation_json
from reprotrack.report.comparison import comparison_text
from reprotrack.report.comparison_json import comparison_json
from reprotrack.report.explanation import explanation_text, proposal_text
from reprotrack.report.plain import JSON_FORMAT, jsonable, printable
from reprotrack.schema.record import Record
from reprotrack.store.refs import resolve

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """A recorded run, from `load`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.id: str = record.info.id
        self.name: str = record.info.name
        self.status: str = record.info.status
        self.folder: Path = record.folder
        self.hash: str = record.hash
        self.incomplete: str | None = record.incomplete  # why it cannot vouch for a whole run
        self.notes: tuple[str, ...] = tuple(f"{note.text} [{note.slug}]" for note in record.notes)

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each step of each trace, with its hash and loss."""
        return frames.steps_frame(self._record)

    @property
    def facts(self) -> pd.DataFrame:
        return frames.facts_frame(self._record)

    def sites(self, step: int = 0) -> pd.DataFrame:
        """A row for each digest of one step, in the order taken. A negative step counts from the end."""
        return frames.sites_frame(self._record, step)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.status}, {self._record.steps:,} steps>"


Ref = str | os.PathLike[str]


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


class Explanation:
    """What `explain` found. It prints as `reprotrack explain` does."""

    def __init__(self, body: dict[str, Any], text: str) -> None:
        self._body, self._text = body, text
        self.outcome: str = body["outcome"]
        self.trials: int = body["trials"]

    @property
    def causes(self) -> pd.DataFrame:
        """Empty unless the outcome is "confirmed"."""
        import pandas as pd

        return pd.DataFrame(self._body["causes"], columns=["id", "category", "baseline", "candidate"])

    def to_dict(self) -> dict[str, Any]:
        """What `reprotrack explain --json` prints."""
        return {"format": JSON_FORMAT, **jsonable(self._body)}

    def __repr__(self) -> str:
        return printable(self._text)


def _warn(line: str) -> None:
    warnings.warn(line, stacklevel=2)


def _open(ref: Ref) -> Record:
    if not isinstance(ref, str | os.PathLike):
        raise ReprotrackError(f"{ref!r} is not a run. Pass a folder, a name or an id, as text.", "not-a-run")
    return resolve(ref if isinstance(ref, str) else Path(ref), tell=_warn)


def load(run: Ref) -> Run:
    """Opens a run by its folder, name, or id or a prefix of it, here or in MLflow."""
    return Run(_open(run))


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
    records = _open(baseline), _open(candidate)
    return Comparison(compare_records(*records, tolerance=tolerance, resumed=resumed), records)


def explain(
    baseline: Ref,
    candidate: Ref,
    *,
    yes: bool = False,
    max_trials: int = Budget.trials,
    max_seconds: float = Budget.seconds,
) -> Explanation:
    """Proves the cause of a divergence by rerunning, and stores the answer on the candidate's MLflow run.

    A record may come from anyone, so without `yes=True` nothing runs: the error shows what would.
    """
    from reprotrack.publish.results import log_explanation
    from reprotrack.replay.explain import explain_records

    def confirm(p: Proposal) -> bool:
        if yes:
            return True
        what = proposal_text(p.cwd, p.commands, p.variables, p.files, p.settings, p.unshielded, max_trials, max_seconds)
        raise ReprotrackError(f"{printable(what)}\nPass yes=True if you trust both records.", "not-confirmed")

    if not (max_trials >= 1 and max_seconds > 0):
        raise ReprotrackError(f"{max_trials} trials in {max_seconds} s is no budget. Raise both above 0.", "bad-option")
    old, new = _open(baseline), _open(candidate)
    comparison = compare_records(old, new)
    found = explain_records(old, new, confirm=confirm, budget=Budget(max_trials, max_seconds), comparison=comparison)
    body = explanation_json(found)
    text = explanation_text(body)
    if not found.interrupted and old.info.id != new.info.id:
        causes = [cause.id for cause in found.causes]
        for line in log_explanation(new, found.outcome, causes, body, text, comparison=comparison):
            _warn(line)
    return Explanation(body, text)

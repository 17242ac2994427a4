"""Records and comparisons as pandas frames. An empty frame still has its columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from reprotrack.diff.growth import step_growth
from reprotrack.errors import ReprotrackError
from reprotrack.results.comparison import Comparison, GrowthPoint
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import ENDS_STEP

if TYPE_CHECKING:
    import pandas as pd

_GROWTH = {
    "step": "int64",
    "differs": "bool",
    "baseline_loss": "float64",
    "candidate_loss": "float64",
    "loss_ulp": "UInt64",
    "output_ulp": "UInt64",
    "sites_differing": "Int64",
}


def _frame(rows: Iterable[Sequence[Any]], columns: dict[str, str]) -> pd.DataFrame:
    import pandas as pd

    # Column by column, because a row with a None in it would turn 64-bit integers into floats.
    values = list(zip(*rows, strict=True)) or [()] * len(columns)
    typed = zip(columns.items(), values, strict=True)
    return pd.DataFrame({name: pd.Series(list(column), dtype=dtype) for (name, dtype), column in typed})


def steps_frame(record: Record) -> pd.DataFrame:
    """A row for each step of each trace. `whole` is False for what followed the last optimizer step."""
    rows = (
        (key, trace.rank, number, f"{digest:016x}", loss, seconds, sites, bool(flags & ENDS_STEP))
        for key, trace in record.traces.items()
        for number, (digest, flags, loss, seconds, sites) in enumerate(trace.steps.tolist())
    )
    numbers = {"loss": "float64", "seconds": "float64", "digests": "int64", "whole": "bool"}
    return _frame(rows, {"trace": "string", "rank": "int64", "step": "int64", "hash": "string", **numbers})


def sites_frame(record: Record, step: int = 0) -> pd.DataFrame:
    """A row for each digest of one step, in the order taken. A negative step counts from the end."""
    if not -record.steps <= step < record.steps:
        raise ReprotrackError(f'"{record.info.name}" has {record.steps:,} steps, so no step {step}.', "unknown-step")
    number = step % record.steps
    rows = (
        (key, trace.rank, number, *entry.site[:3], entry.call, entry.site.no_grad, *entry.form, f"{entry.digest:016x}")
        for key, trace in record.traces.items()
        for entry in trace.entries(number)
    )
    where = {"trace": "string", "rank": "int64", "step": "int64", **dict.fromkeys(("phase", "site", "path"), "string")}
    what = {"call": "int64", "no_grad": "bool", "dtype": "string", "shape": "object", "digest": "string"}
    return _frame(rows, where | what)


def facts_frame(record: Record) -> pd.DataFrame:
    rows = ((fact.id, fact.category, fact.value, fact.unknown, fact.changes) for fact in record.facts.values())
    return _frame(rows, {**dict.fromkeys(("id", "category", "value", "unknown"), "string"), "changes": "object"})


def suspects_frame(comparison: Comparison, *, folded: bool = False) -> pd.DataFrame:
    """Most likely first. `folded` appends the differences that should not matter."""
    rows = (
        (item.id, item.category, item.baseline, item.candidate, item.reason, item.echo_of, is_folded)
        for is_folded, items in ((False, comparison.suspects), (True, comparison.folded if folded else ()))
        for item in items
    )
    texts = ("id", "category", "baseline", "candidate", "reason", "echo_of")
    return _frame(rows, {**dict.fromkeys(texts, "string"), "folded": "bool"})


def _growth(points: Iterable[GrowthPoint]) -> pd.DataFrame:
    rows = (
        (p.step, p.differs, p.baseline_loss, p.candidate_loss, p.loss_ulp, p.max_ulp, p.differing_sites) for p in points
    )
    return _frame(rows, _GROWTH)


def growth_frame(comparison: Comparison) -> pd.DataFrame:
    """At most 96 steps, dense around the first divergence."""
    return _growth(comparison.growth)


def every_step_frame(baseline: Record, candidate: Record) -> pd.DataFrame:
    """The same figures for every step that both runs have."""
    return _growth(step_growth(baseline, candidate))

"""Records and comparisons as pandas frames. An empty frame still has its columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from reprotrack.errors import ReprotrackError
from reprotrack.results.comparison import GrowthPoint, Suspect
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import ENDS_STEP

if TYPE_CHECKING:
    import pandas as pd


def steps_frame(record: Record) -> pd.DataFrame:
    """A row for each step of each trace. `whole` is False for what followed the last optimizer step."""
    rows = []
    for key, trace in record.traces.items():
        for number, (step_hash, flags, loss, seconds, digests) in enumerate(
            trace.steps[: trace.computing_steps].tolist()
        ):
            rows.append((key, trace.rank, number, f"{step_hash:016x}", loss, seconds, digests, bool(flags & ENDS_STEP)))
    place = {"trace": "string", "rank": "int64", "step": "int64"}
    return _frame(rows, **place, hash="string", loss="float64", seconds="float64", digests="int64", whole="bool")


def sites_frame(record: Record, step: int = 0) -> pd.DataFrame:
    """A row for each digest of one step, in the order taken. A negative step counts from the end."""
    if not -record.steps <= step < record.steps:
        raise ReprotrackError(f'"{record.info.name}" has {record.steps:,} steps, so no step {step}.', "unknown-step")
    number = step % record.steps
    rows = []
    for key, trace in record.traces.items():
        for site, call, form, digest, _ in trace.entries(number):
            where = (key, trace.rank, number, site.phase, site.name, site.path, call, site.no_grad)
            rows.append((*where, form.dtype, form.shape, f"{digest:016x}"))
    place = {"trace": "string", "rank": "int64", "step": "int64", "phase": "string", "site": "string", "path": "string"}
    return _frame(rows, **place, call="int64", no_grad="bool", dtype="string", shape="object", digest="string")


def facts_frame(record: Record) -> pd.DataFrame:
    rows = ((fact.id, fact.category, fact.value, fact.unknown, fact.changes) for fact in record.facts.values())
    return _frame(rows, id="string", category="string", value="string", unknown="string", changes="object")


def suspects_frame(suspects: Iterable[Suspect]) -> pd.DataFrame:
    """Its column `folded` is always False: folded differences are no suspects."""
    rows = (
        (suspect.id, suspect.category, suspect.baseline, suspect.candidate, suspect.reason, suspect.echo_of, False)
        for suspect in suspects
    )
    texts = dict.fromkeys(("id", "category", "baseline", "candidate", "reason", "echo_of"), "string")
    return _frame(rows, **texts, folded="bool")


def growth_frame(points: Iterable[GrowthPoint]) -> pd.DataFrame:
    rows = []
    for point in points:
        losses = point.baseline_loss, point.candidate_loss, point.loss_ulp
        counts = point.baseline_losses, point.candidate_losses
        errors = point.output_error, point.gradient_error, point.weight_error
        rows.append((point.step, point.differs, *losses, point.max_ulp, point.differing_sites, *counts, *errors))
    loss = {"baseline_loss": "float64", "candidate_loss": "float64", "loss_ulp": "UInt64"}
    more = dict.fromkeys(("baseline_losses", "candidate_losses"), "int64")
    more |= dict.fromkeys(("output_error", "gradient_error", "weight_error"), "float64")
    return _frame(rows, step="int64", differs="bool", **loss, output_ulp="UInt64", sites_differing="Int64", **more)


def _frame(rows: Iterable[Sequence[object]], /, **dtypes: str) -> pd.DataFrame:
    import pandas as pd

    # Column by column, because a row with a None in it would turn 64-bit integers into floats.
    table = list(rows)
    columns = {}
    for index, (name, dtype) in enumerate(dtypes.items()):
        columns[name] = pd.Series([row[index] for row in table], dtype=dtype)
    return pd.DataFrame(columns)

"""What a user should know beside the verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.context import differing_generators
from reprotrack.diff.measure import kept_values
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import to_float64
from reprotrack.results.comparison import Divergence
from reprotrack.schema.record import Record
from reprotrack.schema.run import Note
from reprotrack.schema.trace_format import HAS_LOSS

_OUTPUTS_CHECKED = 8


def record_notes(baseline: Record, candidate: Record, diverged: bool) -> Iterator[Note]:
    if baseline.info.id == candidate.info.id:
        yield Note("same-run", "Both sides are one and the same run.")
    for side, record, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        if diverged and record.incomplete:
            yield Note("incomplete", f"The {side} is incomplete: {record.incomplete}.")
        for note in record.notes:
            if note.gap:
                continue  # `incomplete` has said it
            if note not in other.notes:
                yield replace(note, text=f"In the {side}: {note.text}")
            elif side == "baseline":
                yield note


def trace_notes(pair: TracePair, first: Divergence | None) -> Iterator[Note]:
    if pair.end == pair.offset:
        return
    a, b = (
        np.flatnonzero(np.isnan(rows["loss"]) & (rows["flags"] & HAS_LOSS != 0)) + pair.offset
        for rows in pair.rows(pair.offset, pair.end)
    )
    if len(a) and len(b) and a[0] == b[0]:
        same = ", with the same bits" if first is None or first.step > a[0] else ""
        yield Note("nan", f"The loss is NaN at step {a[0]} in both runs{same}.")
    else:
        for side, steps in (("baseline", a), ("candidate", b)):
            if len(steps):
                yield Note("nan", f"The {side}'s loss is NaN at step {steps[0]}.")
    if first:
        return
    if not len(a) and (name := _output_with_nan(pair)):
        yield Note("nan", f"{name} holds NaN in both runs, with the same bits.")
    if len(pair.a) == len(pair.b) + pair.offset:
        for generator in differing_generators(pair, pair.end - 1):
            if generator.moved:
                text = f"The {generator.name} generator was drawn from and ended in another state"
                yield Note("generator-state", f"{text}, so longer runs may diverge.")


def _output_with_nan(pair: TracePair) -> str | None:
    step = pair.step(pair.end - 1)
    for number in step.in_phase("forward", "watch")[-_OUTPUTS_CHECKED:].tolist():
        entry = step.entries(number)[0]
        values = kept_values(step.a.trace, entry)
        is_float = values is not None and DTYPES[entry.form.dtype].kind == "float"
        if values is not None and is_float and np.isnan(to_float64(values, entry.form.dtype)).any():
            return step.locate(entry).label
    return None

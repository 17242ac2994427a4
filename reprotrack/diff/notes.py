"""What a user should know beside the verdict."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.context import differing_generators
from reprotrack.diff.divergence import Scan
from reprotrack.diff.measure import kept_values
from reprotrack.diff.pairing import StepPair
from reprotrack.numerics.ulp import holds_nan
from reprotrack.results.comparison import Divergence
from reprotrack.schema.record import Record
from reprotrack.schema.run import Note
from reprotrack.schema.selection import names_result
from reprotrack.schema.sites import NEVER_CALLED, SAVED_VALUES
from reprotrack.schema.trace import StepLosses

_OUTPUTS_CHECKED = 8  # for NaN, at the end of the last step


def record_notes(baseline: Record, candidate: Record, first: Divergence | None) -> Iterator[Note]:
    """Passes on the records' own notes. One that both have is given once."""
    if baseline.info.id == candidate.info.id:
        yield Note("same-run", "Both sides are one and the same run.")
    for side, record, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        if first and record.incomplete:  # without a divergence, the verdict's reason says it
            yield Note("incomplete", f"The {side} is incomplete: {record.incomplete}.")
        for note in record.notes:
            if note.gap:
                continue  # `incomplete` has said it
            if note not in other.notes:
                yield replace(note, text=f"In the {side}: {note.text}")
            elif side == "baseline":
                yield note


def format_notes(baseline: Record, candidate: Record) -> Iterator[Note]:
    if baseline.info.format != candidate.info.format:
        older = "baseline" if baseline.info.format == 1 else "candidate"
        text = f"The {older} has format 1, so final weights, saved values and written files were not compared."
        yield Note("older-format", text)


def result_notes(baseline: Record, candidate: Record, scanned: Scan) -> Iterator[Note]:
    for extra in scanned.extras:
        at = extra.first
        what = f"saved {at.file or 'values'} in step {at.step}" if at.phase == "saved" else f"has the unused {at.site}"
        yield Note("one-sided-result", f"Only the {extra.side} {what}, so that was not compared.")
    for side, record, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        saved = [
            site for site in (record.side.sites if record.side and not other.side else ()) if site.phase == "saved"
        ]
        if saved:
            yield Note(
                "one-sided-result", f"Only the {side} saved {saved[0].file or 'values'}, so that was not compared."
            )
    first = scanned.first
    if first and (first.phase == "saved" or first.path in (SAVED_VALUES, NEVER_CALLED)):
        option = shlex.quote(f"--ignore={first.site if first.phase == 'file' else first.label}")
        yield Note("may-vary", f"If this value is meant to vary, as a time does, {option} leaves it out.")
    sites = [site for record in (baseline, candidate) for trace in record.all_traces.values() for site in trace.sites]
    for pattern in (baseline.selection or candidate.selection).ignored:
        if not any(names_result(pattern, site) for site in sites):
            yield Note("nothing-ignored", f'"{pattern}" names no result of either run, so it leaves nothing out.')


def trace_notes(traces: TracePair, first: Divergence | None) -> Iterator[Note]:
    """Points out NaN, and what makes equal runs less reassuring than they seem."""
    if not traces.computed_steps:
        return
    baseline, candidate = traces.losses(traces.offset, traces.end)
    baseline_nan = _first_nan_loss(baseline, traces.offset)
    candidate_nan = _first_nan_loss(candidate, traces.offset)
    yield from _nan_loss_notes(baseline_nan, candidate_nan, first)
    if first:
        return
    if baseline_nan is None:
        yield from _nan_output_notes(traces.step(traces.computed_steps[-1]))
    if traces.baseline.trace.computing_steps == traces.candidate.trace.computing_steps + traces.offset:
        yield from _generator_notes(traces)


def _first_nan_loss(losses: StepLosses, first_step: int) -> int | None:
    found = np.flatnonzero(losses.has_nan)
    return first_step + int(found[0]) if len(found) else None


def _nan_loss_notes(baseline_step: int | None, candidate_step: int | None, first: Divergence | None) -> Iterator[Note]:
    if baseline_step is not None and baseline_step == candidate_step:
        text = f"The loss is NaN at step {baseline_step} in both runs"
        if first is None or first.step > baseline_step:
            text += ", with the same bits"
        yield Note("nan", f"{text}.")
        return
    for side, step in (("baseline", baseline_step), ("candidate", candidate_step)):
        if step is not None:
            yield Note("nan", f"The {side}'s loss is NaN at step {step}.")


def _nan_output_notes(step: StepPair) -> Iterator[Note]:
    for pair in step.in_phase("forward", "watch")[-_OUTPUTS_CHECKED:].tolist():
        entry, _ = step.entries(pair)
        values = kept_values(step.baseline.trace, entry)
        if values is not None and holds_nan(values, entry.form.dtype):
            yield Note("nan", f"{step.locate(entry).label} holds NaN in both runs, with the same bits.")
            return


def _generator_notes(traces: TracePair) -> Iterator[Note]:
    for generator in differing_generators(traces, traces.computed_steps[-1]):
        if generator.moved:
            text = f"The {generator.name} generator was drawn from and ended in another state"
            yield Note("generator-state", f"{text}, so longer runs may diverge.")

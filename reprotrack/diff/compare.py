"""Judges a candidate against a baseline."""

from __future__ import annotations

from dataclasses import replace

from reprotrack.diff.align import TracePair, trace_pairs
from reprotrack.diff.divergence import Scan, scan
from reprotrack.diff.measure import measure
from reprotrack.diff.notes import record_notes, trace_notes
from reprotrack.diff.ranking.evidence import gather
from reprotrack.diff.ranking.suspects import rank, unranked
from reprotrack.diff.replicas import replica_mismatch
from reprotrack.diff.resume import restart_step, unrestored
from reprotrack.diff.spread import spread
from reprotrack.diff.verdict import judge
from reprotrack.numerics.difference import Tolerance
from reprotrack.results.comparison import (
    Comparison,
    Divergence,
    Measurement,
    ReplicaMismatch,
    Resume,
    Side,
    SiteMap,
    Subject,
)
from reprotrack.schema.record import Record
from reprotrack.schema.run import Note
from reprotrack.schema.trace_format import ENDS_STEP

_LISTED_SITES = 20
_SEARCHED_SITES = 2_000  # for one that was kept


def compare_records(
    baseline: Record, candidate: Record, *, tolerance: Tolerance | None = None, resumed: bool = False
) -> Comparison:
    """`resumed` says that the candidate restarted from a checkpoint, so that its missing first steps are no gap."""
    if tolerance == Tolerance():
        tolerance = None
    offset, notes = _offset(baseline, candidate, resumed)
    pairs = trace_pairs(baseline, candidate, offset)
    found = scan(pairs, tolerance=tolerance)
    judgement = judge(baseline, candidate, pairs, found, tolerance)
    first, shown = found.first, found.pair or next(iter(pairs), None)
    site_map, growth = spread(shown, first) if shown else (SiteMap(), ())
    notes += [*record_notes(baseline, candidate, first is not None), *(trace_notes(shown, first) if shown else ())]
    comparison = Comparison(
        subject(baseline),
        subject(candidate),
        judgement.verdict,
        judgement.reason,
        first_divergence=first,
        beyond_tolerance=judgement.beyond,
        steps_compared=max((pair.end - pair.offset for pair in pairs), default=0),
        growth=growth,
        site_map=site_map,
        gaps=found.gaps,
        replicas=_replicas(baseline, candidate),
        tolerance=tolerance,
        notes=tuple(notes),
    )
    if offset:
        comparison = _as_resume(comparison, candidate, found, offset, resumed)
    if not first or not found.pair:
        return replace(comparison, folded=unranked(baseline, candidate))
    evidence = gather(baseline, candidate, found.pair, first, found.gaps)
    suspects, folded = rank(baseline, candidate, evidence)
    comparison = replace(comparison, suspects=suspects, folded=folded)
    return _with_sizes(comparison, found.pair, first)


def _offset(baseline: Record, candidate: Record, resumed: bool) -> tuple[int, list[Note]]:
    """The baseline's step to set against the candidate's step 0."""
    step = restart_step(baseline, candidate)
    if step is None:
        if restart_step(candidate, baseline):
            return 0, [Note("resume", "The baseline began with weights from the candidate's run: swap the two.")]
        unmatched = "The candidate's first weights are those of no later step of the baseline, so both count from 0."
        return 0, [Note("resume", unmatched)] if resumed else []
    steps = [
        max(int((trace.steps["flags"] & ENDS_STEP).sum()) for trace in r.traces.values()) for r in (baseline, candidate)
    ]
    start = f"The candidate began with the weights that the baseline had after step {step - 1}"
    if step >= steps[0]:
        return 0, [Note("resume", f"{start}, its last. Did it load the baseline's checkpoint?")]
    if steps[0] == steps[1] and not resumed:
        return 0, [Note("resume", f"{start}, yet ran as many steps. --resumed compares it from step {step} on.")]
    return step, []


def _as_resume(comparison: Comparison, candidate: Record, found: Scan, step: int, accepted: bool) -> Comparison:
    missing = tuple(unrestored(candidate, found.pair, found.first)) if found.pair and found.first else ()
    comparison = replace(comparison, resume=Resume(step, missing, faithful=comparison.verdict == "identical"))
    if comparison.exit_code:
        return comparison
    overlap = "bit for bit equal" if comparison.verdict == "identical" else "within the tolerance"
    reason = f"from step {step} to the end the runs are {overlap}"
    if accepted:
        return replace(comparison, reason=reason)
    return replace(comparison, verdict="inconclusive", reason=f"{reason}, but the candidate lacks the steps before")


def subject(record: Record) -> Subject:
    return Subject(record.info.name, record.info.id, str(record.folder), record.steps, record.incomplete)


def _replicas(baseline: Record, candidate: Record) -> tuple[ReplicaMismatch, ...]:
    sides: dict[Side, Record] = {"baseline": baseline, "candidate": candidate}
    return tuple(replace(found, side=side) for side, record in sides.items() if (found := replica_mismatch(record)))


def _with_sizes(comparison: Comparison, pair: TracePair, first: Divergence) -> Comparison:
    step = pair.step(first.step)
    unmeasured = not (first.difference and first.difference.differing)
    return replace(
        comparison,
        differing_sites=tuple(measure(step, int(n), comparison.tolerance) for n in step.differing[:_LISTED_SITES]),
        nearest_measured=_nearest_measured(pair, first.step) if unmeasured else None,
        steps_differing=int((pair.unequal_steps() >= first.step).sum()),
    )


def _nearest_measured(pair: TracePair, start: int) -> Measurement | None:
    budget = _SEARCHED_SITES
    for step in pair.unequal_pairs(start):
        for number in step.differing[:budget].tolist():
            found = measure(step, number)
            if found.difference and found.difference.differing:
                return found
        budget -= max(10, len(step.differing))
        if budget <= 0:
            break
    return None

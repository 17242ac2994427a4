"""Judges a candidate against a baseline."""

from __future__ import annotations

from dataclasses import replace

from reprotrack.diff.align import TracePair, trace_pairs
from reprotrack.diff.divergence import Scan, scan
from reprotrack.diff.measure import measure
from reprotrack.diff.replicas import replica_mismatch
from reprotrack.diff.result import Comparison, Measurement, ReplicaMismatch, Side, Subject, Suspect
from reprotrack.diff.spread import spread
from reprotrack.diff.verdict import judge
from reprotrack.numerics.difference import Tolerance
from reprotrack.schema.record import Record

_LISTED_SITES = 20
_SEARCHED_SITES = 2_000  # for one that was kept


def compare_records(
    baseline: Record, candidate: Record, *, tolerance: Tolerance | None = None, resumed: bool = False
) -> Comparison:
    """`resumed` says that the candidate restarted from a checkpoint, so that its missing first steps are no gap."""
    if tolerance == Tolerance():
        tolerance = None
    pairs = trace_pairs(baseline, candidate)
    found = scan(pairs, tolerance=tolerance)
    judgement = judge(baseline, candidate, pairs, found, tolerance)
    shown = found.pair or next(iter(pairs), None)
    comparison = Comparison(
        subject(baseline),
        subject(candidate),
        judgement.verdict,
        judgement.reason,
        first_divergence=found.first,
        beyond_tolerance=judgement.beyond,
        steps_compared=max((pair.end - pair.offset for pair in pairs), default=0),
        gaps=found.gaps,
        replicas=_replicas(baseline, candidate),
        tolerance=tolerance,
    )
    if shown:
        site_map, growth = spread(shown, found.first)
        comparison = replace(comparison, site_map=site_map, growth=growth)
    differences = []
    for name in sorted(baseline.facts.keys() | candidate.facts.keys()):
        a, b = baseline.facts.get(name), candidate.facts.get(name)
        if not (a and b) or (a.value, a.changes) != (b.value, b.changes):
            category = (a or candidate.facts[name]).category
            differences.append(Suspect(name, category, a and a.value, b and b.value, "it differs"))
    if not found.first:
        return replace(comparison, folded=tuple(differences))
    return replace(_with_sizes(comparison, found), suspects=tuple(differences))


def subject(record: Record) -> Subject:
    return Subject(record.info.name, record.info.id, str(record.folder), record.steps, record.incomplete)


def _replicas(baseline: Record, candidate: Record) -> tuple[ReplicaMismatch, ...]:
    sides: dict[Side, Record] = {"baseline": baseline, "candidate": candidate}
    return tuple(replace(found, side=side) for side, record in sides.items() if (found := replica_mismatch(record)))


def _with_sizes(comparison: Comparison, found: Scan) -> Comparison:
    first, pair = found.first, found.pair
    if not first or not pair:
        return comparison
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

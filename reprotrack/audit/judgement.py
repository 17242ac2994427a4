"""The rules that turn a job's records into a verdict."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reprotrack.audit.baselines import BaselineLost, blessings, open_baseline
from reprotrack.audit.order import Order
from reprotrack.diff.compare import compare_records
from reprotrack.facts.table import describe
from reprotrack.numerics.difference import Tolerance
from reprotrack.report.comparison import change_text, count, place_text
from reprotrack.results.audit import Blessing, Key, Verdict
from reprotrack.results.comparison import Comparison
from reprotrack.schema.record import Record
from reprotrack.store.failures import StoreError
from reprotrack.store.tracking import connect

_WORST_FIRST = ("diverged", "inconclusive", "within_tolerance", "identical")
_NOTED_CHANGES = 5


@dataclass(frozen=True)
class Finding:
    verdict: Verdict  # "blessed" means fit to be blessed
    summary: str
    record: Record  # the repeat that stands for the job
    against: Record | None = None
    comparison: Comparison | None = None
    blessing: Blessing | None = None
    notes: tuple[str, ...] = ()
    next: str | None = None


def judge(records: Sequence[Record], key: Key, tolerance: Tolerance | None, order: Order) -> Finding:
    if problem := _unfit(records, tolerance):
        return problem
    first = records[0]
    blessing = None
    try:
        if not order.parent:
            return _without_store(first, order, "the MLflow store cannot be used")
        with connect() as store:
            earlier = blessings(store, key)
            blessing = earlier[-1] if earlier else None
            baseline = open_baseline(store, blessing) if blessing else None
            elsewhere = [] if blessing else blessings(store, job=key.job)
    except BaselineLost as lost:
        if order.bless:
            return Finding("blessed", f"now the baseline on {key.platform}", first, notes=(f"Before, {lost.message}.",))
        return Finding("baseline_lost", lost.message, first, blessing=blessing, next=_bless_hint(first))
    except StoreError as error:
        return _without_store(first, order, error.problem)

    if baseline is None:
        if order.bless:
            return Finding("blessed", f"now the baseline on {key.platform}", first)
        return _no_baseline(first, key, elsewhere)
    found = _against(baseline, records, tolerance)
    if order.bless:
        summary = f"now the baseline on {key.platform}; against the one before: {found.summary}"
        return replace(found, verdict="blessed", summary=summary, blessing=blessing, notes=(), next=None)
    return replace(found, blessing=blessing)


def _unfit(records: Sequence[Record], tolerance: Tolerance | None) -> Finding | None:
    """What needs no baseline: each repeat must be whole, and agree with the first."""
    first = records[0]
    for record in records:
        if why := record.incomplete:
            hint = ("If its exit code is all that counts, give the job `check: true`.",) if not record.traces else ()
            return Finding("inconclusive", f"nothing can be vouched for: {why}", record, notes=hint)
    for number, record in enumerate(records[1:], 2):
        if record.hash != first.hash:
            found = compare_records(first, record, tolerance=tolerance)
            if found.exit_code:
                summary = f"repeat {number} disagrees with the first: {_where(found)}"
                explain = shlex.join(["reprotrack", "explain", first.info.id[:12], record.info.id[:12]])
                return Finding("repeats_differ", summary, record, first, found, next=explain)
    return None


def _without_store(record: Record, order: Order, problem: str) -> Finding:
    if order.bless:
        later = shlex.join(["reprotrack", "bless", str(record.folder)])
        return Finding("tracking_down", f"recorded but not blessed: {problem}", record, next=later)
    return Finding("tracking_down", f"recorded but not compared: {problem}", record)


def _no_baseline(record: Record, key: Key, elsewhere: Sequence[Blessing]) -> Finding:
    others = dict.fromkeys(f"{blessing.key.platform} (suite {blessing.key.suite})" for blessing in elsewhere)
    notes = (f"This job has a baseline only on {', '.join(others)}.",) if others else ()
    return Finding("no_baseline", f"no baseline on {key.platform}", record, notes=notes, next=_bless_hint(record))


def _bless_hint(record: Record) -> str:
    return f'reprotrack bless {record.info.id[:12]} -m "WHY"   (if these numbers are right)'


def _against(baseline: Record, records: Sequence[Record], tolerance: Tolerance | None) -> Finding:
    """Repeats that agree within a tolerance can still be on both sides of it from the baseline, so the worst counts."""
    distinct = {record.hash: record for record in reversed(records)}.values()
    judged = [(compare_records(baseline, record, tolerance=tolerance), record) for record in distinct]
    found, record = min(judged, key=lambda pair: _WORST_FIRST.index(pair[0].verdict))
    summaries = {
        "identical": f"identical in {count(found.steps_compared, 'step')}",
        "within_tolerance": f"within tolerance; it differs from {_first_place(found)}",
        "diverged": f"diverged: {_where(found)}",
        "inconclusive": found.reason,
    }
    if found.exit_code:
        return Finding(found.verdict, summaries[found.verdict], record, baseline, found, next=_bless_hint(record))
    notes = _changes(found, baseline, record)
    return Finding(found.verdict, summaries[found.verdict], record, baseline, found, notes=notes)


def _first_place(found: Comparison) -> str:
    return place_text(found.first_divergence) if found.first_divergence else ""


def _where(found: Comparison) -> str:
    first = found.first_divergence
    if not first or found.beyond_tolerance or found.verdict != "diverged":
        return found.reason
    size = f" ({'at least' if first.sampled else 'max'} {first.max_ulp:,} ULP)" if first.max_ulp is not None else ""
    return f"first at {place_text(first)}{size}"


def _changes(found: Comparison, *records: Record) -> tuple[str, ...]:
    """What changed although the job passes."""
    facts = [fact for fact in (*found.suspects, *found.folded) if not describe(fact.id).harmless]
    if not facts:
        return ()
    facts.sort(key=lambda fact: -describe(fact.id, *(record.facts.get(fact.id) for record in records)).prior)
    shown = "; ".join(f"{fact.id} {change_text(fact.baseline, fact.candidate)}" for fact in facts[:_NOTED_CHANGES])
    more = f"; and {len(facts) - _NOTED_CHANGES} more" if len(facts) > _NOTED_CHANGES else ""
    lead = "Changed, without changing the numbers" if found.verdict == "identical" else "Changed"
    return (f"{lead}: {shown}{more}",)

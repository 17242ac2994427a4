"""The rules that turn a job's records into a verdict.

In this order: every repeat must be whole and agree with the first; a baseline must be found; and every repeat must
agree with that. `--bless` waives the last two, never the first. Against a baseline of format 1, only what that format
holds counts, also between the repeats. For a job that accepts rounding, two runs also agree if `verify` says so.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from reprotrack.audit.baselines import BaselineLost, blessings_of_job, current_blessing, open_baseline
from reprotrack.audit.context import AuditContext
from reprotrack.diff.compare import compare_records
from reprotrack.errors import swallowed
from reprotrack.facts.table import describe
from reprotrack.numerics.difference import Tolerance
from reprotrack.report.verification import in_brief
from reprotrack.report.wording import count, fact_text, files_text, place_text, selection_options
from reprotrack.results.audit import BaselineKey, Blessing, JobVerdict
from reprotrack.results.comparison import Comparison, Suspect
from reprotrack.results.verification import Verification
from reprotrack.schema.record import Record
from reprotrack.store.failures import StoreError
from reprotrack.store.tracking import connect

_WORST_FIRST = ("diverged", "inconclusive", "rounding", "within_tolerance", "identical")
_NOTED_CHANGES = 5

# Given where a job accepts rounding. It gives None if the reruns are not allowed, or could not start.
Verify = Callable[[Record, Record, Comparison], Verification | None]


@dataclass(frozen=True)
class JobJudgement:
    verdict: JobVerdict  # "blessed" means fit to be blessed: storing the blessing is the caller's job
    summary: str
    record: Record  # the repeat that stands for the job
    reference: Record | None = None  # what it was compared with: the baseline, or the first repeat
    comparison: Comparison | None = None
    blessing: Blessing | None = None  # of the baseline
    notes: tuple[str, ...] = ()
    next: str | None = None
    verification: Verification | None = None  # of `comparison`


def judge(
    repeats: Sequence[Record],
    key: BaselineKey,
    tolerance: Tolerance | None,
    context: AuditContext,
    verify: Verify | None = None,
) -> JobJudgement:
    fault = fault_in_repeats(repeats, tolerance, verify)
    if fault is None:
        return _judge_sound_repeats(repeats, key, tolerance, context, verify)
    if context.options.bless or fault_in_repeats([record.as_format_1 for record in repeats], tolerance):
        return fault
    judgement = _judge_sound_repeats(repeats, key, tolerance, context, verify)
    if judgement.reference is None or judgement.reference.info.format != 1:
        return fault
    return replace(judgement, notes=(*judgement.notes, f"Beyond what the baseline holds, {fault.summary}."))


def _judge_sound_repeats(
    repeats: Sequence[Record],
    key: BaselineKey,
    tolerance: Tolerance | None,
    context: AuditContext,
    verify: Verify | None,
) -> JobJudgement:
    first = repeats[0]
    blesses = context.options.bless
    if not context.parent_run_id:
        return _without_store(first, "the MLflow store cannot be used", blesses)
    to_be_blessed = JobJudgement("blessed", f"now the baseline on {key.platform}", first)
    try:
        with connect() as store:
            blessing = current_blessing(store, key)
            if blessing is None and blesses:
                return to_be_blessed
            if blessing is None:
                return _no_baseline(first, key, blessings_of_job(store, key.job))
            baseline = open_baseline(store, blessing)
    except BaselineLost as lost:
        if blesses:
            return replace(to_be_blessed, notes=(f"Before, {lost.message}.",))
        return JobJudgement("baseline_lost", lost.message, first, blessing=lost.blessing, next=_offer_blessing(first))
    except StoreError as error:
        swallowed(error)
        return _without_store(first, error.problem, blesses)

    judgement = replace(judge_against(baseline, repeats, tolerance, None if blesses else verify), blessing=blessing)
    if blesses:
        summary = f"{to_be_blessed.summary}; against the one before: {judgement.summary}"
        return replace(judgement, verdict="blessed", summary=summary, notes=(), next=None)
    return judgement


def fault_in_repeats(
    repeats: Sequence[Record], tolerance: Tolerance | None, verify: Verify | None = None
) -> JobJudgement | None:
    """None if every repeat is whole and agrees with the first."""
    for record in repeats:
        if why := record.incomplete:
            notes = () if record.traces else ("If its exit code is all that counts, give the job `check: true`.",)
            return JobJudgement("inconclusive", f"nothing can be vouched for: {why}", record, notes=notes)
    first, *others = repeats
    for number, record in enumerate(others, 2):
        if record.hash == first.hash and not record.selection.results:
            continue
        comparison = compare_records(first, record, tolerance=tolerance)
        verification = verify(first, record, comparison) if verify and not _passes(comparison) else None
        if not (_passes(comparison) or _is_rounding(verification)):
            summary = f"repeat {number} disagrees with the first: {_disagreement(comparison)}"
            refs = [_short_id(first), _short_id(record)]
            explain = shlex.join(["reprotrack", "explain", *refs, *selection_options(record.selection)])
            return JobJudgement(
                "repeats_differ", summary, record, first, comparison, next=explain, verification=verification
            )
    return None


def judge_against(
    baseline: Record, repeats: Sequence[Record], tolerance: Tolerance | None, verify: Verify | None = None
) -> JobJudgement:
    """The worst repeat counts: two that agree within a tolerance need not both be within it of the baseline."""
    first_by_hash: dict[str, Record] = {}
    for record in repeats:
        first_by_hash.setdefault(record.hash, record)  # their results are equal, or the repeats had a fault
    judgements = [_judge_repeat(baseline, record, tolerance, verify) for record in first_by_hash.values()]
    return min(judgements, key=lambda judgement: _WORST_FIRST.index(judgement.verdict))


def bless_later(record: Record) -> str:
    """The command for a run that could not be blessed now."""
    return shlex.join(["reprotrack", "bless", str(record.folder)])


def _judge_repeat(baseline: Record, record: Record, tolerance: Tolerance | None, verify: Verify | None) -> JobJudgement:
    comparison = compare_records(baseline, record, tolerance=tolerance)
    judgement = JobJudgement(comparison.verdict, _summary(comparison), record, baseline, comparison)
    if _passes(comparison):
        return replace(
            judgement, notes=(*_notes_on_coverage(comparison), *_notes_on_changes(comparison, baseline, record))
        )
    verification = verify(baseline, record, comparison) if verify else None
    judgement = replace(judgement, verification=verification)
    if verification and _is_rounding(verification):
        notes = _notes_on_changes(comparison, baseline, record)
        return replace(judgement, verdict="rounding", summary=f"rounding only, {in_brief(verification)}", notes=notes)
    return replace(judgement, next=_offer_blessing(record))


def _is_rounding(verification: Verification | None) -> bool:
    return verification is not None and verification.judgement == "rounding"


def _passes(comparison: Comparison) -> bool:
    return comparison.verdict in ("identical", "within_tolerance")


def _without_store(record: Record, problem: str, blesses: bool) -> JobJudgement:
    if blesses:
        return JobJudgement("tracking_down", f"recorded but not blessed: {problem}", record, next=bless_later(record))
    return JobJudgement("tracking_down", f"recorded but not compared: {problem}", record)


def _no_baseline(record: Record, key: BaselineKey, elsewhere: Sequence[Blessing]) -> JobJudgement:
    judgement = JobJudgement("no_baseline", f"no baseline on {key.platform}", record, next=_offer_blessing(record))
    if not elsewhere:
        return judgement
    places = dict.fromkeys(f"{blessing.platform} (suite {blessing.suite})" for blessing in elsewhere)
    return replace(judgement, notes=(f"This job has a baseline only on {', '.join(places)}.",))


def _offer_blessing(record: Record) -> str:
    return f'reprotrack bless {_short_id(record)} -m "WHY"   (if these numbers are right)'


def _short_id(record: Record) -> str:
    return record.info.id[:12]


def _summary(comparison: Comparison) -> str:
    if comparison.verdict == "identical":
        return f"identical in {count(comparison.steps_compared, 'step')}"
    if comparison.verdict == "diverged":
        return f"diverged: {_disagreement(comparison)}"
    if comparison.verdict == "within_tolerance" and comparison.first_divergence:
        how = ", by estimates" if comparison.tensors_estimated else ""
        return f"within tolerance{how}; it differs from {place_text(comparison.first_divergence)}"
    return comparison.reason


def _disagreement(comparison: Comparison) -> str:
    first = comparison.first_divergence
    if not first or comparison.beyond_tolerance or comparison.verdict != "diverged":
        return comparison.reason
    if first.max_ulp is None:
        return f"first at {place_text(first)}"
    bound = "at least" if first.sampled else "max"
    return f"first at {place_text(first)} ({bound} {first.max_ulp:,} ULP)"


def _notes_on_coverage(comparison: Comparison) -> list[str]:
    """What a job that passes does not vouch for."""
    notes = [
        note.text for note in comparison.notes if note.slug in ("older-format", "one-sided-result", "nothing-ignored")
    ]
    if files := files_text(comparison.files):
        notes.append(f"{files}.")
    return notes


def _notes_on_changes(comparison: Comparison, baseline: Record, record: Record) -> tuple[str, ...]:
    """What changed although the job passes, starting with what is most likely to matter some day."""

    def prior(fact: Suspect) -> float:
        return describe(fact.id, baseline.facts.get(fact.id), record.facts.get(fact.id)).prior

    changed = [fact for fact in (*comparison.suspects, *comparison.folded) if not describe(fact.id).harmless]
    if not changed:
        return ()
    changed.sort(key=prior, reverse=True)
    parts = [fact_text(fact) for fact in changed[:_NOTED_CHANGES]]
    if len(changed) > _NOTED_CHANGES:
        parts.append(f"and {len(changed) - _NOTED_CHANGES} more")
    lead = "Changed, without changing the numbers" if comparison.verdict == "identical" else "Changed"
    return (f"{lead}: {'; '.join(parts)}",)

"""A comparison in words: the answer first, the next command last."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence

from reprotrack.report.comparison_json import comparison_json
from reprotrack.report.explanation import cause_text
from reprotrack.report.wording import (
    WHAT_VERIFY_ASKS,
    change_text,
    count,
    covered_text,
    error_text,
    fact_text,
    files_text,
    instead_of_explain,
    labelled,
    no_suspect_lines,
    one_line,
    place_text,
    replica_text,
    rerun_commands,
    run_refs,
    selection_options,
    size_text,
    spread_text,
    state_text,
    verdict_text,
)
from reprotrack.results.comparison import Comparison, Divergence, GrowthPoint, Resume, Suspect
from reprotrack.results.explanation import Explanation
from reprotrack.schema.trace_format import SIDE

__all__ = ["comparison_json", "comparison_text"]

# What fits one screen. `--all` lifts each of these limits.
_SUSPECTS = 5
_LIKELY = 0.1  # a suspect with less than this share of the first one's score is only counted
_DETAILED_SUSPECTS = 2  # whose changed keys or lines are shown
_DETAIL_LINES = 6
_CHANGED_FACTS = 3
_ARRAYS = 10

_FULL_VALUE_WIDTH = 400
_SOURCE_LINE_WIDTH = 160


def comparison_text(
    comparison: Comparison,
    *,
    everything: bool = False,
    refs: tuple[str, str] | None = None,
    links: Iterable[str] = (),
    explanation: Explanation | None = None,
) -> str:
    """`refs` are the runs as the user named them, for the next command. `explanation` is an earlier one of the pair."""
    causes = explanation.causes if explanation else ()
    headline = f"{verdict_text(comparison.verdict)}  {comparison.baseline.name} → {comparison.candidate.name}"
    lines = [one_line(headline)]
    lines += labelled("Because", _reason_lines(comparison))
    lines += labelled("Cause", (f"{cause_text(cause)}   (confirmed by reruns)" for cause in causes))
    if comparison.of_arrays:
        lines += _array_lines(comparison, everything)
    else:
        lines += _run_lines(comparison, everything)
    lines += labelled("Note", (note.text for note in comparison.notes))
    lines += links
    if explanation and causes:
        lines += labelled("Fix", explanation.fix)
    else:
        lines += labelled("Next", _next_lines(comparison, refs or run_refs(comparison)))
    return "\n".join(lines)


def _reason_lines(comparison: Comparison) -> Iterator[str]:
    if comparison.verdict == "diverged":
        if comparison.beyond_tolerance:  # otherwise the reason only repeats the first site
            yield comparison.reason
    elif comparison.steps_compared:
        yield f"{comparison.reason} ({count(comparison.steps_compared, 'step')} compared)"
    else:
        yield comparison.reason


def _array_lines(comparison: Comparison, everything: bool) -> Iterator[str]:
    lines = [f"{site.site}  {size_text(site)}" for site in comparison.differing_sites]
    if len(lines) > _ARRAYS and not everything:
        lines[_ARRAYS:] = [f"{len(lines) - _ARRAYS:,} more (--all shows them)"]
    yield from labelled("Arrays", lines)
    if comparison.verdict == "diverged":
        yield from _coverage_lines(comparison)


def _run_lines(comparison: Comparison, everything: bool) -> Iterator[str]:
    first = comparison.first_divergence
    if comparison.resume:
        yield from labelled("Resumed", _resume_lines(comparison.resume))
    if first:
        yield from _divergence_lines(comparison, first)
    yield from labelled("Covered", filter(None, [covered_text(comparison)]))
    if comparison.verdict != "diverged" or everything:
        yield from labelled("Files", _file_lines(comparison, everything))
    replicas = [f"in the {found.side}, {replica_text(found.at, found.other_rank)}" for found in comparison.replicas]
    yield from labelled("Replicas", replicas)
    if everything:
        yield from labelled("Suspects", _all_suspect_lines(comparison))
        yield from labelled("Other", _folded_lines(comparison.folded))
    elif first:
        yield from labelled("Suspects", _likely_suspect_lines(comparison))
    elif comparison.folded:
        yield from labelled("Changed", [_changed_facts_text(comparison.folded)])


def _file_lines(comparison: Comparison, everything: bool) -> Iterator[str]:
    text = files_text(comparison.files, len(comparison.files)) if everything else files_text(comparison.files)
    if text:
        yield f"{text} (--result PATTERN makes files count)"


def _resume_lines(resume: Resume) -> Iterator[str]:
    yield f"the candidate began with the baseline's weights at step {resume.step}; steps are the baseline's"
    for lost in resume.not_restored:
        yield f"not restored: {lost.state} ({lost.reason})"


def _divergence_lines(comparison: Comparison, first: Divergence) -> Iterator[str]:
    place = place_text(first)
    if state := state_text(first):
        place += f"   ({state})"
    sizes = [size_text(first)]
    if first.l2 is None and (nearest := comparison.nearest_measured):
        sizes.append(f"nearest measured: {place_text(nearest)}: {size_text(nearest)}")
    yield from labelled("First at", [place])
    yield from labelled("Size", sizes)
    if first.trace != SIDE:
        yield from labelled("Growth", _growth_lines(comparison, first))
    yield from _coverage_lines(comparison)


def _coverage_lines(comparison: Comparison) -> Iterator[str]:
    return labelled("Coverage", (f"only the {gap.side} has {place_text(gap.first)}" for gap in comparison.gaps))


def _growth_lines(comparison: Comparison, first: Divergence) -> Iterator[str]:
    text = spread_text(comparison)
    later = [point for point in comparison.growth if point.step >= first.step]
    with_losses = [point for point in later if None not in (point.baseline_loss, point.candidate_loss)]
    if with_losses:
        text += f"; {_loss_text(with_losses)}{_sums_text(with_losses[-1])}"
    yield text
    with_errors = [point for point in later if any(point.errors.values())]
    if with_errors:
        last = with_errors[-1]
        errors = ", ".join(f"{name} {error_text(error)}" for name, error in last.errors.items())
        yield f"relative error at step {last.step}: {errors}"


def _sums_text(point: GrowthPoint) -> str:
    """For a step with several backward passes."""
    counts = {"baseline": point.baseline_losses, "candidate": point.candidate_losses}
    sums = [f"the {side}'s is the sum of {losses:,}" for side, losses in counts.items() if losses > 1]
    if sums and point.baseline_losses == point.candidate_losses:
        sums = [f"each is the sum of {point.baseline_losses:,}"]
    return f"; {' and '.join(sums)} backward passes" if sums else ""


def _loss_text(points: Sequence[GrowthPoint]) -> str:
    last = points[-1]
    values = f"{last.baseline_loss:.9g} → {last.candidate_loss:.9g}"
    if last.loss_ulp is None:
        return f"loss is {values} at step {last.step}"
    if last.loss_ulp:
        return f"loss is {last.loss_ulp:,} ULP apart by step {last.step} ({values})"
    peak = max(points, key=lambda point: point.loss_ulp or 0)
    is_equal = last.baseline_loss == last.candidate_loss  # a sum has more digits than its terms' dtype
    state = "equal" if is_equal else "under 1 ULP apart"
    if peak.loss_ulp:
        return f"loss was {peak.loss_ulp:,} ULP apart at step {peak.step} and is {state} at step {last.step}"
    return f"loss is still {state} at step {last.step}"


def _likely_suspect_lines(comparison: Comparison) -> Iterator[str]:
    suspects = comparison.suspects
    likely = [suspect for suspect in suspects[:_SUSPECTS] if suspect.score >= suspects[0].score * _LIKELY]
    for number, suspect in enumerate(likely, 1):
        yield f"{number}. {fact_text(suspect)}   {suspect.reason}"
        if number <= _DETAILED_SUSPECTS:
            changed = [line for line in suspect.lines if line.startswith(("+", "-"))]
            details = _detail_lines(suspect, changed)
            yield from details[:_DETAIL_LINES]
            if len(details) > _DETAIL_LINES:
                yield f"     … {len(details) - _DETAIL_LINES:,} more"
    yield from _no_suspect_lines(comparison)

    left_out = []
    if len(suspects) > len(likely):
        left_out.append(f"{len(suspects) - len(likely):,} less likely")
    if comparison.folded:
        left_out.append(f"{count(len(comparison.folded), 'other difference')} should not affect this site")
    if left_out:
        yield f"{'; '.join(left_out)} (--all shows them)"


def _all_suspect_lines(comparison: Comparison) -> Iterator[str]:
    for number, suspect in enumerate(comparison.suspects, 1):
        yield f"{number}. {fact_text(suspect, _FULL_VALUE_WIDTH)}   {suspect.reason}"
        yield from _detail_lines(suspect, suspect.lines)
    yield from _no_suspect_lines(comparison)


def _folded_lines(folded: Sequence[Suspect]) -> Iterator[str]:
    for fact in folded:
        yield f"{fact_text(fact, _FULL_VALUE_WIDTH)}   {fact.reason}"
        yield from _detail_lines(fact, fact.lines)


def _detail_lines(suspect: Suspect, source_lines: Sequence[str]) -> list[str]:
    """A config file's changed keys, or else these lines of the file's diff."""
    if suspect.keys:
        return [f"     {key}: {change_text(baseline, candidate)}" for key, baseline, candidate in suspect.keys]
    return [f"     {line[:_SOURCE_LINE_WIDTH]}" for line in source_lines]


def _no_suspect_lines(comparison: Comparison) -> Iterator[str]:
    lost_state = comparison.resume and comparison.resume.not_restored
    if comparison.first_divergence and not comparison.suspects and not lost_state:
        first, *others = no_suspect_lines(comparison)
        yield from (f"none: {first}", *others)


def _changed_facts_text(folded: Sequence[Suspect]) -> str:
    names = [fact.id for fact in folded[:_CHANGED_FACTS]]
    if len(folded) > _CHANGED_FACTS:
        names.append("…")
    return f"{count(len(folded), 'fact')}: {', '.join(names)} (--all shows them)"


def _next_lines(comparison: Comparison, refs: tuple[str, str]) -> Iterator[str]:
    resume = comparison.resume
    commands = rerun_commands(comparison, refs)
    if "explain" in commands:
        yield commands["explain"]
    elif comparison.explainable:
        yield from instead_of_explain(comparison, refs[0])
    if "verify" in commands:
        yield f"{commands['verify']}   {WHAT_VERIFY_ASKS}"
    if resume and resume.not_restored:
        states = dict.fromkeys(lost.state for lost in resume.not_restored)
        yield f"save and restore with the checkpoint: {', '.join(states)}"
    elif resume and resume.faithful and comparison.verdict == "inconclusive":
        arguments = shlex.join([*refs, *selection_options(comparison.selection)])
        yield f"reprotrack compare {arguments} --resumed   (accepts the missing first steps)"

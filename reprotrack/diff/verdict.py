"""The rules that turn what was found into a verdict.

One differing digest proves that runs diverged. Equal digests prove much less: runs are identical, or within a
tolerance, only if nothing leaves a doubt that all of both was compared. With any doubt they are inconclusive.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from reprotrack.diff.align import TracePair
from reprotrack.diff.divergence import Scan
from reprotrack.diff.estimated_tolerance import MARGIN, allowed_error, passes_by_sums
from reprotrack.diff.measure import measure
from reprotrack.diff.written_files import file_divergence, result_doubts, saved_file_doubts
from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.dtypes import DTYPES, have_distance
from reprotrack.results.comparison import Gap, Location, Measurement, Verdict
from reprotrack.schema.record import Record
from reprotrack.schema.run import UNORDERED
from reprotrack.schema.sites import RESULT_PHASES
from reprotrack.schema.trace_format import SIDE, is_helper, split_key


class Ruling(NamedTuple):
    """A verdict with its reason."""

    verdict: Verdict
    reason: str
    beyond_tolerance: Measurement | None = None
    tensors_estimated: int = 0


_KEEP_MORE = "record both runs with a larger --keep or reprotrack.keep"
TOLERATED = Ruling("within_tolerance", "every differing value was checked and is within the tolerance")


def judge(
    baseline: Record, candidate: Record, pairs: list[TracePair], scanned: Scan, tolerance: Tolerance | None
) -> Ruling:
    files = list(scanned.files)
    if tolerance:
        files = [file for file in files if file.is_result or not file.holds_compared_values]
    doubts = chain(
        _doubts(baseline, candidate, pairs),
        result_doubts(baseline, candidate, list(scanned.files)),
        saved_file_doubts(files),
        _extra_doubts(scanned),
    )
    doubt = next(doubts, None)
    if scanned.first:
        if tolerance is None:
            return Ruling("diverged", f"first at {_place(scanned.first)}")
        ruling = _judge_by_tolerance(pairs, tolerance, doubt)
        if ruling.verdict != "diverged" and (found := file_divergence(files)):
            return Ruling("diverged", f"the file {found[0].site} differs, and no tolerance applies to files", found[0])
        return ruling
    if doubt is None and scanned.gaps:
        doubt = _gap_doubt(scanned.gaps[0], baseline, candidate)
    if doubt is None:
        return Ruling("identical", "every digest is equal")
    if any(traces.shared_steps for traces in pairs):
        return Ruling("inconclusive", f"no digest differs, but {doubt}")
    return Ruling("inconclusive", doubt)


def _judge_by_tolerance(pairs: list[TracePair], tolerance: Tolerance, doubt: str | None) -> Ruling:
    """Measures every differing tensor of every step."""
    tensors = estimated = 0
    for traces in pairs:
        for step in traces.open_unequal_steps():
            passed = passes_by_sums(step, tolerance)
            tensors += len(passed)
            estimated += int(passed.sum())
            for pair in step.differing[~passed].tolist():
                site = measure(step, pair, tolerance)
                norm = float(step.baseline.alone.sums.norms[0, step.pairing.in_baseline[pair]])
                if problem := tolerance_problem(site, tolerance, norm):
                    return Ruling("diverged", problem, site)
                estimated += site.difference is None or site.sampled
            has_gap = len(step.pairing.only_baseline) or len(step.pairing.only_candidate)
            if has_gap and doubt is None:
                doubt = f"step {step.number} has sites in one run only"
    within = "every difference is within the tolerance"
    if estimated:
        within += f", by estimates of the L2 error for {estimated:,} of the {tensors:,} tensors that differ"
    if doubt is not None:
        return Ruling("inconclusive", f"{within}, but {doubt}", tensors_estimated=estimated)
    return Ruling("within_tolerance", within, tensors_estimated=estimated) if estimated else TOLERATED


def tolerance_problem(site: Measurement, tolerance: Tolerance, norm: float = 0.0) -> str | None:
    """Why a differing site does not count as within the tolerance that it was measured with.

    `norm` is the baseline tensor's own. It is needed where the site's error is that of its phase.
    """
    baseline, candidate = site.baseline_form, site.candidate_form
    difference = site.difference
    if baseline.shape != candidate.shape:
        return f"the shapes differ at {_place(site)}, which no tolerance allows"
    if difference and difference.beyond:
        exceeding = f"{difference.beyond:,} of the values at {_place(site)} exceed the tolerance"
        return f"at least {exceeding}" if site.sampled else exceeding
    if not have_distance(baseline.dtype, candidate.dtype):
        return _unchecked(site, f"{baseline.dtype} and {candidate.dtype} values have no distance")
    if difference is None or site.sampled:
        return _estimate_problem(site, tolerance, norm)
    if not difference.differing and baseline.dtype == candidate.dtype:
        # The digests differ and the kept values do not, so those are not all that was digested.
        return _unchecked(site, f"that tensor was not kept whole ({_KEEP_MORE})")
    return None


def _estimate_problem(site: Measurement, tolerance: Tolerance, norm: float) -> str | None:
    l2 = site.l2
    if l2 is None or l2.source == "sample":
        return _unchecked(site, f"that tensor was not kept{' whole' if site.sampled else ''} ({_KEEP_MORE})")
    if not math.isfinite(l2.error):
        return _unchecked(site, f"it holds NaN, infinite or huge values, and was not kept whole ({_KEEP_MORE})")
    ours, theirs = DTYPES[site.baseline_form.dtype].rounding, DTYPES[site.candidate_form.dtype].rounding
    rounding = ours if ours == theirs or not ours else math.nan
    allowed = float(allowed_error(tolerance, rounding, norm if l2.source == "phase" else l2.norm))
    if MARGIN * l2.error < allowed:
        return None
    if l2.source == "phase":
        found = f"the {l2.tensors:,} differing tensors of its phase have an L2 error of about {l2.error:.2g} in all"
        exceeds = l2.error > MARGIN * l2.tensors**0.5 * float(allowed_error(tolerance, rounding, l2.norm))
    else:
        found = f"its L2 error is {'at most' if l2.at_most else 'about'} {l2.error:.2g}"
        exceeds = l2.error > MARGIN * allowed
    if exceeds and not l2.at_most:
        return f"by an estimate, the tolerance is exceeded at {_place(site)}: {found}, and {allowed:.2g} is allowed"
    return _unchecked(site, f"{found}, and an estimate has to be under {allowed / MARGIN:.2g} ({_KEEP_MORE})")


def _unchecked(site: Measurement, why: str) -> str:
    return f"the tolerance cannot be checked at {_place(site)}: {why}"


def _doubts(baseline: Record, candidate: Record, pairs: list[TracePair]) -> Iterator[str]:
    """Why equal digests would not show that the runs are the same; the most telling reason first."""
    for side, record, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        if record.incomplete:
            yield f"the {side} is incomplete: {record.incomplete}"
        if not other.incomplete:  # or else that is why it lacks a trace
            yield from (f"only the {side} has {_trace_name(key)}" for key in record.traces if key not in other.traces)
        if not other.incomplete:
            yield from _unordered_doubts(side, record, other, is_compared=any(traces.key == SIDE for traces in pairs))
    for traces in pairs:
        yield from _length_doubts(traces)
    if not any(map(_hold_a_judged_digest, pairs)):
        yield "the runs recorded no tensor"


def _length_doubts(traces: TracePair) -> Iterator[str]:
    baseline_steps = traces.baseline.trace.whole_steps
    candidate_steps = traces.candidate.trace.whole_steps + traces.offset
    if baseline_steps != candidate_steps:
        yield f"the baseline ends after {baseline_steps:,} steps and the candidate after {candidate_steps:,}"
    elif traces.baseline.trace.computing_steps != traces.candidate.trace.computing_steps + traces.offset:
        for side, reader in (("baseline", traces.baseline), ("candidate", traces.candidate)):
            if reader.trace.computing_steps > reader.trace.whole_steps:
                last = reader[len(reader) - 1].outline
                if (last.judged & ~last.in_phase(*RESULT_PHASES)).any():
                    yield f"only the {side} computed more after its last optimizer step"


def _unordered_doubts(side: str, record: Record, other: Record, *, is_compared: bool) -> Iterator[str]:
    """`is_compared` says whether the two side traces were."""
    for key, trace in record.traces.items():
        if key in other.traces and trace.has_note(UNORDERED) and not other.traces[key].has_note(UNORDERED):
            yield f"only in the {side} did several threads compute at once"
    selection = record.selection or other.selection
    sites = [site for site in (record.side.sites if record.side else ()) if selection.counts(site)]
    if not is_compared and any(site.phase not in RESULT_PHASES for site in sites):
        if other.side is None:
            yield f"only the {side} computed in other threads or processes"
        else:
            yield "the runs took different steps, so the work of other threads or processes cannot be compared"


def _extra_doubts(scanned: Scan) -> Iterator[str]:
    """Results that one run alone has are no difference. Where each run has its own, they may be each other's.

    Saves into a file that ended with equal values are settled.
    """
    settled = {file.name for pair in scanned.files if pair.equal_values for file in pair.files}
    extras = [extra.first for extra in scanned.extras if extra.first.file not in settled]
    for phase, what in (("saved", "saved values"), ("final", "a model")):
        places = [_place(at) for at in extras if at.phase == phase]
        if len(places) > 1:
            yield f"each run has {what} that the other lacks: {' and '.join(places)} (--ignore leaves them out)"


def _hold_a_judged_digest(traces: TracePair) -> bool:
    return any(traces.baseline[number].outline.judged.any() for number in traces.shared_steps)


def _gap_doubt(gap: Gap, baseline: Record, candidate: Record) -> str:
    text = f"only the {gap.side} has {gap.sites:,} of the sites, the first at {_place(gap.first)}"
    if baseline.info.level != candidate.info.level:
        return f"{text} (the levels are {baseline.info.level} and {candidate.info.level})"
    if gap.first.no_grad:
        return f"{text} (without gradients, as in validation)"
    return text


def _trace_name(key: str) -> str:
    if is_helper(key):
        return "a helper process that computed"
    process, rank = split_key(key)
    return f"rank {rank} of program {process + 1}" if process else f"rank {rank}"


def _place(at: Location) -> str:
    """Shorter than in a report, since the JSON gives the call and the rank beside a reason."""
    if at.phase == "array":
        return at.label
    if at.trace == SIDE or at.phase in ("final", "file"):
        return f"{at.phase}, {at.label}"
    return f"step {at.step}, {at.phase}, {at.label}"

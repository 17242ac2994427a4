"""The rules that turn what was found into a verdict."""

from __future__ import annotations

from typing import NamedTuple

from reprotrack.diff.align import TracePair
from reprotrack.diff.divergence import Scan
from reprotrack.diff.measure import measure
from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.results.comparison import Gap, Location, Measurement, Verdict
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import ENDS_STEP, split_key


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    beyond: Measurement | None = None


def judge(
    baseline: Record, candidate: Record, pairs: list[TracePair], found: Scan, tolerance: Tolerance | None
) -> Judgement:
    doubt = _doubt(baseline, candidate, pairs)
    if found.first is None:
        if doubt := doubt or next((_gap_text(gap, baseline, candidate) for gap in found.gaps), None):
            compared = any(pair.end > pair.offset for pair in pairs)
            return Judgement("inconclusive", f"no digest differs, but {doubt}" if compared else doubt)
        return Judgement("identical", "every digest is equal")
    if tolerance is None:
        return Judgement("diverged", f"first at {place(found.first)}")

    for pair in pairs:
        for step in pair.unequal_pairs():
            for number in step.differing.tolist():
                site = measure(step, number, tolerance)
                if problem := tolerance_problem(site):
                    return Judgement("diverged", problem, site)
            if not doubt and len(step.only_a) + len(step.only_b):
                doubt = f"step {step.a.number} has sites in one run only"
    if doubt:
        return Judgement("inconclusive", f"every difference is within the tolerance, but {doubt}")
    return Judgement("within_tolerance", "every differing value was checked and is within the tolerance")


def place(at: Location) -> str:
    return at.label if at.phase == "array" else f"step {at.step}, {at.phase}, {at.label}"


def tolerance_problem(site: Measurement) -> str | None:
    """Why a differing site does not count as within the tolerance that it was measured with."""
    a, b, found = site.baseline_form, site.candidate_form, site.difference
    if a.shape != b.shape:
        return f"the shapes differ at {place(site)}, which no tolerance allows"
    if found and found.beyond:
        least = "at least " if site.sampled else ""
        return f"{least}{found.beyond:,} of the values at {place(site)} exceed the tolerance"
    if a.dtype not in DTYPES or b.dtype not in DTYPES or DTYPES[a.dtype].components != DTYPES[b.dtype].components:
        return f"the tolerance cannot be checked at {place(site)}: {a.dtype} and {b.dtype} values have no distance"
    if not found or site.sampled or (not found.differing and a.dtype == b.dtype):
        how = "was not kept whole" if found else "was not kept"
        return (
            f"the tolerance cannot be checked at {place(site)}: that tensor {how} "
            "(record both runs with a larger --keep or reprotrack.keep)"
        )
    return None


def _doubt(baseline: Record, candidate: Record, pairs: list[TracePair]) -> str | None:
    """Why equal digests would not show that the runs are the same."""
    for side, record, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        if why := record.incomplete:
            return f"the {side} is incomplete: {why}"
        if not other.incomplete and (key := next((key for key in record.traces if key not in other.traces), None)):
            process, rank = split_key(key)
            return f"only the {side} has rank {rank}" + (f" of program {process + 1}" if process else "")
    for pair in pairs:
        a, b = (int((reader.trace.steps["flags"] & ENDS_STEP).sum()) for reader in (pair.a, pair.b))
        if a != b + pair.offset:
            return f"the baseline ends after {a:,} steps and the candidate after {b + pair.offset:,}"
        if len(pair.a) != len(pair.b) + pair.offset:
            side, reader = ("baseline", pair.a) if len(pair.a) > a else ("candidate", pair.b)
            if reader[len(reader) - 1].outline.judged.any():
                return f"only the {side} computed more after its last optimizer step"
    if not any(pair.a[number].outline.judged.any() for pair in pairs for number in range(pair.offset, pair.end)):
        return "the runs recorded no tensor"
    return None


def _gap_text(gap: Gap, baseline: Record, candidate: Record) -> str:
    text = f"only the {gap.side} has {gap.sites:,} of the sites, the first at {place(gap.first)}"
    if baseline.info.level != candidate.info.level:
        return f"{text} (the levels are {baseline.info.level} and {candidate.info.level})"
    return f"{text} (without gradients, as in validation)" if gap.first.no_grad else text

"""What a comparison looked at."""

from __future__ import annotations

from reprotrack.diff.align import TracePair
from reprotrack.diff.divergence import Scan
from reprotrack.diff.steps import StepReader
from reprotrack.results.comparison import Covered
from reprotrack.schema.sites import JUDGED_PHASES, RESULT_PHASES, Site
from reprotrack.schema.trace_format import SIDE, is_helper


def covered(pairs: list[TracePair], scanned: Scan) -> Covered:
    """Only what both runs recorded."""
    phases: set[str] = set()
    has_side_work = False
    for traces in pairs:
        shared = _phases(traces, traces.baseline) & _phases(traces, traces.candidate)
        phases |= shared
        has_side_work |= (traces.key == SIDE or is_helper(traces.key)) and bool(shared - set(RESULT_PHASES))
    return Covered(
        phases=tuple(phase for phase in JUDGED_PHASES if phase in phases),
        other_threads_or_processes=has_side_work,
        results=tuple(file.files[0].name for file in scanned.files if file.is_result),
        ignored=pairs[0].selection.ignored if pairs else (),
    )


def _phases(traces: TracePair, reader: StepReader) -> set[str]:
    sites: list[Site] = reader.trace.sites
    return {site.phase for site in sites if site.judged and traces.counts(site)}

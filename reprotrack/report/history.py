"""The JSON of `history` as terminal text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from reprotrack.report.audit import blessed_by, fact_text
from reprotrack.report.comparison import count, one_line

_SUSPECTS = 3
_MARGIN = " " * 6


def history_text(history: dict[str, Any], shown: int | None) -> str:
    """`shown` is how many of each job's newest boundaries and blessings to show; None means all."""
    return "\n\n".join("\n".join(map(one_line, _job_lines(job, shown))) for job in history["jobs"])


def _when(run: dict[str, Any]) -> str:
    return run["started"][:16].replace("T", " ")


def _job_lines(job: dict[str, Any], shown: int | None) -> Iterator[str]:
    spans, blessings, incomplete = job["spans"], job["blessings"], job["incomplete"]
    platform = job["platform"] or "an unknown platform"
    runs = sum(len(span["runs"]) for span in spans)
    tally = f"{count(runs, 'run')} in {count(len(spans), 'span')}" if spans else "no complete run"
    yield f"{job['job']}  ({job['suite']}, on {platform}): {tally}"
    hidden = 0 if shown is None else max(0, len(spans) - shown - 1)
    if hidden:
        yield f"{_MARGIN}{count(hidden, 'earlier span')} (--all shows them)"
    baseline = blessings[-1]["hash"] if blessings else None
    for index, span in enumerate(spans[hidden:], hidden):
        if index > hidden:
            yield from (f"{_MARGIN}  ↓ {line}" for line in _boundary_lines(span))
        yield f"{index + 1:>4}  {_span_text(span, baseline)}"
    if incomplete:
        last = incomplete[-1]
        yield f"{_MARGIN}{count(len(incomplete), 'incomplete run')}, the last on {_when(last)} ({last['run_id'][:8]})"
    for blessing in blessings if shown is None else blessings[-shown:]:
        role = "baseline" if blessing is blessings[-1] else "earlier "
        yield f"{_MARGIN}{role} {blessing['run_id'][:8]}, {blessed_by(blessing)}"
    if not blessings:
        yield f"{_MARGIN}no baseline"


def _span_text(span: dict[str, Any], baseline: str | None) -> str:
    first, last = span["runs"][0], span["runs"][-1]
    ends = [first] if first is last else [first, last]
    remarks = ["the baseline's bits"] * (span["hash"] == baseline)
    remarks += [f"back to the bits of span {span['same_as']}"] * bool(span["same_as"])
    remarks += [f"in {span['environments']} environments"] * (span["environments"] > 1)
    dates, ids = " to ".join(map(_when, ends)), " to ".join(run["run_id"][:8] for run in ends)
    return f"{dates:<36}  {count(len(span['runs']), 'run'):>8}  {ids:<20}  {'; '.join(remarks)}".rstrip()


def _boundary_lines(span: dict[str, Any]) -> Iterator[str]:
    change = span["change"]
    yield change["summary"] if change else f"not compared: {span['problem']}"
    if span["cause"]:
        yield f"confirmed cause: {span['cause']}"
    if change:
        suspects = change["suspects"]
        yield from (f"changed: {fact_text(suspect).removesuffix('  changed')}" for suspect in suspects[:_SUSPECTS])
        if len(suspects) > _SUSPECTS:
            yield f"and {len(suspects) - _SUSPECTS} less likely"
        if change["first_divergence"] and not suspects:
            yield "no fact that could matter changed, which points to nondeterminism"

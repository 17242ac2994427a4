"""Several candidates against one baseline."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from reprotrack.report.comparison import count, one_line, place_text, verdict_text
from reprotrack.report.comparison_json import comparison_json
from reprotrack.results.comparison import Comparison, Unreadable
from reprotrack.results.public_comparison import public_subject

_WORST_FIRST = ("diverged", "unreadable", "inconclusive", "within_tolerance", "identical")
_IDENTICAL_ROWS = 20  # more of them are counted, not listed


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A row may stop short, and its last cell then runs on without widening the column."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    columns = range(max(map(len, cells), default=0))
    widths = [max((len(row[n]) for row in cells if n < len(row) - 1), default=0) for n in columns]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()


def _worst(results: Sequence[Comparison | Unreadable]) -> str:
    return min((result.verdict for result in results), key=_WORST_FIRST.index)


def _row(result: Comparison | Unreadable) -> list[str]:
    start = [result.candidate.name, result.candidate.id[:8], result.verdict]
    if isinstance(result, Unreadable) or not result.first_divergence:
        return start + [result.reason] * (result.verdict != "identical")
    first = result.first_divergence
    ulp = "" if first.max_ulp is None else f"{'≥' * first.sampled}{first.max_ulp:,}"
    return [*start, place_text(first), ulp, result.suspects[0].id if result.suspects else ""]


def table_text(results: Sequence[Comparison | Unreadable], typed: Sequence[str] = ()) -> str:
    """`typed` are the baseline and the first candidates as the user named them, for the next command."""
    counts, baseline = Counter(result.verdict for result in results), results[0].baseline
    tally = ", ".join(f"{counts[verdict]:,} {verdict.replace('_', ' ')}" for verdict in _WORST_FIRST if counts[verdict])
    lines = [
        one_line(f"{verdict_text(_worst(results))}  {baseline.name} → {count(len(results), 'candidate')}: {tally}")
    ]
    shown = [result for result in results if result.verdict != "identical" or counts["identical"] <= _IDENTICAL_ROWS]
    if shown:
        lines += aligned([["Candidate", "Id", "Verdict", "First at", "Max ULP", "Top suspect"], *map(_row, shown)])
    for number in [number for number, result in enumerate(results, 1) if result.verdict == "diverged"][:1]:
        # Names may repeat in an experiment, and a folder may lie outside the places where ids are looked up.
        sides = {0: baseline, number: results[number - 1].candidate}
        refs = [typed[at] if at < len(typed) else side.folder or side.id for at, side in sides.items()]
        lines.append(one_line(f"Next      reprotrack compare {shlex.join(refs)}"))
    return "\n".join(lines)


def table_json(results: Sequence[Comparison | Unreadable]) -> dict[str, Any]:
    worst = _worst(results)
    return {
        "verdict": "inconclusive" if worst == "unreadable" else worst,
        "baseline": public_subject(results[0].baseline),
        "comparisons": [comparison_json(result) for result in results if isinstance(result, Comparison)],
        "unreadable": [
            {"candidate": public_subject(result.candidate), "reason": result.reason}
            for result in results
            if isinstance(result, Unreadable)
        ],
    }

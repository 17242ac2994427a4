"""Several candidates against one baseline, as a table."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from reprotrack.report.wording import (
    aligned,
    count,
    error_text,
    files_text,
    labelled,
    one_line,
    place_text,
    selection_options,
    verdict_text,
)
from reprotrack.results.comparison import EXIT_CODES, Comparison, ComparisonTable, Divergence, UnreadableRun

_COLUMNS = ["Candidate", "Id", "Verdict", "First at", "Error", "Max ULP", "Top suspect"]
_IDENTICAL_ROWS = 20  # more of them are counted, not listed


def table_text(table: ComparisonTable, refs: Sequence[str] = ()) -> str:
    """`refs` are the baseline and the first candidates as the user named them, for the next command."""
    counts = Counter(row.verdict for row in table.rows)
    tally = ", ".join(
        f"{counts[verdict]:,} {verdict_text(verdict).lower()}" for verdict in EXIT_CODES if counts[verdict]
    )
    candidates = count(len(table.rows), "candidate")
    lines = [one_line(f"{verdict_text(table.verdict)}  {table.baseline.name} → {candidates}: {tally}")]
    shown = list(table.rows)
    if counts["identical"] > _IDENTICAL_ROWS:
        shown = [row for row in shown if row.verdict != "identical"]
    if shown:
        lines += aligned([_COLUMNS, *map(_cells, shown)])
    lines += labelled("Next", _next_lines(table, refs))
    return "\n".join(lines)


def _cells(row: Comparison | UnreadableRun) -> list[str]:
    cells = [row.candidate.name, row.candidate.id[:8], row.verdict]
    if isinstance(row, Comparison) and row.first_divergence:
        first = row.first_divergence
        cells += [place_text(first), _error_text(first), _ulp_text(first)]
        cells.append(row.suspects[0].id if row.suspects else "")
    elif row.verdict != "identical":
        cells.append(row.reason)
    elif isinstance(row, Comparison) and (files := files_text(row.files, 3)):
        cells.append(files)
    return cells


def _error_text(first: Divergence) -> str:
    if first.l2 is None:
        return ""
    mark = "" if first.l2.source == "values" else "~"
    return f"{'<' if first.l2.at_most else mark}{error_text(first.l2.relative)}"


def _ulp_text(first: Divergence) -> str:
    if first.max_ulp is None:
        return ""
    return f"≥{first.max_ulp:,}" if first.sampled else f"{first.max_ulp:,}"


def _next_lines(table: ComparisonTable, refs: Sequence[str]) -> Iterator[str]:
    """A closer look at the first candidate that diverged."""
    # Names may repeat in an experiment, and a folder may lie outside the places where ids are looked up.
    subjects = [table.baseline, *(row.candidate for row in table.rows)]
    names = [*refs, *(subject.folder or subject.id for subject in subjects[len(refs) :])]
    for row, name in zip(table.rows, names[1:], strict=True):
        if isinstance(row, Comparison) and row.verdict == "diverged":
            yield shlex.join(["reprotrack", "compare", names[0], name, *selection_options(row.selection)])
            return

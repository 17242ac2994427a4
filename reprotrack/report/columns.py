"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Sequence

from reprotrack.report.comparison import one_line


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]

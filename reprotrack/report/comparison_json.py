"""A comparison as plain dicts and lists."""

from __future__ import annotations

from typing import Any

from reprotrack.report.plain import jsonable
from reprotrack.results.comparison import Comparison
from reprotrack.results.public_comparison import public_comparison


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    return jsonable(public_comparison(comparison))

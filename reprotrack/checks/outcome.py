"""What the results of all three checks share."""

from __future__ import annotations

from typing import Any, Literal

from reprotrack.numerics.difference import Difference

Verdict = Literal["passed", "failed", "inconclusive"]


def difference_json(difference: Difference) -> dict[str, Any]:
    return {
        "total": difference.total,
        "differing": difference.differing,
        "max_ulp": difference.max_ulp,
        "mean_ulp": difference.mean_ulp,
        "max_abs": difference.max_abs,
        "max_rel": difference.max_rel,
        "nonfinite": difference.nonfinite,
    }

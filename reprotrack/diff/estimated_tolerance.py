"""Tolerances for tensors that were not kept whole.

Their values cannot be checked one by one, so the tolerance is applied to L2 norms: |a - b| <= atol + rtol * |a|. The
error is an estimate, so it has to pass with a margin. Where it is that of a whole phase, all of it may lie in any one
of the tensors, so it has to pass for each of them.
"""

from __future__ import annotations

import numpy as np

from reprotrack.diff.pairing import StepPair
from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.l2 import UNKNOWN

# An estimate is under a third of the true error about twice in 10^8.
MARGIN = 3


def allowed_error(tolerance: Tolerance, rounding: float | np.ndarray, norm: float | np.ndarray) -> np.ndarray:
    """For tensors of these norms. `rounding` is their dtype's, 0 for integers, or NaN if it is two dtypes.

    `rtol` does not apply to integers, since one wrong token among millions is no small error.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        is_integer = np.equal(rounding, 0)
        by_error = (tolerance.atol or 0) + np.where(is_integer, 0, (tolerance.rtol or 0) * norm)
        # Neighbouring floats are at least one rounding apart.
        by_ulp = min(tolerance.ulp or 0, 1 << 64) * np.where(is_integer, 1.0, rounding * norm)
        return np.fmax(by_error, by_ulp)


def passes_by_sums(step: StepPair, tolerance: Tolerance) -> np.ndarray:
    """Whether each differing pair passes by its phase's estimate, and has no kept values that could say otherwise.

    It only saves time: a long run has millions of such pairs, too many to measure one by one.
    """
    in_baseline, in_candidate = step.pairing.in_baseline[step.differing], step.pairing.in_candidate[step.differing]
    summed = step.alone.summed_errors.take((0, step.differing))
    errors = np.where(summed.source == UNKNOWN, np.inf, summed.error)
    rounding = step.baseline.outline.slots["rounding"][in_baseline]
    of_one_dtype = rounding == step.candidate.outline.slots["rounding"][in_candidate]
    allowed = allowed_error(tolerance, rounding, step.baseline.alone.sums.norms[0, in_baseline])
    is_kept = step.baseline.trace.segments.have_bytes(step.baseline.first_position + in_baseline)
    return (MARGIN * errors < allowed) & of_one_dtype & ~is_kept

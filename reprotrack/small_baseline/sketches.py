"""The sketches of a trace's first and last steps, from which the size of a difference is estimated."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from reprotrack.diff.sketch_sums import StepSums
from reprotrack.numerics.difference import L2Error
from reprotrack.numerics.l2 import projected_error
from reprotrack.schema.sketch_block import PROJECTIONS
from reprotrack.schema.trace import Trace
from reprotrack.small_baseline.rows import mark

_NAMES = {"forward": "outputs", "gradient": "gradients", "parameter": "weights", "watch": "watched values"}


@dataclass(frozen=True)
class SmallSketch:
    """Of all tensors of one kind in one step."""

    step: int
    of: str
    sites: str  # a mark of the tensors' sites and shapes
    norm: float
    resolution: float
    projections: bytes  # little-endian float64

    def error(self, candidate: SmallSketch) -> L2Error | None:
        """None unless both are of the same tensors."""
        if (self.step, self.of, self.sites) != (candidate.step, candidate.of, candidate.sites):
            return None
        ours, theirs = (np.frombuffer(side.projections, "<f8", PROJECTIONS) for side in (self, candidate))
        return projected_error(ours, theirs, self.norm, max(self.resolution, candidate.resolution))


def small_sketches(trace: Trace) -> tuple[SmallSketch, ...]:
    sketches = []
    steps = range(trace.whole_steps or trace.computing_steps)
    for step in sorted({*steps[:1], *steps[-1:]}):
        sums = StepSums(trace, np.array([step]))
        sites = [(entry.site.identity, entry.form.shape) for entry in trace.entries(step)]
        for group, found in sums.groups.items():
            norm = math.hypot(*sums.norms[0, found.members].tolist())
            if group.phase in _NAMES and not group.detail and found.is_whole[0] and math.isfinite(norm):
                name = _NAMES[group.phase]
                if group.no_grad and group.phase == "forward":
                    name += " without gradients"
                members = mark(ascii([sites[place] for place in found.members]).encode())
                projections = found.projections[0].astype("<f8").tobytes()
                resolution = float(found.resolution[0])
                sketches.append(SmallSketch(step, name, members, float(f"{norm:.3g}"), resolution, projections))
    return tuple(sketches)

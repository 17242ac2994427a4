"""Reads the sums of sketches that every step has, and sets two runs' against each other."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from reprotrack.numerics.difference import L2Error
from reprotrack.numerics.l2 import projected_error
from reprotrack.schema import sketch_block
from reprotrack.schema.sketch_block import INTEGER_BYTES, PROJECTIONS, BlockLayout, Group
from reprotrack.schema.trace import Trace

_SUM = np.dtype([("exponent", "<i2"), ("integers", "u1", (PROJECTIONS, INTEGER_BYTES))])


@dataclass
class _GroupSum:
    members: list[int] = field(default_factory=list)  # their places in the step
    projections: np.ndarray = field(default_factory=lambda: np.zeros(PROJECTIONS))
    resolution: float = 0.0  # they were rounded to about this


class StepSums:
    """What the blocks of one step's rows hold. A record of format 1 has none."""

    def __init__(self, trace: Trace, number: int) -> None:
        self.losses: dict[int, float] = {}  # by their places in the step
        self.norms = np.zeros(trace.steps["sites"][number])  # of the groups' members; NaN for one that is left out
        self.groups: dict[Group, _GroupSum] = {}
        lacking: set[Group] = set()
        for first, layout, block in trace.sketch_blocks(number):
            if block:
                with np.errstate(all="ignore"):
                    self._add_block(first, layout, block)
            else:
                lacking.update(layout.groups)
        self.groups = {group: found for group, found in self.groups.items() if group not in lacking}

    def _add_block(self, first: int, layout: BlockLayout, block: bytes) -> None:
        losses = np.frombuffer(block, "<f8", len(layout.losses)).tolist()
        self.losses.update((first + place, loss) for place, loss in zip(layout.losses, losses, strict=True))
        sums = np.frombuffer(block, _SUM, len(layout.groups), layout.sums_at)
        words = np.zeros((len(sums), PROJECTIONS, 8), "u1")
        words[..., -INTEGER_BYTES:] = sums["integers"]
        integers = words.view("<i8")[..., 0] >> 8 * (8 - INTEGER_BYTES)
        exponents = sums["exponent"].astype(int)
        units = np.ldexp(1.0, exponents - sketch_block.SUM_BITS)

        codes = np.frombuffer(block, "u1", len(layout.members), layout.norms_at)
        sizes = np.array([len(places) for places in layout.groups.values()], int)
        norms = np.exp2(np.repeat(exponents, sizes) - codes / sketch_block.STEPS_AN_OCTAVE)
        norms[codes == sketch_block.NEGLIGIBLE] = 0
        norms[codes == sketch_block.LEFT_OUT] = np.nan
        self.norms[first + np.array(layout.members, int)] = norms

        for (group, places), row, unit in zip(layout.groups.items(), integers, units.tolist(), strict=True):
            found = self.groups.setdefault(group, _GroupSum())
            found.members += [first + place for place in places]
            found.projections += row * unit
            if row.any():  # otherwise the exponent says nothing
                found.resolution = math.hypot(found.resolution, unit)


class GroupError(NamedTuple):
    """The error of a group's differing members, taken as one tensor. Equal members add nothing to it."""

    places: np.ndarray  # of those members, in the baseline's step
    error: L2Error


def group_errors(
    baseline: StepSums, candidate: StepSums, partners: np.ndarray, unequal: np.ndarray
) -> list[GroupError]:
    """For the groups that have the same members in both runs, in the same order.

    Both arrays have an item for each entry of the baseline's step. `partners` has the place of the candidate's entry
    that is paired with it and has its shape, or -1.
    """
    errors = []
    for group, ours in baseline.groups.items():
        theirs = candidate.groups.get(group)
        members = np.array(ours.members)
        if theirs is None or not np.array_equal(partners[members], theirs.members):
            continue
        left_out = np.isnan(baseline.norms[members])
        places = members[unequal[members] & ~left_out]
        if len(places) and np.array_equal(left_out, np.isnan(candidate.norms[theirs.members])):
            norm = math.hypot(*baseline.norms[places].tolist())
            error = projected_error(ours.projections, theirs.projections, norm, max(ours.resolution, theirs.resolution))
            if len(places) > 1:
                error = replace(error, source="phase", tensors=len(places))
            errors.append(GroupError(places, error))
    return errors

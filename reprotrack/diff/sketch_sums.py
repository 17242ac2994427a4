"""Reads the sums of sketches that every step has, and sets two runs' against each other."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from reprotrack.numerics.l2 import PHASE, SKETCH, L2Errors, norms, projected_errors
from reprotrack.numerics.sketch import sketcher_of
from reprotrack.schema import sketch_block
from reprotrack.schema.sketch_block import INTEGER_BYTES, PROJECTIONS, BlockLayout, Group
from reprotrack.schema.trace import Trace

_SUM = np.dtype([("exponent", "<i2"), ("integers", "u1", (PROJECTIONS, INTEGER_BYTES))])
_SCALARS_TAKEN_OUT = 16  # of one sum; each costs a projection, and too few give no useful estimate


@dataclass
class _GroupSum:
    members: list[int]  # their places in a step
    projections: np.ndarray  # [step, projection]
    resolution: np.ndarray  # of each step; they were rounded to about this
    is_whole: np.ndarray  # whether each step has the blocks of all the rows that the members are in


class StepSums:
    """What the blocks hold of steps whose layouts differ at most in shapes. A record of format 1 has none."""

    def __init__(self, trace: Trace, numbers: np.ndarray) -> None:
        shape = len(numbers), trace.steps["sites"][numbers[0]]  # [step, place]
        self.losses = np.zeros(shape)
        self.has_loss = np.zeros(shape, bool)
        self.norms = np.zeros(shape)  # of the groups' members; NaN for one that is left out
        self.groups: dict[Group, _GroupSum] = {}
        for first, layout, blocks, has_block in trace.sketch_blocks(numbers):
            with np.errstate(all="ignore"):
                self._add_blocks(first, layout, blocks, has_block)

    def _add_blocks(self, first: int, layout: BlockLayout, blocks: np.ndarray, has_block: np.ndarray) -> None:
        losses = first + np.array(layout.losses, int)
        self.losses[:, losses] = blocks[:, : layout.sums_at].view("<f8")
        self.has_loss[:, losses] = has_block[:, None]
        if not layout.groups:
            return
        sums = blocks[:, layout.sums_at : layout.norms_at].view(_SUM)
        words = np.zeros((*sums.shape, PROJECTIONS, 8), "u1")
        words[..., -INTEGER_BYTES:] = sums["integers"]
        integers = words.view("<i8")[..., 0] >> 8 * (8 - INTEGER_BYTES)
        exponents = sums["exponent"].astype(int)
        units = np.ldexp(1.0, exponents - sketch_block.SUM_BITS)
        projections = integers * units[..., None]
        resolutions = np.where(integers.any(2), units, 0)  # otherwise the exponent says nothing

        codes = blocks[:, layout.norms_at : layout.norms_at + len(layout.members)]
        sizes = [len(places) for places in layout.groups.values()]
        found = np.exp2(np.repeat(exponents, sizes, 1) - codes / sketch_block.STEPS_AN_OCTAVE)
        found[(codes == sketch_block.NEGLIGIBLE) | ~has_block[:, None]] = 0
        found[codes == sketch_block.LEFT_OUT] = np.nan
        self.norms[:, first + np.array(layout.members)] = found

        for number, (group, places) in enumerate(layout.groups.items()):
            members = [first + place for place in places]
            if earlier := self.groups.get(group):
                earlier.members += members
                earlier.projections += projections[:, number]
                earlier.resolution = np.hypot(earlier.resolution, resolutions[:, number])
                earlier.is_whole = earlier.is_whole & has_block
            else:
                self.groups[group] = _GroupSum(members, projections[:, number], resolutions[:, number], has_block)


def group_errors(
    baseline: StepSums,
    candidate: StepSums,
    partners: np.ndarray,
    same_shape: np.ndarray,
    unequal: np.ndarray,
    scalars: np.ndarray,
) -> L2Errors:
    """Gives each differing entry the error of its group's differing members, taken as one tensor.

    A group has one where its members are the same in both runs, in the same order and shapes. For each place in the
    baseline's step, `partners` has that of the candidate's entry that is paired with it, or -1, and `scalars` says
    whether it is a single value to be taken out of its group. The other arrays and the result are [step, place].
    """
    errors = L2Errors.filled(unequal.shape)
    for group, ours in baseline.groups.items():
        theirs = candidate.groups.get(group)
        members = np.array(ours.members)
        if theirs is None or not np.array_equal(partners[members], theirs.members):
            continue
        member_norms = baseline.norms[:, members]
        left_out = np.isnan(member_norms)
        alike = same_shape[:, members] & (left_out == np.isnan(candidate.norms[:, theirs.members]))
        counted = unequal[:, members] & ~left_out & (ours.is_whole & theirs.is_whole & alike.all(1))[:, None]
        if not counted.any():
            continue
        projections = ours.projections, theirs.projections
        taken_out = np.flatnonzero(scalars[members])
        if 0 < len(taken_out) <= _SCALARS_TAKEN_OUT:
            projections = _without_scalars(projections[0] - projections[1], taken_out), np.zeros(PROJECTIONS)
            counted[:, taken_out] = False
        norm = norms(np.where(counted, member_norms, 0))
        resolution = np.maximum(ours.resolution, theirs.resolution)
        found = projected_errors(*projections, norm, resolution)
        tensors = counted.sum(1)
        found = found._replace(source=np.where(tensors > 1, PHASE, SKETCH), tensors=tensors)
        steps, places = np.nonzero(counted)
        errors.put((steps, members[places]), found.take(steps))
    return errors


def _without_scalars(differences: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The differences of two sums, [step, projection], without the share of the members with these numbers.

    Their values are unknown, but each moves the sum in one known direction. Those directions are removed, and the rest
    is scaled up to make good what the other members lose by that. It uses no BLAS, whose bits depend on the machine.
    """
    rows = np.concatenate((sketcher_of(np).scalar_signs(numbers), differences))
    for done in range(1, len(numbers) + 1):
        direction = rows[done - 1] / np.sqrt(np.square(rows[done - 1]).sum())
        rows[done:] -= (rows[done:] * direction).sum(1, keepdims=True) * direction
    return rows[len(numbers) :] * np.sqrt(PROJECTIONS / (PROJECTIONS - len(numbers)))

"""Decides whether interleaved.cuh reads a tensor, and shares its planes out among thread blocks."""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from reprotrack.numerics.digest import BLOCK, LEAF
from reprotrack.numerics.sketch import COLUMNS
from reprotrack.observed.torch.cuda.driver import GpuSize
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.schema.sketch_block import LOSS_DTYPES

# These are as in the kernels. Sizes are in bytes.
STAGE = 16 * BLOCK
DECLARED_SHARED = 8 << 10  # that the kernel takes beside what its launch gives it
RELAY = 128  # for each thread block
_GROUP = 32  # planes
_TURN = 4 * COLUMNS
_SUMS = 64  # of a block
_LARGEST_BUNDLE = 28 * LEAF
_VECTOR = 16

_SECTOR = 32  # that a GPU reads at least
_BUNDLES = (768, 384, 192, 96, 64, 32, 16, 8, 4)  # planes
_LEAVES_A_TURN = 7  # that digest_strided reads of interleaved planes while this kernel takes one turn
_ALONE = 0.7  # of a turn, for a thread block that has a multiprocessor to itself


class PlaneLaunch(NamedTuple):
    turns: float  # about how long it takes
    bundle: int  # planes
    blocks: int
    shared_bytes: int


def plane_launch(plan: DigestPlan, dimensions: list[tuple[int, int]], gpu: GpuSize) -> PlaneLaunch | None:
    """None unless the kernel can read the tensor, and is the quicker way. `dimensions` are those of its job."""
    if plan.form.dtype not in LOSS_DTYPES or plan.itemsize > 4 or len(dimensions) not in (3, 4):
        return None
    (run, _), (values, stride), (_, between_planes) = dimensions[:3]
    plane = values * plan.itemsize
    if not (run == between_planes == plan.itemsize and _SECTOR <= stride < 1 << 32 and plane >= _VECTOR):
        return None
    launches = (_launch(plan.size, plane, bundle, gpu) for bundle in _BUNDLES if bundle * run >= _VECTOR)
    best = min(filter(None, launches), key=lambda launch: launch.turns, default=None)
    # Where a stage holds several planes, digest_strided reads more, at a cost for each value.
    leaves_a_turn = _LEAVES_A_TURN * (plan.itemsize if 4 * plane <= STAGE else 1)
    return best if best and best.turns * leaves_a_turn <= plan.leaves else None


def _launch(size: int, plane: int, bundle: int, gpu: GpuSize) -> PlaneLaunch | None:
    """None if such a bundle does not fit."""
    bundle_size = bundle * plane
    # Two tiles, and the sums of a bundle that begins anywhere in a leaf, and of the thread block's first leaf.
    shared_bytes = 2 * _GROUP * BLOCK + ((2 * LEAF + bundle_size) // BLOCK + 2) * _SUMS
    resident = min(2, gpu.shared_limit // (shared_bytes + DECLARED_SHARED))
    if bundle_size > _LARGEST_BUNDLE or not resident:
        return None
    bundles = ceil(size / bundle_size)
    waves = ceil(bundles / (resident * gpu.multiprocessors))
    # A group takes one more turn to begin, and a bundle one to end. A relay takes four.
    turns = (ceil(bundle / _GROUP) * (ceil(plane / _TURN) + 1) + 1) * (_ALONE if resident == 1 else 1)
    if bundle_size < LEAF:  # a leaf passes through several thread blocks
        return PlaneLaunch(waves * (turns + 4 * ceil(LEAF / bundle_size)), bundle, bundles, shared_bytes)
    return PlaneLaunch(waves * turns + 4, bundle, ceil(bundles / waves), shared_bytes)

"""Where a row's sketches lie in its block. docs/record-format.md describes the bytes.

A sketch for every tensor would make a trace 25 times as large. But sketches add, so a row holds one sum for each group
of like tensors, and one byte for each tensor that gives its norm.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from reprotrack.schema.sites import Form, Site

PROJECTIONS = 24
SKETCH_BYTES = 8 * (PROJECTIONS + 1)  # of one tensor's own sketch: float64 projections, then its squared norm

# A sum is an exponent (int16), and for each projection an integer: its value in units of 2 ** (exponent - SUM_BITS).
SUM_BITS = 46
INTEGER_BYTES = 6
SUM_BYTES = 2 + PROJECTIONS * INTEGER_BYTES

# A tensor's byte says by how many steps its norm lies below 2 ** exponent.
STEPS_AN_OCTAVE = 6
NEGLIGIBLE = 254  # that far below or further, as zero is
LEFT_OUT = 255  # it is no part of the sum, which it would spoil: it holds NaN or infinity, or is as large as a mask
LARGEST_NORM = 2.0**100

# These decide a block's size, so a dtype cannot be added within a format.
LOSS_DTYPES = ("float64", "float32", "float16", "bfloat16")
REAL_DTYPES = (
    *LOSS_DTYPES,
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz", "float8_e8m0fnu"),
)
_SKETCHED_DTYPES = {*REAL_DTYPES, "bool", "complex128", "complex64", "complex32"}


class Group(NamedTuple):
    """Tensors whose sketches are summed. Sites that one run may have without the other are in groups of their own."""

    phase: str  # buffers count as parameters
    no_grad: bool
    detail: bool


def is_single_loss(site: Site, form: Form) -> bool:
    """Such a tensor is in no group. The block holds its value."""
    return site.phase == "loss" and form.numel == 1 and form.dtype in LOSS_DTYPES


def is_sketched(site: Site, form: Form) -> bool:
    return site.judged and form.dtype in _SKETCHED_DTYPES and form.numel > 0


class BlockLayout:
    """The block of a row with these slots: the losses, the groups' sums, their members' norms, and zeros."""

    def __init__(self, slots: Iterable[tuple[Site, Form]]) -> None:
        self.losses: list[int] = []  # these and the members are places in the row
        self.groups: dict[Group, list[int]] = {}
        for place, (site, form) in enumerate(slots):
            if is_single_loss(site, form):
                self.losses.append(place)
            elif is_sketched(site, form):
                phase = "parameter" if site.phase == "buffer" else site.phase
                self.groups.setdefault(Group(phase, site.no_grad, site.detail), []).append(place)
        self.members = [place for places in self.groups.values() for place in places]
        self.sums_at = 8 * len(self.losses)
        self.norms_at = self.sums_at + SUM_BYTES * len(self.groups)
        self.size = (self.norms_at + len(self.members) + 7) // 8 * 8

"""What a soak runs.

A trip sends one tensor through a stack of reversible blocks and back, and digests what each block gives. A round is the
trips that share one draw of weights and input, so all of them must give the same digests.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

TOLERANCE = 1e-3
TRIPS_PER_ROUND = 50
RERUNS = 3  # after a wrong trip
CPU = -1  # in place of a CUDA index

# Rounding error grows with depth, and the tolerance is for at most 32 blocks.
_LIMITS = {"batch_size": (1, 65_536), "blocks": (1, 32), "channels": (2, 4096), "size": (1, 8192)}

TripDigests = tuple[int, ...]  # one for each of Sizes.sites


class TripSite(NamedTuple):
    direction: str  # input, forward or inverse
    block: int | None


@dataclass(frozen=True)
class Sizes:
    batch_size: int = 20
    blocks: int = 32
    channels: int = 128
    size: int = 128  # height and width

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch_size, self.channels, self.size, self.size

    @property
    def sample_bytes(self) -> int:
        return 4 * self.channels * self.size**2

    @property
    def input_bytes(self) -> int:
        return self.batch_size * self.sample_bytes

    @property
    def weight_bytes(self) -> int:
        """Of each block's 3x3, depthwise 5x5 and 1x1 convolution."""
        half = self.channels // 2
        return 4 * self.blocks * (9 * self.channels * half + 25 * half + self.channels**2)

    @property
    def sites(self) -> list[TripSite]:
        """The tensors that a trip digests, in order."""
        forward = [TripSite("forward", block) for block in range(self.blocks)]
        inverse = [TripSite("inverse", block) for block in reversed(range(self.blocks))]
        return [TripSite("input", None), *forward, *inverse]

    @property
    def trip_bytes(self) -> int:
        return len(self.sites) * self.input_bytes

    def problem(self) -> str | None:
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            if not low <= value <= high:
                return f"{name.replace('_', ' ')} {value} is out of range; use {low} to {high}"
        if self.channels % 2:
            return f"channels {self.channels} is odd; use an even number"
        return None


@dataclass(frozen=True)
class BitFlip:
    """The self-test's fault: the lowest bit of one value, in one trip of a round."""

    trip: int
    site: int  # an index into Sizes.sites
    element: int


@dataclass(frozen=True)
class SoakPlan:
    devices: tuple[int, ...] = (0,)  # CUDA indices or CPU; empty for every GPU
    minutes: float = 30  # 0 or less is for ever
    sizes: Sizes = Sizes()
    seed: int = 0
    trips: int | None = None  # end after this many, even with time left
    flip: BitFlip | None = None
    replay: str | None = None  # a kept fault's folder, to take the tensors from

    @property
    def seconds(self) -> float | None:
        return self.minutes * 60 if self.minutes > 0 else None


def device_label(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{index}"


def first_differing_site(one: TripDigests, other: TripDigests) -> int | None:
    for site, (left, right) in enumerate(zip(one, other, strict=True)):
        if left != right:
            return site
    return None

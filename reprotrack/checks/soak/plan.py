"""What a soak runs."""

from __future__ import annotations

from dataclasses import dataclass

TOLERANCE = 1e-3
TRIPS_PER_ROUND = 50  # a round is the trips that share one draw of weights and input
RERUNS = 3
CPU = -1

# Rounding error grows with depth, and the tolerance is for at most 32 blocks.
LIMITS = {"batch_size": (1, 65_536), "blocks": (1, 32), "channels": (2, 4096), "size": (1, 8192)}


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
    def weight_bytes(self) -> int:
        half = self.channels // 2
        return 4 * self.blocks * (9 * self.channels * half + 25 * half + self.channels**2)

    @property
    def sites(self) -> list[tuple[str, int | None]]:
        """(direction, block) of each tensor that a trip digests, in order."""
        blocks = range(self.blocks)
        return [("input", None), *(("forward", n) for n in blocks), *(("inverse", n) for n in reversed(blocks))]

    @property
    def trip_bytes(self) -> int:
        return len(self.sites) * self.batch_size * self.sample_bytes

    def problem(self) -> str | None:
        for name, (low, high) in LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not low <= value <= high:
                return f"{name.replace('_', ' ')} {value} is out of range; use {low} to {high}"
        return f"channels {self.channels} is odd; use an even number" if self.channels % 2 else None


@dataclass(frozen=True)
class Flip:
    """The self-test's fault: the lowest bit of one value, once."""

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
    flip: Flip | None = None
    replay: str | None = None  # a kept fault's folder, to take the tensors from


def device_label(index: int) -> str:
    return "cpu" if index == CPU else f"cuda:{index}"

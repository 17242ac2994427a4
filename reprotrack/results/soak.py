"""What `soak` reports while it works, and answers.

A SoakResult is public as JSON, field for field. docs/checks.md describes it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from reprotrack.results.checks import CheckVerdict

FaultKind = Literal["mismatch", "nonfinite", "tolerance", "disagreement", "ecc", "crash", "hang"]
SoakMode = Literal["soak", "self_test", "replay"]


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    device: str
    message: str
    round: int | None = None
    trip: int | None = None  # within the round
    direction: str | None = None  # input, forward or inverse
    block: int | None = None
    lasting: bool | None = None  # None where no rerun could tell
    differing: int | None = None  # values of the recovered halves that the fault changed
    max_ulp: int | None = None
    max_abs: float | None = None
    kept: str | None = None  # the folder to replay


@dataclass(frozen=True)
class SoakedDevice:
    device: str  # as torch names it
    name: str = ""  # empty until its worker is ready
    trips: int = 0  # those that were compared with a repeat, and equal
    bytes_checked: int = 0
    seconds: float = 0.0
    max_error: float = 0.0
    temperature: float | None = None  # °C
    max_temperature: float | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    ecc_corrected: int | None = None  # since the soak began
    ecc_uncorrected: int | None = None
    sensors_unknown: str | None = None  # why some of the sensors' fields are None


@dataclass(frozen=True)
class SoakProgress:
    seconds: float
    planned_seconds: float | None  # None where it is not the clock that ends the soak
    devices: tuple[SoakedDevice, ...]


@dataclass(frozen=True)
class SoakResult:
    verdict: CheckVerdict
    reason: str
    mode: SoakMode
    interrupted: bool
    seed: int
    batch_size: int
    blocks: int
    channels: int
    size: int
    tolerance: float
    devices: tuple[SoakedDevice, ...]
    rounds_compared: int  # between devices
    faults: tuple[Fault, ...]
    notes: tuple[str, ...]

"""The folder that a fault leaves behind: fault.json, and the input and weights in tensors.safetensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from reprotrack.checks.soak.plan import Sizes, TripDigests
from reprotrack.errors import ReprotrackError
from reprotrack.schema.sealed import write_sealed
from reprotrack.schema.unseal import read_sealed

FAULT_FILE = "fault.json"
TENSORS_FILE = "tensors.safetensors"


@dataclass(frozen=True)
class KeptFault:
    sizes: Sizes
    seed: int
    round: int
    message: str
    platform: str  # digests can be compared only where this is equal
    faulty: TripDigests  # of the trip that was wrong; empty if two devices disagreed and no third decided
    healthy: TripDigests  # of the trips that agreed; empty if none did


def write_fault(folder: Path, fault: KeptFault) -> None:
    write_sealed(folder / FAULT_FILE, fault)


def read_fault(folder: Path) -> KeptFault:
    for name in (FAULT_FILE, TENSORS_FILE):
        if not (folder / name).is_file():
            raise bad_replay(folder, f"it has no {name}")
    try:
        fault = read_sealed(folder / FAULT_FILE, KeptFault)
    except ReprotrackError as error:
        raise bad_replay(folder, f"its {FAULT_FILE} was changed or cut short") from error
    sizes = fault.sizes
    if problem := sizes.problem():
        raise bad_replay(folder, problem)
    if any(digests and len(digests) != len(sizes.sites) for digests in (fault.faulty, fault.healthy)):
        raise bad_replay(folder, "its digests do not fit its sizes")
    if (folder / TENSORS_FILE).stat().st_size < sizes.weight_bytes + sizes.input_bytes:
        raise bad_replay(folder, f"its {TENSORS_FILE} is cut short")
    return fault


def bad_replay(folder: Path | str, problem: str) -> ReprotrackError:
    return ReprotrackError(f"cannot replay {folder}: {problem}. Give a folder that a failed soak kept.", "bad-replay")

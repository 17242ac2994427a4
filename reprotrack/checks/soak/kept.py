"""The folder that a fault leaves behind: fault.json, and the input and weights in tensors.safetensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from reprotrack.checks.soak.plan import Sizes
from reprotrack.errors import ReprotrackError
from reprotrack.schema.sealed import read_sealed, write_sealed

DESCRIPTION, TENSORS = "fault.json", "tensors.safetensors"


@dataclass(frozen=True)
class KeptFault:
    sizes: Sizes
    seed: int
    round: int
    message: str
    platform: str  # digests can be compared only where this is equal
    faulty: tuple[
        int, ...
    ]  # the digests of the trip that was wrong; empty if two devices disagreed and no third decided
    healthy: tuple[int, ...]  # those of the trips that agreed; empty if none did


def write_fault(folder: Path, fault: KeptFault) -> None:
    write_sealed(folder / DESCRIPTION, fault)


def read_fault(folder: Path) -> KeptFault:
    for name in (DESCRIPTION, TENSORS):
        if not (folder / name).is_file():
            raise bad_replay(folder, f"it has no {name}")
    try:
        fault = read_sealed(folder / DESCRIPTION, KeptFault)
    except ReprotrackError:
        raise bad_replay(folder, f"its {DESCRIPTION} was changed or cut short") from None
    if problem := fault.sizes.problem():
        raise bad_replay(folder, problem)
    if {len(fault.faulty), len(fault.healthy)} - {0, len(fault.sizes.sites)}:
        raise bad_replay(folder, "its digests do not fit its sizes")
    if (folder / TENSORS).stat().st_size < fault.sizes.weight_bytes + fault.sizes.batch_size * fault.sizes.sample_bytes:
        raise bad_replay(folder, f"its {TENSORS} is cut short")
    return fault


def bad_replay(folder: Path | str, problem: str) -> ReprotrackError:
    return ReprotrackError(f"cannot replay {folder}: {problem}. Give a folder that a failed soak kept.", "bad-replay")

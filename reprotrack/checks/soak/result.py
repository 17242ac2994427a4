"""What a soak found, and its JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from reprotrack.checks.outcome import Verdict
from reprotrack.checks.soak.plan import TOLERANCE, SoakPlan
from reprotrack.checks.soak.sensors import Reading

FaultKind = Literal["mismatch", "nonfinite", "tolerance", "disagreement", "ecc", "crash", "hang"]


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
class DeviceState:
    device: str
    name: str = ""
    trips: int = 0  # those that were compared with a repeat, and equal
    seconds: float = 0.0
    max_error: float = 0.0
    reading: Reading = Reading()  # noqa: RUF009 (frozen)


@dataclass(frozen=True)
class SoakResult:
    verdict: Verdict
    reason: str
    plan: SoakPlan
    devices: tuple[DeviceState, ...]
    faults: tuple[Fault, ...]
    notes: tuple[str, ...]
    interrupted: bool
    rounds_compared: int  # between devices
    mode: Literal["soak", "self_test", "replay"] = "soak"


def first_difference(a: list[int], b: list[int]) -> int | None:
    return next((site for site, (left, right) in enumerate(zip(a, b, strict=True)) if left != right), None)


def device_json(state: DeviceState, plan: SoakPlan) -> dict[str, Any]:
    reading = state.reading
    return {
        "device": state.device,
        "name": state.name,
        "trips": state.trips,
        "bytes_checked": state.trips * plan.sizes.trip_bytes,
        "seconds": state.seconds,
        "max_error": state.max_error,
        "temperature": reading.temperature,
        "max_temperature": reading.max_temperature,
        "clock_mhz": reading.clock_mhz,
        "memory_clock_mhz": reading.memory_clock_mhz,
        "ecc_corrected": reading.ecc_corrected,
        "ecc_uncorrected": reading.ecc_uncorrected,
        "sensors_unknown": reading.unknown,
    }


def _fault_json(fault: Fault) -> dict[str, Any]:
    return {
        "kind": fault.kind,
        "device": fault.device,
        "message": fault.message,
        "round": fault.round,
        "trip": fault.trip,
        "direction": fault.direction,
        "block": fault.block,
        "lasting": fault.lasting,
        "differing": fault.differing,
        "max_ulp": fault.max_ulp,
        "max_abs": fault.max_abs,
        "kept": fault.kept,
    }


def soak_json(result: SoakResult) -> dict[str, Any]:
    plan, sizes = result.plan, result.plan.sizes
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "mode": result.mode,
        "interrupted": result.interrupted,
        "seed": plan.seed,
        "batch_size": sizes.batch_size,
        "blocks": sizes.blocks,
        "channels": sizes.channels,
        "size": sizes.size,
        "tolerance": TOLERANCE,
        "devices": [device_json(state, plan) for state in result.devices],
        "rounds_compared": result.rounds_compared,
        "faults": [_fault_json(fault) for fault in result.faults],
        "notes": list(result.notes),
    }

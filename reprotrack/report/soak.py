"""A soak's JSON as terminal text."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import Any

from reprotrack.report.comparison import count, labelled

_RERUNS = {
    True: "lasting: it happened again",
    False: "passing: the reruns were clean, as after a glitch from heat, power or memory",
}


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02d}"


def _bytes(size: float) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"


def _work(device: dict[str, Any]) -> str:
    return f"{count(device['trips'], 'trip')}, {_bytes(device['bytes_checked'])} checked"


def _sensors(device: dict[str, Any]) -> list[str]:
    parts = []
    if device["temperature"] is not None:
        parts.append(f"{device['temperature']:.0f} °C (max {device['max_temperature']:.0f})")
    if device["clock_mhz"]:
        parts.append(f"{device['clock_mhz']:.0f} MHz")
    if device["memory_clock_mhz"]:
        parts.append(f"memory {device['memory_clock_mhz']:.0f} MHz")
    if None not in (device["ecc_corrected"], device["ecc_uncorrected"]):
        parts.append(f"ECC {device['ecc_corrected']} corrected, {device['ecc_uncorrected']} uncorrected")
    return parts


def progress_lines(seconds: float, minutes: float, devices: list[dict[str, Any]]) -> list[str]:
    time = _clock(seconds) + (f" of {_clock(minutes * 60)}" if minutes > 0 else "")
    return [f"{time}  {device['device']}  {', '.join([_work(device), *_sensors(device)])}" for device in devices]


def _device(device: dict[str, Any]) -> Iterator[str]:
    yield f"{device['name'] or 'not started'}: {_work(device)} in {_clock(device['seconds'])}"
    if device["trips"]:
        yield f"largest round-trip error {device['max_error']:.1e}"
    if sensors := _sensors(device):
        yield ", ".join(sensors)
    if device["sensors_unknown"]:
        yield f"not read ({device['sensors_unknown']})"


def _fault(fault: dict[str, Any]) -> Iterator[str]:
    yield f"{fault['device']}: {fault['message']}"
    if fault["round"] is not None:
        place = [f"round {fault['round']}", *([f"trip {fault['trip']}"] if fault["trip"] is not None else [])]
        if fault["direction"]:
            place.append("the input" if fault["block"] is None else f"block {fault['block']} ({fault['direction']})")
        yield f"first at {', '.join(place)}"
    if fault["differing"]:
        values = count(fault["differing"], "recovered value")
        yield f"{values} changed, max {fault['max_ulp']:,} ULP ({fault['max_abs']:.1e})"
    if fault["lasting"] is not None:
        yield _RERUNS[fault["lasting"]]


def _next(soak: dict[str, Any]) -> list[str]:
    indices = ",".join(device["device"].replace("cuda:", "").replace("cpu", "-1") for device in soak["devices"])
    kept = [fault["kept"] for fault in soak["faults"] if fault["kept"]]
    if soak["verdict"] != "failed":
        return []
    return [f"reprotrack soak -i {indices} --replay {shlex.quote(folder)}" for folder in kept] or ["reprotrack doctor"]


def soak_text(soak: dict[str, Any]) -> str:
    mode = {"soak": "", "self_test": "self-test: ", "replay": "replay: "}[soak["mode"]]
    lines = [f"{soak['verdict'].upper()}  {mode}{soak['reason']}"]
    for fault in soak["faults"]:
        lines += labelled("Planted" if soak["verdict"] == "passed" else "Fault", _fault(fault))
    shape = (soak["batch_size"], soak["channels"], soak["size"], soak["size"])
    lines += labelled("Work", [f"{count(soak['blocks'], 'block')} on {shape}, seed {soak['seed']}"])
    for device in soak["devices"]:
        lines += labelled(device["device"], _device(device))
    if soak["rounds_compared"]:
        lines += labelled("Peers", [f"{count(soak['rounds_compared'], 'round')} compared between devices"])
    return "\n".join([*lines, *labelled("Note", soak["notes"]), *labelled("Next", _next(soak))])

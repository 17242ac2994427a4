"""Temperature, clocks and ECC counts. Read from the supervising process, so they cost the device nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Reading:
    temperature: float | None = None  # °C
    max_temperature: float | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    ecc_corrected: int | None = None  # since the soak began
    ecc_uncorrected: int | None = None
    unknown: str | None = None  # why some of these are None


def _cpu_clock() -> float:
    if (frequency := psutil.cpu_freq()) is None:
        raise OSError("the system does not report it")
    return frequency.current


def _cpu_temperature() -> float:
    sensors = psutil.sensors_temperatures()
    values = [entry.current for name in ("coretemp", "k10temp", "cpu_thermal") for entry in sensors.get(name, ())]
    if not values:
        raise LookupError("no sensor")
    return max(values)


def _gpu_readers(uuid: str) -> dict[str, Callable[[], float]]:
    import pynvml as nvml

    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)  # NVML's indices ignore CUDA_VISIBLE_DEVICES

    def ecc(kind: int) -> Callable[[], float]:
        return lambda: nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC)

    return {
        "temperature": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "clock": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "memory clock": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        "corrected ECC": ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "uncorrected ECC": ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    }


class Sensors:
    """Of the GPU with this UUID, or of the CPU. Reading never raises."""

    def __init__(self, uuid: str | None) -> None:
        self._readers: dict[str, Callable[[], float]] = {}
        self._first: dict[str, float] = {}
        self._last: dict[str, float] = {}
        self._unknown: dict[str, str] = {}
        self._hottest: float | None = None
        if uuid is None:
            self._readers = {"temperature": _cpu_temperature, "clock": _cpu_clock}
            return
        try:
            self._readers = _gpu_readers(uuid)
        except Exception as error:
            self._unknown["NVML"] = str(error)

    def read(self) -> Reading:
        for name, reader in self._readers.items():
            try:
                self._last[name] = reader()
                self._first.setdefault(name, self._last[name])
            except Exception as error:
                self._unknown[name] = str(error)
        if "temperature" in self._last:
            self._hottest = max(self._last["temperature"], self._hottest or 0)
        return Reading(
            temperature=self._last.get("temperature"),
            max_temperature=self._hottest,
            clock_mhz=self._last.get("clock"),
            memory_clock_mhz=self._last.get("memory clock"),
            ecc_corrected=self._rise("corrected ECC"),
            ecc_uncorrected=self._rise("uncorrected ECC"),
            unknown="; ".join(f"{name}: {why}" for name, why in self._unknown.items()) or None,
        )

    def _rise(self, name: str) -> int | None:
        return int(self._last[name] - self._first[name]) if name in self._last else None

"""Temperature, clocks and ECC counts. Read from the supervising process, so they cost the device nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import psutil

from reprotrack.errors import swallowed
from reprotrack.results.soak import SoakedDevice

_Readers = dict[str, Callable[[], float]]  # by sensor


class _NoSensor(Exception):
    """The machine lacks it, as is usual in a container or a virtual machine."""


def _cpu_clock() -> float:
    frequency = psutil.cpu_freq()
    if frequency is None:
        raise _NoSensor("the system does not report it")
    return frequency.current


def _cpu_temperature() -> float:
    chips = psutil.sensors_temperatures()
    values = [entry.current for chip in ("coretemp", "k10temp", "cpu_thermal") for entry in chips.get(chip, ())]
    if not values:
        raise _NoSensor("no sensor")
    return max(values)


def _gpu_readers(uuid: str) -> _Readers:
    import pynvml as nvml

    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)  # NVML's indices ignore CUDA_VISIBLE_DEVICES
    ecc_errors = partial(nvml.nvmlDeviceGetTotalEccErrors, gpu)
    return {
        "temperature": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "clock": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "memory clock": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        "corrected ECC": lambda: ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
        "uncorrected ECC": lambda: ecc_errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
    }


class Sensors:
    """Of the GPU with this UUID, or of the CPU. Reading never raises: a sensor that fails keeps its last value."""

    def __init__(self, uuid: str | None) -> None:
        self._readers: _Readers = {}
        self._first: dict[str, float] = {}
        self._last: dict[str, float] = {}
        self._why_unknown: dict[str, str] = {}
        self._hottest: float | None = None
        if uuid is None:
            self._readers = {"temperature": _cpu_temperature, "clock": _cpu_clock}
            return
        try:
            self._readers = _gpu_readers(uuid)
        except Exception as error:
            swallowed(error)
            self._why_unknown["NVML"] = str(error)

    def read_into(self, device: SoakedDevice) -> SoakedDevice:
        for sensor in self._readers:
            self._read(sensor)
        if "temperature" in self._last:
            self._hottest = max(self._last["temperature"], self._hottest or 0)
        reasons = [f"{sensor}: {why}" for sensor, why in self._why_unknown.items()]
        return replace(
            device,
            temperature=self._last.get("temperature"),
            max_temperature=self._hottest,
            clock_mhz=self._last.get("clock"),
            memory_clock_mhz=self._last.get("memory clock"),
            ecc_corrected=self._rise("corrected ECC"),
            ecc_uncorrected=self._rise("uncorrected ECC"),
            sensors_unknown="; ".join(reasons) or None,
        )

    def _read(self, sensor: str) -> None:
        try:
            self._last[sensor] = self._readers[sensor]()
        except _NoSensor as reason:
            self._why_unknown[sensor] = str(reason)
        except Exception as error:
            if sensor not in self._why_unknown:  # once, not every second
                swallowed(error)
            self._why_unknown[sensor] = str(error)
        else:
            self._first.setdefault(sensor, self._last[sensor])

    def _rise(self, sensor: str) -> int | None:
        if sensor not in self._last:
            return None
        return int(self._last[sensor] - self._first[sensor])

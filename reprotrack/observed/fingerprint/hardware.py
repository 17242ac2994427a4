"""The host, its processor, the interpreter and the GPUs in use."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Callable
from typing import Any

from reprotrack.observed.fingerprint.libraries import Library
from reprotrack.schema.facts import Fact

_KERNEL_FEATURES = ("avx", "amx", "fma", "f16c", "sse4", "sve", "asimd", "bf16", "i8mm")


def _read(fact_id: str, reader: Callable[[], object]) -> Fact:
    try:
        return Fact(fact_id, "environment", str(reader()))
    except (OSError, AttributeError, LookupError, RuntimeError) as error:
        return Fact(fact_id, "environment", None, f"{type(error).__name__}: {error}")


def _first_processor() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo") as file:
            lines = file.read(8192).partition("\n\n")[0].splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def host_facts() -> list[Fact]:
    cpu = _first_processor()
    flags = (cpu.get("flags") or cpu.get("Features") or "").split()
    readers: dict[str, Callable[[], object]] = {
        "host.name": platform.node,
        "host.system": lambda: f"{platform.system()} {platform.release()}",
        "python.version": lambda: f"{sys.implementation.name} {sys.version.split()[0]}",
        "python.executable": _interpreter,
        "cpu.model": lambda: cpu.get("model name") or f"{platform.machine()} {cpu.get('CPU part', '')}".strip(),
        "cpu.count": lambda: len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }
    if flags:
        readers["cpu.features"] = lambda: " ".join(sorted(flag for flag in flags if flag.startswith(_KERNEL_FEATURES)))
    return [_read(fact_id, reader) for fact_id, reader in readers.items()]


def _interpreter() -> str:
    """One spelling for an environment's python, python3 and python3.11."""
    plain = os.path.join(os.path.dirname(sys.executable), "python")
    return plain if os.path.exists(plain) and os.path.samefile(plain, sys.executable) else sys.executable


def torch_facts(torch: Any) -> list[Fact]:
    return [
        _read("cpu.capability", lambda: torch._C._get_cpu_capability()),
        _read("threads.interop", lambda: torch.get_num_interop_threads()),
    ]


def cuda_is_running(torch: Any) -> bool:
    cuda = getattr(torch, "cuda", None)
    return cuda is not None and cuda.is_initialized()


def gpu_facts(torch: Any, libraries: list[Library]) -> list[Fact]:
    """Of the devices that have a context already. Asking for their properties makes none."""
    if not cuda_is_running(torch):
        return []
    indices = [index for index in range(torch._C._cuda_getDeviceCount()) if torch._C._cuda_hasPrimaryContext(index)]
    devices = [torch.cuda.get_device_properties(index) for index in indices or [0]]

    def distinct(describe: Callable[[Any], object]) -> Callable[[], str]:
        return lambda: ", ".join(sorted({str(describe(device)) for device in devices}))

    # The driver's library carries the driver's full version in its file name.
    driver = next((library.version for library in libraries if library.name == "cuda"), None)
    return [
        _read("gpu.model", distinct(lambda device: device.name)),
        _read("gpu.capability", distinct(lambda device: f"{device.major}.{device.minor}")),
        _read("gpu.multiprocessors", distinct(lambda device: device.multi_processor_count)),
        Fact(
            "gpu.driver", "environment", driver, None if driver else "the driver's library has no version in its name"
        ),
    ]

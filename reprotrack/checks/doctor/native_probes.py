"""Probes of the driver and of one library file, through ctypes. Each runs in a process of its own.

A probe sends its report again whenever it has learnt something, since the next call may crash.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import CDLL, byref, c_int, c_void_p
from dataclasses import dataclass

from reprotrack.errors import swallowed, swallowing
from reprotrack.launch.isolated_main import Channel, describe_error

# The function that makes a handle, its further arguments, and the one that destroys it.
_HANDLE_FUNCTIONS: dict[str, tuple[str, tuple[object, ...], str]] = {
    "cudnn": ("cudnnCreate", (), "cudnnDestroy"),
    "cublas": ("cublasCreate_v2", (), "cublasDestroy_v2"),
    "cudart": ("cudaStreamCreate", (), "cudaStreamDestroy"),
    "nccl": ("ncclCommInitAll", (1, None), "ncclCommDestroy"),
}


@dataclass
class DriverReport:
    missing: bool = False
    version: str | None = None
    cuda: int = 0  # the newest CUDA that it supports: 12040 is 12.4
    installed: int = 0  # GPUs that NVML counts, which ignores CUDA_VISIBLE_DEVICES
    visible: int = 0
    status: int = 0  # the CUresult of starting it
    status_name: str | None = None
    problem: str | None = None  # why the probe did not finish

    @property
    def has_gpu(self) -> bool:
        return bool(self.visible or self.installed)


@dataclass
class LibraryReport:
    version: str | None = None
    why_no_version: str | None = None
    handle_works: bool | None = None  # None if none was tried


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def cudnn_version(number: int) -> str:
    """Before version 9 the major version counted thousands: 8907 is 8.9.7, and 91002 is 9.10.2."""
    major, rest = divmod(number, 10_000 if number >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def probe_driver(channel: Channel) -> None:
    try:
        driver = CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        channel.send(DriverReport(missing=True))
        return
    supported = c_int()
    driver.cuDriverGetVersion(byref(supported))
    report = DriverReport(cuda=supported.value)
    channel.send(report)

    _ask_nvml(report)
    channel.send(report)

    visible = c_int()
    report.status = driver.cuInit(0)
    if not report.status:
        report.status = driver.cuDeviceGetCount(byref(visible))
    if report.status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(report.status, byref(name))
        report.status_name = name.value.decode() if name.value else f"error {report.status}"
    report.visible = visible.value
    channel.send(report)


def _ask_nvml(report: DriverReport) -> None:
    import pynvml

    with swallowing(pynvml.NVMLError):
        pynvml.nvmlInit()
        report.version = pynvml.nvmlSystemGetDriverVersion()
        report.installed = pynvml.nvmlDeviceGetCount()


def probe_library(channel: Channel, *, family: str, path: str, folders: Sequence[str], gpu: bool) -> None:
    """`folders` hold the libraries that this one needs."""
    if sys.platform == "win32":
        for folder in folders:
            os.add_dll_directory(folder)
    library = CDLL(path)
    report = LibraryReport()
    try:
        report.version = _version_of(library, family)
    except RuntimeError as error:  # some runtimes tell their version only with a driver
        swallowed(error)
        report.why_no_version = describe_error(error)
    channel.send(report)
    if gpu:
        create, arguments, destroy = _HANDLE_FUNCTIONS[family]
        handle = c_void_p()
        _call(library, create, byref(handle), *arguments)
        _call(library, destroy, handle)
        report.handle_works = True
        channel.send(report)


def _version_of(library: CDLL, family: str) -> str:
    if family == "cudnn":
        library.cudnnGetVersion.restype = ctypes.c_size_t
        return cudnn_version(library.cudnnGetVersion())
    if family == "cublas":
        return ".".join(str(_number_from(library, "cublasGetProperty", part)) for part in range(3))
    if family == "cudart":
        return cuda_version(_number_from(library, "cudaRuntimeGetVersion"))
    return cudnn_version(_number_from(library, "ncclGetVersion"))  # NCCL changed its encoding as cuDNN did


def _call(library: CDLL, function: str, *arguments: object) -> None:
    status = getattr(library, function)(*arguments)
    if status:
        raise RuntimeError(f"{function} returned status {status}")


def _number_from(library: CDLL, function: str, *arguments: object) -> int:
    number = c_int()
    _call(library, function, *arguments, byref(number))
    return number.value

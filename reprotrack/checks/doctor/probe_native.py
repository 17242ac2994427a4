"""Child-process probes of the driver and of one library file, through ctypes."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import Any

from reprotrack.checks.child_main import Channel, describe_error
from reprotrack.errors import swallowing


def _nvml(channel: Channel) -> None:
    import pynvml

    with swallowing(pynvml.NVMLError):
        pynvml.nvmlInit()
        channel.send(version=pynvml.nvmlSystemGetDriverVersion(), installed=pynvml.nvmlDeviceGetCount())


def driver(channel: Channel) -> None:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        channel.send(missing=str(error))
        return
    version, count, name = c_int(), c_int(), ctypes.c_char_p()
    cuda.cuDriverGetVersion(byref(version))
    channel.send(cuda=version.value)
    _nvml(channel)
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)):
        cuda.cuGetErrorName(status, byref(name))
        channel.send(status=status, status_name=(name.value or b"").decode() or f"error {status}")
    channel.send(visible=count.value)


def cudnn_version(number: int) -> str:
    """Before version 9 the major version counted thousands: 8907 is 8.9.7, and 91002 is 9.10.2."""
    major, rest = divmod(number, 10_000 if number >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _call(library: Any, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} returned status {status}")


def _number(library: Any, name: str, *arguments: object) -> int:
    value = c_int()
    _call(library, name, *arguments, byref(value))
    return value.value


def _cudnn(library: Any) -> str:
    library.cudnnGetVersion.restype = ctypes.c_size_t
    return cudnn_version(library.cudnnGetVersion())


_VERSIONS: dict[str, Callable[[Any], str]] = {
    "cudnn": _cudnn,
    "cublas": lambda library: ".".join(str(_number(library, "cublasGetProperty", part)) for part in range(3)),
    "cudart": lambda library: cuda_version(_number(library, "cudaRuntimeGetVersion")),
    "nccl": lambda library: cudnn_version(_number(library, "ncclGetVersion")),  # NCCL changed its encoding likewise
}
# The function that makes a handle, its further arguments, and the one that destroys it.
_HANDLES: dict[str, tuple[str, tuple[object, ...], str]] = {
    "cudnn": ("cudnnCreate", (), "cudnnDestroy"),
    "cublas": ("cublasCreate_v2", (), "cublasDestroy_v2"),
    "cudart": ("cudaStreamCreate", (), "cudaStreamDestroy"),
    "nccl": ("ncclCommInitAll", (1, None), "ncclCommDestroy"),
}


def library(channel: Channel, *, family: str, path: str, folders: list[str], gpu: bool) -> None:
    if sys.platform == "win32":
        for folder in folders:
            os.add_dll_directory(folder)
    loaded = ctypes.CDLL(path)
    try:
        channel.send(version=_VERSIONS[family](loaded))
    except RuntimeError as error:  # some runtimes tell their version only with a driver
        channel.send(no_version=describe_error(error))
    if gpu:
        create, arguments, destroy = _HANDLES[family]
        handle = c_void_p()
        _call(loaded, create, byref(handle), *arguments)
        _call(loaded, destroy, handle)
        channel.send(handle=True)

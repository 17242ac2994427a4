"""Loads and launches kernels through the CUDA driver, which torch has already loaded and started."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import lru_cache
from typing import NamedTuple

from reprotrack.observed.torch.cuda.cubins import NoKernels, UnfitKernels, load_kernels

THREADS = 256

_CONFIG = struct.Struct("@7IPPI")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc
# CUdevice_attribute
_MULTIPROCESSORS = 16
_MAJOR = 75
_MINOR = 76
_MOST_SHARED = 97
_MOST_DYNAMIC_SHARED = 8  # a CUfunction_attribute
# CUresult: an invalid image, one for another GPU, invalid or too new PTX, an invalid source
_UNFIT_IMAGE = (200, 209, 218, 222, 300)


@lru_cache(maxsize=None)
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise NoKernels(f"the NVIDIA driver cannot be loaded: {error}") from None
    if not hasattr(library, "cuLaunchKernelEx"):
        raise NoKernels("the NVIDIA driver is older than CUDA 12")
    return library


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorName(code, byref(text))
        kind = UnfitKernels if code in _UNFIT_IMAGE else NoKernels
        raise kind(f"{name} failed with {(text.value or b'').decode() or code}")


def _load_module(image: bytes) -> c_void_p:
    module = c_void_p()
    _call("cuModuleLoadData", byref(module), image)
    return module


class GpuSize(NamedTuple):
    multiprocessors: int
    shared_limit: int  # bytes of shared memory for one thread block


class GpuContext:
    """One GPU's primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        self._handle = c_int()
        self._context = c_void_p()
        _call("cuDeviceGet", byref(self._handle), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), self._handle)
        self.size = GpuSize(self._attribute(_MULTIPROCESSORS), self._attribute(_MOST_SHARED))
        self._modules: dict[str, c_void_p] = {}
        count = c_int()
        _call("cuDeviceGetCount", byref(count))
        self.is_only_gpu = count.value == 1

    def _attribute(self, number: int) -> int:
        value = c_int()
        _call("cuDeviceGetAttribute", byref(value), number, self._handle)
        return value.value

    def is_current(self) -> bool:
        context = c_void_p()
        _library().cuCtxGetCurrent(byref(context))
        return context.value == self._context.value

    @contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def function(self, source: str, name: str) -> c_void_p:
        with self.current():
            if source not in self._modules:
                driver = c_int()
                _call("cuDriverGetVersion", byref(driver))
                architecture = f"{self._attribute(_MAJOR)}{self._attribute(_MINOR)}"
                self._modules[source] = load_kernels(source, architecture, driver.value, _load_module)
            function = c_void_p()
            _call("cuModuleGetFunction", byref(function), self._modules[source], name.encode())
        return function

    def pinned(self, size: int) -> int:
        """The address of host memory that every GPU can write to."""
        address = c_void_p()
        with self.current():
            _call("cuMemHostAlloc", byref(address), c_size_t(size), _PORTABLE_AND_MAPPED)
        return address.value or 0

    def synchronize(self) -> None:
        with self.current():
            _call("cuCtxSynchronize")


@lru_cache(maxsize=None)
def gpu_context(index: int) -> GpuContext:
    return GpuContext(index)


class Kernel:
    """A kernel whose one argument is a struct. Fill `argument`, then launch; the driver copies it at once."""

    def __init__(self, index: int, source: str, name: str) -> None:
        self._gpu = gpu_context(index)
        self.argument = ctypes.create_string_buffer(4096)
        self._config = ctypes.create_string_buffer(64)
        parameters = (c_void_p * 1)(ctypes.addressof(self.argument))
        self._arguments = self._config, self._gpu.function(source, name), parameters, None
        self._launch = _library().cuLaunchKernelEx

    def allow_shared(self, size: int) -> None:
        """Lets a launch ask for that many bytes of shared memory."""
        with self._gpu.current():
            _call("cuFuncSetAttribute", self._arguments[1], _MOST_DYNAMIC_SHARED, size)

    def launch(self, stream: int, blocks: int, rows: int = 1, shared: int = 0) -> None:
        _CONFIG.pack_into(self._config, 0, blocks, rows, 1, THREADS, 1, 1, shared, stream, 0, 0)
        if self._gpu.is_only_gpu or self._gpu.is_current():
            error_code = self._launch(*self._arguments)
            if not error_code:
                return
        # Another GPU's context is current, or none is, as in a thread that has not used CUDA yet.
        with self._gpu.current():
            _call("cuLaunchKernelEx", *self._arguments)

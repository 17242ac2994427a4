"""The native libraries that this process has mapped, and the versions that they report. Nothing is loaded to ask."""

from __future__ import annotations

import ctypes
import os
import re
from dataclasses import dataclass
from functools import lru_cache

from xxhash import xxh3_64_hexdigest

from reprotrack.observed.origins import origin
from reprotrack.schema.facts import Fact

# Wheels add a hash to the name, and numpy's OpenBLAS a prefix and a suffix.
_NAME = re.compile(
    r"lib(?:scipy_)?(cudnn\w*|cublasLt|cublas|cudart|cuda|nccl|cufft|curand|cusolver|cusparseLt|cusparse|nvrtc|nvJitLink"
    r"|mkl_(?:rt|core|\w+_thread|sequential)|openblas|blis|c?blas|lapack|dnnl|gomp|iomp5|omp|m|torch_cpu|torch_cuda"
    r"|[jt][ec]malloc\w*)(?:64_?|p)?(?:[-_][\w.-]*)?\.so((?:\.\d+)*)"
)
_PROPERTY_GETTERS = {"cublas", "cublasLt", "cufft", "curand", "cusolver", "cusparse"}


@dataclass(frozen=True)
class Library:
    name: str  # "cudnn", "cudnn_ops", "cublas", "openblas"
    path: str
    version: str | None  # as the library reports it, else from its file name
    build: str  # tells two files of one version apart


def mapped_files() -> list[str] | None:
    """The shared objects, or None where the system does not tell."""
    try:
        with open("/proc/self/maps", "rb") as file:
            lines = file.read().splitlines()
    except OSError:
        return None
    paths = {line[line.index(b"/") :] for line in lines if b".so" in line and b"/" in line}
    return sorted(os.fsdecode(path).removesuffix(" (deleted)") for path in paths)


def cudnn_version_text(number: int) -> str:
    """8907 is 8.9.7 and 91002 is 9.10.2: the encoding changed with version 9."""
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _number(library: ctypes.CDLL, function: str, *before: int) -> int:
    result = ctypes.c_int()
    if library[function](*before, ctypes.byref(result)):
        raise OSError(f"{function} failed")
    return result.value


def _openblas(library: ctypes.CDLL, function: str) -> ctypes._NamedFuncPointer:
    names = (f"{prefix}openblas_{function}{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_"))
    return library[next((name for name in names if hasattr(library, name)), function)]


def _ask(name: str, library: ctypes.CDLL) -> str | None:
    if name in ("cudnn", "cudnn_graph"):
        function = library["cudnnGetVersion"]
        function.restype = ctypes.c_size_t
        return cudnn_version_text(function())
    if name in _PROPERTY_GETTERS:
        return ".".join(str(_number(library, f"{name}GetProperty", part)) for part in range(3))
    if name == "cudart":
        number = _number(library, "cudaRuntimeGetVersion")
        return f"{number // 1000}.{number % 1000 // 10}"
    if name == "nccl":
        number = _number(library, "ncclGetVersion")
        return f"{number // 10_000}.{number % 10_000 // 100}.{number % 100}"
    if name == "openblas":
        function = _openblas(library, "get_config")
        function.restype = ctypes.c_char_p
        return " ".join(function().decode().removeprefix("OpenBLAS").split())
    if name == "mkl_rt":
        text = ctypes.create_string_buffer(256)
        library["MKL_Get_Version_String"](text, 255)
        found = re.search(rb"Version (\S+)", text.value)
        return found[1].decode() if found else None
    if name == "m":
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ") or None
    return None


@lru_cache(maxsize=256)
def _reported_version(name: str, path: str) -> str | None:
    try:
        return _ask(name, ctypes.CDLL(path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY))
    except (OSError, AttributeError, ValueError):
        return None


@lru_cache(maxsize=256)
def _build(path: str) -> str:
    """From the size and the head of the file, where the linker puts its build id."""
    try:
        with open(path, "rb") as file:
            return xxh3_64_hexdigest(file.read(65536), seed=os.fstat(file.fileno()).st_size)[:8]
    except OSError:
        return "unreadable"


def loaded_libraries(*, ask_cuda: bool = True) -> list[Library]:
    """Those that compute, and any of the user's own. Without `ask_cuda`, no function of a CUDA library is called."""
    named = []
    for path in mapped_files() or ():
        file = os.path.basename(path)
        if match := _NAME.fullmatch(file):
            named.append((match[1], path, match[2][1:]))
        elif origin(path) == "user" and ".so" in file:
            named.append((file.removeprefix("lib").partition(".")[0], path, ""))
    mapped = {name for name, _, _ in named}
    libraries = []
    for name, path, in_file_name in named:
        # cuDNN 9 and MKL's dispatcher would load their other parts to answer.
        would_load = (name == "cudnn" and not in_file_name.startswith("8") and "cudnn_graph" not in mapped) or (
            name == "mkl_rt" and "mkl_core" not in mapped
        )
        may_ask = not would_load and (ask_cuda or not is_cuda_library(name))
        version = (_reported_version(name, path) if may_ask else None) or in_file_name or None
        libraries.append(Library(name, path, version, _build(path)))
    return libraries


def is_cuda_library(name: str) -> bool:
    return name.startswith(("cu", "nv", "nccl", "torch_cuda"))


def library_facts(libraries: list[Library]) -> list[Fact]:
    if mapped_files() is None:
        return [Fact("lib.all", "environment", None, "only Linux lists the libraries of a process")]
    copies: dict[str, list[Library]] = {}
    for library in libraries:
        copies.setdefault(library.name.lower(), []).append(library)
    return [
        Fact(
            f"lib.{name}",
            "environment",
            " + ".join(sorted(f"{copy.version or 'no version'} (build {copy.build})" for copy in found)),
            detail={"path": os.pathsep.join(copy.path for copy in found)},
        )
        for name, found in copies.items()
    ]


def blas_thread_facts(libraries: list[Library]) -> list[Fact]:
    """numpy's own pool, which torch.set_num_threads does not touch."""
    counts = set()
    for library in libraries:
        if library.name == "openblas":
            try:
                handle = ctypes.CDLL(library.path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
                counts.add(str(_openblas(handle, "get_num_threads")()))
            except (OSError, AttributeError):
                continue
    return [Fact("threads.openblas", "environment", ", ".join(sorted(counts)))] if counts else []

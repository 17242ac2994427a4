"""Finds every copy of the CUDA libraries, without loading any."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reprotrack.errors import swallowing

FAMILIES = {"cudnn": "cuDNN", "cublas": "cuBLAS", "cudart": "CUDA runtime", "nccl": "NCCL"}

# Wheels may add a hash to the name: libcudart-d0da41ae.so.11.0.
_MAIN_FILE = re.compile(r"lib({0})(?:-[0-9a-f]{{8}})?\.so[.\d]*|({0})(?:64_\d+)?\.dll".format("|".join(FAMILIES)))
_PART_FILE = re.compile(r"(?:lib)?(?:(cudnn)_(?!frontend)\w+|(cublas)lt\w*)(?:-[0-9a-f]{8})?\.(?:so[.\d]*|dll)")

_IN_SITE_PACKAGES = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib", "*.libs", "cupy*/.data/lib")
_IN_CONDA = ("lib", "targets/*/lib", "Library/bin", "Library/bin/x64", "bin")
_IN_TOOLKIT = ("lib64", "lib", "targets/*/lib", "bin", "bin/x64")
_ON_LINUX = (
    *("usr/local/cuda*/lib64", "usr/local/cuda*/targets/*/lib", "opt/cuda/lib64", "usr/local/nvidia/lib64"),
    *("usr/lib/*-linux-gnu", "usr/lib64", "usr/lib", "usr/local/lib"),
)
_IN_PROGRAM_FILES = (
    *(f"NVIDIA GPU Computing Toolkit/CUDA/v*/{folder}" for folder in ("bin", "bin/x64")),
    *(f"NVIDIA/CUDNN/v*/{folder}" for folder in ("bin", "bin/*", "bin/*/x64")),
)


@dataclass(frozen=True)
class Machine:
    """What decides where libraries are."""

    windows: bool
    environ: Mapping[str, str]
    python_path: Sequence[str]
    prefixes: Sequence[str]  # of the interpreter
    linker_cache: Sequence[str] = ()  # files
    root: Path = Path("/")

    @staticmethod
    def here() -> Machine:
        return Machine(sys.platform == "win32", os.environ, sys.path, (sys.prefix, sys.base_prefix), _linker_cache())


@dataclass(frozen=True)
class Location:
    family: str
    path: str  # with links resolved
    origin: str  # wheel, conda, system, or the variable that leads there


def _linker_cache() -> list[str]:
    if program := shutil.which("ldconfig") or shutil.which("/sbin/ldconfig"):
        with swallowing(OSError, subprocess.SubprocessError):
            listing = subprocess.run([program, "-p"], capture_output=True, timeout=30, check=False).stdout
            return re.findall(r"=> (.+)", os.fsdecode(listing))
    return []


def family_of(path: str) -> str | None:
    match = _MAIN_FILE.fullmatch(os.path.basename(path).lower())
    return (match[1] or match[2]) if match else None


def family_of_part(path: str) -> str | None:
    """cuDNN and cuBLAS keep their kernels in further files, which the loader finds on its own."""
    match = _PART_FILE.fullmatch(os.path.basename(path).lower())
    return (match[1] or match[2]) if match else None


def _under(base: str | Path, patterns: Sequence[str], origin: str) -> Iterator[tuple[Path, str]]:
    for pattern in patterns:
        with swallowing(OSError):
            yield from ((folder, origin) for folder in sorted(Path(base).glob(pattern)))


def _folders(machine: Machine) -> Iterator[tuple[Path, str]]:
    environ = machine.environ
    for entry in filter(None, machine.python_path):
        yield from _under(entry, _IN_SITE_PACKAGES, "wheel")
    for prefix in conda_prefixes(machine):
        yield from _under(prefix, _IN_CONDA, "conda")
    if machine.windows:
        yield from _under(environ.get("PROGRAMFILES", r"C:\Program Files"), _IN_PROGRAM_FILES, "system")
        yield from _under(environ.get("SYSTEMROOT", r"C:\Windows"), ["System32"], "system")
    else:
        yield from _under(machine.root, _ON_LINUX, "system")
        yield from ((Path(file).parent, "system") for file in machine.linker_cache if family_of(file))
    for name, value in environ.items():
        if value and re.fullmatch(r"CUDA_(HOME|ROOT|PATH(_V\d+_\d+)?)|CUDNN_(HOME|PATH|ROOT)", name):
            yield from _under(value, _IN_TOOLKIT, name)
    variable, separator = ("PATH", ";") if machine.windows else ("LD_LIBRARY_PATH", ":")
    yield from ((Path(entry.strip('"')), variable) for entry in environ.get(variable, "").split(separator) if entry)
    if home := environ.get("USERPROFILE" if machine.windows else "HOME"):
        yield from _under(home, (".cupy/cuda_lib/*/*/*/lib", ".cupy/cuda_lib/*/*/*/bin"), "CuPy's cache")


def conda_prefixes(machine: Machine) -> list[str]:
    prefixes = dict.fromkeys(filter(None, (*machine.prefixes, machine.environ.get("CONDA_PREFIX"))))
    return [prefix for prefix in prefixes if os.path.isdir(os.path.join(prefix, "conda-meta"))]


def preloaded(environ: Mapping[str, str]) -> list[str]:
    return [entry for entry in re.split("[: ]", environ.get("LD_PRELOAD", "")) if entry]


def find_copies(machine: Machine, loaded: Sequence[str] = ()) -> list[Location]:
    """`loaded` adds files that a framework was seen to load, wherever they are."""
    files: list[tuple[str, str]] = []
    for folder, origin in _folders(machine):
        with swallowing(OSError):
            files += [(str(folder / name), origin) for name in sorted(os.listdir(folder))]
    files += [(path, "LD_PRELOAD") for path in preloaded(machine.environ)]
    files += [(path, "elsewhere") for path in loaded]
    copies: dict[str, Location] = {}
    for path, origin in files:
        if (family := family_of(path)) and os.path.isfile(path):
            real = os.path.realpath(path)
            if Path(real).parent.name != "stubs":  # these exist to link against, and hold no code
                copies.setdefault(os.path.normcase(real), Location(family, real, origin))
    return sorted(copies.values(), key=lambda copy: list(FAMILIES).index(copy.family))

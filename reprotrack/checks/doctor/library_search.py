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

from reprotrack.errors import swallowed, swallowing
from reprotrack.launch.processes import running

FAMILIES = {"cudnn": "cuDNN", "cublas": "cuBLAS", "cudart": "CUDA runtime", "nccl": "NCCL"}

# Wheels may add a hash to the name: libcudart-d0da41ae.so.11.0.
_MAIN_FILE = re.compile(r"lib({0})(?:-[0-9a-f]{{8}})?\.so[.\d]*|({0})(?:64_\d+)?\.dll".format("|".join(FAMILIES)))
_PART_FILE = re.compile(r"(?:lib)?(?:(cudnn)_(?!frontend)\w+|(cublas)lt\w*)(?:-[0-9a-f]{8})?\.(?:so[.\d]*|dll)")
_TOOLKIT_VARIABLE = re.compile(r"CUDA_(HOME|ROOT|PATH(_V\d+_\d+)?)|CUDNN_(HOME|PATH|ROOT)")

_IN_SITE_PACKAGES = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib", "*.libs", "cupy*/.data/lib")
_IN_CONDA = ("lib", "targets/*/lib", "Library/bin", "Library/bin/x64", "bin")
_IN_TOOLKIT = ("lib64", "lib", "targets/*/lib", "bin", "bin/x64")
_IN_HOME = (".cupy/cuda_lib/*/*/*/lib", ".cupy/cuda_lib/*/*/*/bin")
_ON_LINUX = (
    "usr/local/cuda*/lib64",
    "usr/local/cuda*/targets/*/lib",
    "opt/cuda/lib64",
    "usr/local/nvidia/lib64",
    "usr/lib/*-linux-gnu",
    "usr/lib64",
    "usr/lib",
    "usr/local/lib",
)
_IN_PROGRAM_FILES = (
    "NVIDIA GPU Computing Toolkit/CUDA/v*/bin",
    "NVIDIA GPU Computing Toolkit/CUDA/v*/bin/x64",
    "NVIDIA/CUDNN/v*/bin",
    "NVIDIA/CUDNN/v*/bin/*",
    "NVIDIA/CUDNN/v*/bin/*/x64",
)


@dataclass(frozen=True)
class SearchPaths:
    """What decides where a machine's libraries and packages are."""

    windows: bool
    environ: Mapping[str, str]
    python_path: Sequence[str]
    prefixes: Sequence[str]  # of the interpreter
    linker_cache: Sequence[str] = ()  # files
    root: Path = Path("/")

    @staticmethod
    def here() -> SearchPaths:
        prefixes = (sys.prefix, sys.base_prefix)
        return SearchPaths(sys.platform == "win32", os.environ, sys.path, prefixes, _linker_cache())

    @property
    def loader_variable(self) -> str:
        return "PATH" if self.windows else "LD_LIBRARY_PATH"

    @property
    def conda_prefixes(self) -> list[str]:
        prefixes = dict.fromkeys(filter(None, (*self.prefixes, self.environ.get("CONDA_PREFIX"))))
        return [prefix for prefix in prefixes if os.path.isdir(os.path.join(prefix, "conda-meta"))]

    @property
    def preloaded(self) -> list[str]:
        return [entry for entry in re.split("[: ]", self.environ.get("LD_PRELOAD", "")) if entry]


@dataclass(frozen=True)
class LibraryFile:
    family: str
    path: str  # with links resolved
    origin: str  # wheel, conda, system, or the variable that leads there


def family_of(path: str, *, or_part: bool = False) -> str | None:
    """Of a library's main file. cuDNN and cuBLAS keep their kernels in parts, which the loader finds on its own."""
    name = os.path.basename(path).lower()
    match = _MAIN_FILE.fullmatch(name)
    if or_part and not match:
        match = _PART_FILE.fullmatch(name)
    if not match:
        return None
    return match[1] or match[2]


def find_copies(paths: SearchPaths, loaded: Sequence[str] = ()) -> list[LibraryFile]:
    """`loaded` adds files that a framework was seen to load, wherever they are. A file has its first origin."""
    copies: dict[str, LibraryFile] = {}
    for path, origin in _candidate_files(paths, loaded):
        family = family_of(path)
        if family and os.path.isfile(path):
            real = os.path.realpath(path)
            if Path(real).parent.name != "stubs":  # these exist to link against, and hold no code
                copies.setdefault(os.path.normcase(real), LibraryFile(family, real, origin))
    return sorted(copies.values(), key=lambda copy: list(FAMILIES).index(copy.family))


def _candidate_files(paths: SearchPaths, loaded: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each with its origin."""
    for folder, origin in _folders(paths):
        if os.path.isdir(folder):
            with swallowing(OSError):
                yield from ((str(folder / name), origin) for name in sorted(os.listdir(folder)))
    yield from ((path, "LD_PRELOAD") for path in paths.preloaded)
    yield from ((path, "elsewhere") for path in loaded)


def _folders(paths: SearchPaths) -> Iterator[tuple[Path, str]]:
    """Each with its origin."""
    environ = paths.environ
    for entry in filter(None, paths.python_path):
        yield from _under(entry, _IN_SITE_PACKAGES, "wheel")
    for prefix in paths.conda_prefixes:
        yield from _under(prefix, _IN_CONDA, "conda")
    if paths.windows:
        yield from _under(environ.get("PROGRAMFILES", r"C:\Program Files"), _IN_PROGRAM_FILES, "system")
        yield from _under(environ.get("SYSTEMROOT", r"C:\Windows"), ["System32"], "system")
        separator, home = ";", environ.get("USERPROFILE")
    else:
        yield from _under(paths.root, _ON_LINUX, "system")
        yield from ((Path(file).parent, "system") for file in paths.linker_cache if family_of(file))
        separator, home = ":", environ.get("HOME")
    for name, value in environ.items():
        if value and _TOOLKIT_VARIABLE.fullmatch(name):
            yield from _under(value, _IN_TOOLKIT, name)
    for entry in filter(None, environ.get(paths.loader_variable, "").split(separator)):
        yield Path(entry.strip('"')), paths.loader_variable
    if home:
        yield from _under(home, _IN_HOME, "CuPy's cache")


def _under(base: str | Path, patterns: Sequence[str], origin: str) -> Iterator[tuple[Path, str]]:
    for pattern in patterns:
        with swallowing(OSError):
            yield from ((folder, origin) for folder in sorted(Path(base).glob(pattern)))


def _linker_cache() -> list[str]:
    ldconfig = shutil.which("ldconfig") or shutil.which("/sbin/ldconfig")
    if not ldconfig:
        return []
    try:
        with running([ldconfig, "-p"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            listing, _ = process.communicate(timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        swallowed(error)
        return []
    return re.findall(r"=> (.+)", os.fsdecode(listing))

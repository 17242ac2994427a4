"""Compiled kernels, cached on disk. So is the reason why there can be none.

CuPy compiles them in another process. Importing it here would cost every run a second, and could change which CUDA
libraries the user's script loads: the very kind of bug that is being hunted.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from reprotrack.cache import cache_folder
from reprotrack.errors import swallowed, swallowing
from reprotrack.observed.torch.cuda.cupy_compile import REFUSED_BY_COMPILER
from reprotrack.schema.sealed import write_atomically
from reprotrack.text import last_lines

T = TypeVar("T")

_HERE = Path(__file__).parent
_CHECKSUM_BYTES = 8  # at the end of a cached file
_SEARCHED_LINES = 200


class NoKernels(Exception):
    """The kernels cannot be used here; the message says why."""


class UnfitKernels(NoKernels):
    """The compiler refuses their source, or the driver their compiled form. It would do so in every run."""


def load_kernels(name: str, architecture: str, driver: int, load: Callable[[bytes], T]) -> T:
    """Gives `load` the compiled form of NAME.cu. It raises UnfitKernels for one that the driver refuses.

    `driver` is the driver's version. Raises NoKernels.
    """
    packages = _folder_with_cupy()
    source = _HERE / f"{name}.cu"
    code = b"".join(file.read_bytes() for file in [source, *sorted(_HERE.glob("*.cuh"))])
    # The interpreter stands for its CUDA version: a cubin from a newer toolkit may not load on this driver.
    key = xxh3_64_hexdigest(code + os.fsencode(sys.prefix))
    path = cache_folder() / f"{name}-sm{architecture}-{key}.cubin"
    if image := _read_cached(path):
        with swallowing(UnfitKernels):  # the toolkit that built it may have been replaced since
            return load(image)
        with swallowing(OSError):
            path.unlink()
    # Installing or removing any package changes its folder's time, and is worth another try.
    failure = path.with_suffix(f".{driver}-{packages.stat().st_mtime_ns}.failed")
    if reason := _read_cached(failure):
        raise NoKernels(f"{reason.decode()} (remove {failure} to try again)")
    try:
        image = _compile(source, architecture)
        loaded = load(image)
    except UnfitKernels as error:
        _write_cached(failure, str(error).encode())
        raise
    _write_cached(path, image)
    return loaded


def _folder_with_cupy() -> Path:
    try:
        spec = importlib.util.find_spec("cupy")
    except (ImportError, ValueError) as error:
        swallowed(error)
        spec = None
    if spec is None or spec.origin is None:
        raise NoKernels("CuPy is not installed; install the one for your CUDA, such as cupy-cuda13x")
    return Path(spec.origin).parents[1]


def _read_cached(path: Path) -> bytes | None:
    if not os.path.exists(path):
        return None
    with swallowing(OSError):
        cached = path.read_bytes()
        content = cached[:-_CHECKSUM_BYTES]
        if xxh3_64_digest(content) == cached[-_CHECKSUM_BYTES:]:
            return content
    return None


def _write_cached(path: Path, content: bytes) -> None:
    with swallowing(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content + xxh3_64_digest(content))


def _compile(source: Path, architecture: str) -> bytes:
    environ = {name: value for name, value in os.environ.items() if not name.startswith("REPROTRACK_")}
    command = [sys.executable, str(_HERE / "cupy_compile.py"), str(source), architecture]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernels(f"CuPy could not be started: {error}") from None
    start = done.stdout.find(b"\x7fELF")  # a sitecustomize may have printed first
    if done.returncode == 0 and start >= 0:
        return done.stdout[start:]
    problem = f"CuPy could not compile {source.name} for sm_{architecture}"
    lines = last_lines(done.stderr, _SEARCHED_LINES) or [f"exit code {done.returncode}"]
    if done.returncode == REFUSED_BY_COMPILER:  # its log ends with a count of the errors
        raise UnfitKernels(f"{problem}: {next((line for line in lines if 'error' in line), lines[-1])}")
    raise NoKernels(f"{problem}: {lines[-1]}")

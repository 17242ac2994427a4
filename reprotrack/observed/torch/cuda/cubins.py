"""Compiled kernels, cached on disk.

CuPy compiles them in another process. Importing it here would cost every run a second, and could change which CUDA
libraries the user's script loads: the very kind of bug that is being hunted.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from reprotrack.cache import cache_folder
from reprotrack.errors import swallowed, swallowing
from reprotrack.schema.sealed import write_atomically
from reprotrack.text import last_lines

_HERE = Path(__file__).parent
_CHECKSUM_BYTES = 8  # at the end of a cached file


class NoKernels(Exception):
    """The kernels cannot be used here; the message says why."""


def _cache_path(source: Path, architecture: str) -> Path:
    # The interpreter stands for its CUDA version: a cubin from a newer toolkit may not load on this driver.
    key = xxh3_64_hexdigest(source.read_bytes() + os.fsencode(sys.prefix))
    return cache_folder() / f"{source.stem}-sm{architecture}-{key}.cubin"


def _has_cupy() -> bool:
    try:
        return importlib.util.find_spec("cupy") is not None
    except (ImportError, ValueError) as error:
        swallowed(error)
        return False


def cubin(name: str, architecture: str) -> bytes:
    """The compiled form of NAME.cu. Raises NoKernels."""
    if not _has_cupy():
        raise NoKernels("CuPy is not installed; install the one for your CUDA, such as cupy-cuda13x")
    source = _HERE / f"{name}.cu"
    path = _cache_path(source, architecture)
    image = _read_cached(path)
    if image is None:
        image = _compile(source, architecture)
        with swallowing(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, image + xxh3_64_digest(image))
    return image


def _read_cached(path: Path) -> bytes | None:
    if not os.path.exists(path):
        return None
    with swallowing(OSError):
        cached = path.read_bytes()
        image = cached[:-_CHECKSUM_BYTES]
        if xxh3_64_digest(image) == cached[-_CHECKSUM_BYTES:]:
            return image
    return None


def _compile(source: Path, architecture: str) -> bytes:
    environ = {name: value for name, value in os.environ.items() if not name.startswith("REPROTRACK_")}
    command = [sys.executable, str(_HERE / "cupy_compile.py"), str(source), architecture]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernels(f"CuPy could not be started: {error}") from None
    start = done.stdout.find(b"\x7fELF")  # a sitecustomize may have printed first
    if done.returncode or start < 0:
        lines = last_lines(done.stderr, 1) or [f"exit code {done.returncode}"]
        raise NoKernels(f"CuPy could not compile {source.name}: {lines[-1]}")
    return done.stdout[start:]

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

from reprotrack.errors import swallowing
from reprotrack.schema.sealed import write_atomically

_HERE = Path(__file__).parent


class NoKernels(Exception):
    """The kernels cannot be used here; the message says why."""


def _cache_path(source: Path, architecture: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # The interpreter stands for its CUDA version: a cubin from a newer toolkit may not load on this driver.
    key = xxh3_64_hexdigest(source.read_bytes() + os.fsencode(sys.prefix))
    return Path(root, "reprotrack", f"{source.stem}-sm{architecture}-{key}.cubin")


def _has_cupy() -> bool:
    try:
        return importlib.util.find_spec("cupy") is not None
    except (ImportError, ValueError):
        return False


def cubin(name: str, architecture: str) -> bytes:
    if not _has_cupy():
        raise NoKernels("CuPy is not installed; install the one for your CUDA, such as cupy-cuda13x")
    source = _HERE / f"{name}.cu"
    path = _cache_path(source, architecture)
    with swallowing(OSError):
        cached = path.read_bytes()
        if xxh3_64_digest(cached[:-8]) == cached[-8:]:
            return cached[:-8]
    environ = {name: value for name, value in os.environ.items() if not name.startswith("REPROTRACK_")}
    command = [sys.executable, str(_HERE / "cupy_compile.py"), str(source), architecture]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernels(f"CuPy could not be started: {error}") from None
    start = done.stdout.find(b"\x7fELF")  # a sitecustomize may have printed first
    if done.returncode or start < 0:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit code {done.returncode}"]
        raise NoKernels(f"CuPy could not compile {source.name}: {lines[-1]}")
    image = done.stdout[start:]
    with swallowing(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, image + xxh3_64_digest(image))
    return image

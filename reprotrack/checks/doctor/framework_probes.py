"""Probes of torch and CuPy. Each runs in a process of its own, and imports its framework only there.

A probe sends its report again whenever it has learnt something, since the next call may crash.
"""

from __future__ import annotations

import importlib
import random
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reprotrack.errors import swallowed
from reprotrack.launch.isolated_main import Channel, describe_error
from reprotrack.results.doctor import ProbedDevice

_NATIVE = re.compile(r"\.(so(\.[\d.]+)?|dll)$", re.IGNORECASE)
_EXTENSION = re.compile(r"\.(cpython-[^/]*|abi3)\.so$")  # Python modules: lazy imports would pass for swapped libraries


@dataclass
class TorchReport:
    version: str | None = None
    cuda: str | None = None  # what it was built for
    hip: str | None = None
    gpus: int | None = None
    warning: str | None = None  # what it said while it counted them
    devices: tuple[ProbedDevice, ...] = ()
    loaded_files: tuple[str, ...] = ()
    problem: str | None = None  # why the probe did not finish


@dataclass
class CupyReport:
    version: str | None = None
    error: float | None = None  # relative, of the test computation
    loaded_files: tuple[str, ...] = ()
    problem: str | None = None  # why the probe did not finish


@dataclass
class MlpReport:
    device: str | None = None
    output: str = ""  # the bytes of its float32 values in hex, which keeps every bit of a NaN too
    loaded_files: tuple[str, ...] = ()
    problem: str | None = None  # why the probe did not finish


def _loaded_files() -> tuple[str, ...]:
    """The native libraries in this process."""
    import psutil

    if not hasattr(psutil.Process, "memory_maps"):  # macOS
        return ()
    paths = {entry.path for entry in psutil.Process().memory_maps()}
    return tuple(sorted(path for path in paths if _NATIVE.search(path) and not _EXTENSION.search(path)))


def probe_torch(channel: Channel) -> None:
    import torch

    report = TorchReport(str(torch.__version__), torch.version.cuda, torch.version.hip)
    channel.send(report)

    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report.gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if caught:
        report.warning = " ".join(str(caught[0].message).split())[:300]
    report.loaded_files = _loaded_files()
    channel.send(report)

    gpus = [f"cuda:{index}" for index in range(report.gpus)]
    for device in ("cpu", *gpus):
        report.devices += (_probe_device(device),)
        channel.send(report)
    report.loaded_files = _loaded_files()  # computing loads more
    channel.send(report)


def _probe_device(device: str) -> ProbedDevice:
    import torch

    probed = ProbedDevice(device)
    try:
        if device != "cpu":
            gpu = torch.cuda.get_device_properties(device)
            probed = ProbedDevice(device, gpu.name, gpu.total_memory, f"{gpu.major}.{gpu.minor}")
        return replace(probed, error=_computation_error(device))
    except RuntimeError as error:
        swallowed(error)
        return replace(probed, problem=describe_error(error))


def _computation_error(device: str) -> float:
    """Of a float32 matrix product and a convolution, against float64 on the CPU, relative to the largest value."""
    import torch

    generator = torch.Generator().manual_seed(0)
    computations = ((torch.matmul, [(96, 128), (128, 64)]), (torch.conv2d, [(2, 8, 16, 16), (8, 8, 3, 3)]))
    errors = []
    for operation, shapes in computations:
        left, right = (torch.randn(shape, generator=generator) for shape in shapes)
        expected = operation(left.double(), right.double())
        result = operation(left.to(device), right.to(device)).cpu()
        errors.append((result - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())  # unlike Python's max, this passes NaN on


def probe_cupy(channel: Channel, *, gpu: bool) -> None:
    import cupy
    import numpy as np

    report = CupyReport(cupy.__version__)
    channel.send(report)
    try:
        if gpu:
            cupy.cuda.runtime.runtimeGetVersion()  # fails plainly where the runtime does not fit the driver
            left, right = np.random.default_rng(0).standard_normal((2, 96, 96), np.float32)
            expected = left.astype(np.float64) @ right + 1
            result = (cupy.asarray(left) @ cupy.asarray(right) + 1).get()  # cuBLAS, then a kernel that CuPy compiles
            report.error = float(np.abs(result - expected).max() / np.abs(expected).max())
    finally:
        report.loaded_files = _loaded_files()
        channel.send(report)


def probe_mlp(channel: Channel, *, imports: Sequence[str]) -> None:
    for module in imports:
        importlib.import_module(module)
    import numpy as np
    import torch

    from reprotrack.models.mlp import MLP

    device = "cuda" if torch.cuda.is_available() else "cpu"
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if device == "cuda" and "cupy" in imports:
        sys.modules["cupy"].random.seed(0)
    model = MLP().to(device)
    output = model(torch.randn(10, 16).to(device))
    channel.send(MlpReport(device, output.detach().cpu().numpy().tobytes().hex(), _loaded_files()))

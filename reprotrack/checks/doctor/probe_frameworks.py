"""Child-process probes of torch and CuPy. Each sends what it learns at once, since the next call may crash."""

from __future__ import annotations

import importlib
import random
import re
import sys
import warnings
from typing import Any

from reprotrack.checks.child_main import Channel, describe_error
from reprotrack.checks.doctor.probe_native import cuda_version

_NATIVE = re.compile(r"\.(so(\.[\d.]+)?|dll)$", re.IGNORECASE)
_EXTENSION = re.compile(r"\.(cpython-[^/]*|abi3)\.so$")  # Python modules: lazy imports would pass for swapped libraries


def _send_mapped(channel: Channel) -> None:
    import psutil

    maps = psutil.Process().memory_maps() if hasattr(psutil.Process, "memory_maps") else []
    paths = {entry.path for entry in maps}
    channel.send(mapped=sorted(path for path in paths if _NATIVE.search(path) and not _EXTENSION.search(path)))


def _torch_error(torch: Any, device: str) -> float:
    """Of a float32 matrix product and a convolution, against float64 on the CPU, relative to the largest value."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for operation, *shapes in ((torch.matmul, (96, 128), (128, 64)), (torch.conv2d, (2, 8, 16, 16), (8, 8, 3, 3))):
        inputs = [torch.randn(shape, generator=generator) for shape in shapes]
        expected = operation(*(tensor.double() for tensor in inputs))
        result = operation(*(tensor.to(device) for tensor in inputs)).cpu()
        errors.append((result - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


def torch_devices(channel: Channel) -> None:
    import torch

    channel.send(version=str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    channel.send(count=count, said=" ".join(str(said[0].message).split())[:300] if said else None)
    _send_mapped(channel)
    for name in ("cpu", *(f"cuda:{index}" for index in range(count))):
        device: dict[str, object] = {"device": name}
        try:
            if name != "cpu":
                gpu = torch.cuda.get_device_properties(name)
                device |= {"name": gpu.name, "memory": gpu.total_memory, "capability": f"{gpu.major}.{gpu.minor}"}
            device["error"] = _torch_error(torch, name)
        except RuntimeError as error:
            device["problem"] = describe_error(error)
        channel.send(device=device)
    _send_mapped(channel)


def cupy_device(channel: Channel, *, gpu: bool) -> None:
    import cupy
    import numpy as np

    channel.send(version=cupy.__version__)
    try:
        if gpu:
            channel.send(cuda=cuda_version(cupy.cuda.runtime.runtimeGetVersion()))
            a, b = np.random.default_rng(0).standard_normal((2, 96, 96), np.float32)
            expected = a.astype(np.float64) @ b + 1
            result = (cupy.asarray(a) @ cupy.asarray(b) + 1).get()  # cuBLAS, then a kernel that CuPy compiles
            channel.send(relative_error=float(np.abs(result - expected).max() / np.abs(expected).max()))
    finally:
        _send_mapped(channel)


def mlp_output(channel: Channel, *, order: list[str]) -> None:
    for name in order:
        importlib.import_module(name)
    import numpy as np
    import torch

    from reprotrack.models.mlp import MLP

    device = "cuda" if torch.cuda.is_available() else "cpu"
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if device == "cuda" and "cupy" in order:
        sys.modules["cupy"].random.seed(0)
    model = MLP().to(device)
    output = model(torch.randn(10, 16).to(device))
    channel.send(device=device, output=output.detach().cpu().numpy().tobytes().hex())
    _send_mapped(channel)

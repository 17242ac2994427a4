"""The child process that runs every case on one backend. It needs numpy and that framework, and nothing else.

Arrays travel as .npy files; bfloat16, which numpy lacks, as its bits.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprotrack.checks.child_main import Channel, describe_error
from reprotrack.checks.ops.table import ALONG_AXIS, BACKENDS, REDUCTIONS

Functions = dict[str, Callable[..., Any]]  # reductions take (x, axis, keepdim), and ALONG_AXIS (x, axis)

_SAME_NAME = ("exp", "log", "sqrt", "tanh", "sin", "cos", "matmul", "cumsum")
_OPERATORS: Functions = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b, "div": lambda a, b: a / b}


class Unavailable(Exception):
    pass


@dataclass(frozen=True)
class Backend:
    version: str
    device: str
    functions: Functions
    put: Callable[[np.ndarray], Any]
    get: Callable[[Any], np.ndarray]
    bfloat16: tuple[Callable[[np.ndarray], Any], Callable[[Any], np.ndarray]] | None = None  # put and get, by bits
    tf32: bool = False


def _keywords(function: Callable[..., Any], axis: str, keepdim: str, **more: object) -> Callable[..., Any]:
    return lambda x, along, keep: function(x, **{axis: along, keepdim: keep}, **more)


def _like_numpy(xp: Any) -> Functions:
    """numpy and CuPy have no softmax, sigmoid or logsumexp, so these are the usual formulas."""

    def softmax(x: Any, axis: int) -> Any:
        powers = xp.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    def logsumexp(x: Any, axis: int, keepdim: bool) -> Any:
        top = xp.nan_to_num(x.max(axis, keepdims=True), nan=0, posinf=0, neginf=0)
        result = xp.log(xp.exp(x - top).sum(axis, keepdims=True)) + top
        return result if keepdim else result.squeeze(axis)

    return {
        **{name: getattr(xp, name) for name in _SAME_NAME},
        **{name: _keywords(getattr(xp, name), "axis", "keepdims") for name in ("sum", "mean", "var", "max", "min")},
        **_OPERATORS,
        "norm": _keywords(xp.linalg.norm, "axis", "keepdims"),
        "softmax": softmax,
        "logsumexp": logsumexp,
        "sigmoid": lambda x: 1 / (1 + xp.exp(-x)),
    }


def _numpy(cuda: bool, tf32: bool) -> Backend:
    return Backend(np.__version__, "cpu", _like_numpy(np), np.array, np.asarray)


def _cupy(cuda: bool, tf32: bool) -> Backend:
    os.environ["CUPY_TF32"] = str(int(tf32))
    import cupy

    if not cupy.cuda.is_available():
        raise Unavailable("CuPy sees no GPU")
    return Backend(cupy.__version__, "cuda", _like_numpy(cupy), cupy.asarray, cupy.asnumpy, tf32=tf32)


def _torch(cuda: bool, tf32: bool) -> Backend:
    import torch

    if cuda and not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    device = "cuda" if cuda else "cpu"
    reductions: Functions = {
        **{name: getattr(torch, name) for name in ("sum", "mean", "logsumexp")},
        "max": torch.amax,
        "min": torch.amin,
        "norm": torch.linalg.vector_norm,
    }
    functions = {
        **{name: getattr(torch, name) for name in (*_SAME_NAME, "softmax", "sigmoid")},
        **{name: _keywords(function, "dim", "keepdim") for name, function in reductions.items()},
        **_OPERATORS,
        "var": _keywords(torch.var, "dim", "keepdim", correction=0),
    }

    def put(values: np.ndarray) -> Any:
        return torch.from_numpy(values).to(device)

    def get(tensor: Any) -> np.ndarray:
        return tensor.cpu().numpy()

    bits = (lambda x: put(x.view(np.int16)).view(torch.bfloat16), lambda x: get(x.view(torch.int16)))
    return Backend(str(torch.__version__), device, functions, put, get, bits, tf32 and cuda)


def _jax(cuda: bool, tf32: bool) -> Backend:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of a shared GPU
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)  # or 64-bit input is silently narrowed
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    functions = {
        **_like_numpy(jnp),
        "softmax": jax.nn.softmax,
        "sigmoid": jax.nn.sigmoid,
        "logsumexp": _keywords(jax.nn.logsumexp, "axis", "keepdims"),
    }
    device = jax.default_backend().replace("gpu", "cuda")
    bits = (lambda x: jnp.asarray(x.view(jnp.bfloat16)), lambda x: np.asarray(x).view(np.uint16))
    return Backend(jax.__version__, device, functions, jnp.asarray, np.asarray, bits, tf32 and device != "cpu")


def _prepare_jittor(cuda: bool) -> None:
    """Jittor reads these on import. Left alone, it downloads CUDA, MKL, NCCL and on Windows a compiler."""
    if sys.platform == "win32" and not os.environ.get("cc_path"):  # noqa: SIM112
        raise Unavailable("Jittor would download a compiler; set cc_path to cl.exe")
    nvcc = (os.environ.get("nvcc_path") or shutil.which("nvcc")) if cuda else ""  # noqa: SIM112
    if nvcc is None or (cuda and not shutil.which("nvidia-smi")):
        raise Unavailable("Jittor needs a GPU, and nvcc on PATH")
    os.environ.update(nvcc_path=nvcc, gdb_path="", FIX_TORCH_ERROR="0")
    os.environ.update({f"use_{library}": "0" for library in ("mkl", "mpi", "nccl", "cutt", "cutlass")})
    # In a virtual environment Jittor would take the system Python's headers, if it finds any.
    config = os.path.join(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}-config")
    if os.path.exists(config):
        os.environ.setdefault("python_config_path", config)


def _jittor(cuda: bool, tf32: bool) -> Backend:
    _prepare_jittor(cuda)
    import jittor as jt

    jt.flags.use_cuda = int(cuda)
    jt.flags.auto_convert_64_to_32 = 0
    reductions = {name: getattr(jt, name) for name in ("sum", "mean", "var", "norm", "max", "min")}
    reductions["logsumexp"] = jt.nn.logsumexp
    functions = {
        **{name: getattr(jt, name) for name in (*_SAME_NAME, "sigmoid")},
        **{name: _keywords(function, "dim", "keepdims") for name, function in reductions.items()},
        **_OPERATORS,
        "softmax": jt.nn.softmax,
    }
    return Backend(jt.__version__, "cuda" if cuda else "cpu", functions, jt.array, lambda x: x.numpy())


_OPEN = {"numpy": _numpy, "torch": _torch, "cupy": _cupy, "jax": _jax, "jittor": _jittor}


def _run_case(backend: Backend, case: dict[str, Any]) -> tuple[np.ndarray, str]:
    put = backend.put
    if case["dtype"] == "bfloat16":
        if backend.bfloat16 is None:
            raise Unavailable("it has no bfloat16")
        put = backend.bfloat16[0]
    arguments = [put(np.load(path, allow_pickle=False)) for path in case["inputs"]]
    if case["op"] in REDUCTIONS:
        arguments += [case["axis"], case["keepdim"]]
    elif case["op"] in ALONG_AXIS:
        arguments.append(case["axis"])
    result = backend.functions[case["op"]](*arguments)
    if backend.bfloat16 and "bfloat16" in str(result.dtype):
        return backend.bfloat16[1](result), "bfloat16"
    values = backend.get(result)
    return values, values.dtype.name


def run_cases(channel: Channel, *, name: str, cases: list[dict[str, Any]], folder: str, tf32: bool) -> None:
    try:
        if importlib.util.find_spec(BACKENDS[name]) is None:
            raise Unavailable("not installed")
        backend = _OPEN[BACKENDS[name]](name.endswith("-cuda"), tf32)
    except Unavailable as reason:
        channel.send(unavailable=str(reason))
        return
    channel.send(ready={"version": backend.version, "device": backend.device, "tf32": backend.tf32})
    np.seterr(all="ignore")
    for number, case in enumerate(cases):
        try:
            values, dtype = _run_case(backend, case)
        except Exception as error:
            refusal = str(error) if isinstance(error, Unavailable) else describe_error(error)
            channel.send(case={"refusal": refusal[:300]})
            continue
        path = os.path.join(folder, f"{name}-{number}.npy")
        np.save(path, values, allow_pickle=False)
        channel.send(case={"path": path, "dtype": dtype})

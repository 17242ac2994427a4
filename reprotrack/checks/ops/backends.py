"""Runs cases on one backend, in a process of its own.

That may be another environment's interpreter, so this needs only numpy and the backend's framework. Arrays travel as
.npy files; bfloat16, which numpy lacks, as its bits.
"""

from __future__ import annotations

import importlib.util
import operator
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from reprotrack.checks.ops.catalogue import ALONG_AXIS, FRAMEWORK_OF, REDUCTIONS, asks_for_cuda
from reprotrack.errors import swallowed
from reprotrack.launch.isolated_main import Channel, describe_error

Native = Any  # a framework's own array
Function = Callable[..., Native]
Functions = dict[str, Function]  # by operation. Reductions take (x, axis, keepdim), and ALONG_AXIS (x, axis).

_SAME_NAME = ("exp", "log", "sqrt", "tanh", "sin", "cos", "matmul", "cumsum")
_OPERATORS: Functions = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}


@dataclass(frozen=True)
class CaseRequest:
    op: str
    input_files: tuple[str, ...]
    dtype: str
    axis: int
    keepdim: bool


@dataclass(frozen=True)
class BackendReady:
    version: str
    device: str
    tf32: bool = False


@dataclass(frozen=True)
class BackendMissing:
    reason: str


@dataclass(frozen=True)
class CaseReply:
    """One is sent for each case, in order. It has a result, or else the reason why there is none."""

    file: str = ""
    dtype: str = ""
    refusal: str | None = None


class _Lacking(Exception):
    """The backend has no such device or dtype. Nothing is wrong."""


@dataclass(frozen=True)
class Transfer:
    """How arrays get into a framework and back."""

    put: Callable[[np.ndarray], Native]
    get: Callable[[Native], np.ndarray]


@dataclass(frozen=True)
class Backend:
    about: BackendReady
    functions: Functions
    transfer: Transfer
    bfloat16_transfer: Transfer | None = None  # by bits

    def compute(self, case: CaseRequest) -> tuple[np.ndarray, str]:
        """The result, and the name of its dtype."""
        transfer = self.bfloat16_transfer if case.dtype == "bfloat16" else self.transfer
        if transfer is None:
            raise _Lacking("it has no bfloat16")
        arguments = [transfer.put(np.load(file, allow_pickle=False)) for file in case.input_files]
        if case.op in REDUCTIONS:
            arguments += [case.axis, case.keepdim]
        elif case.op in ALONG_AXIS:
            arguments.append(case.axis)
        result = self.functions[case.op](*arguments)
        if self.bfloat16_transfer and "bfloat16" in str(result.dtype):
            return self.bfloat16_transfer.get(result), "bfloat16"
        values = self.transfer.get(result)
        return values, values.dtype.name


def run_cases(channel: Channel, *, name: str, cases: Sequence[CaseRequest], folder: str, tf32: bool) -> None:
    try:
        backend = open_backend(name, tf32=tf32)
    except _Lacking as reason:
        channel.send(BackendMissing(str(reason)))
        return
    channel.send(backend.about)
    np.seterr(all="ignore")
    for number, case in enumerate(cases):
        channel.send(_reply(backend, case, os.path.join(folder, f"{name}-{number}.npy")))


def _reply(backend: Backend, case: CaseRequest, result_file: str) -> CaseReply:
    try:
        values, dtype = backend.compute(case)
    except _Lacking as reason:
        return CaseReply(refusal=str(reason))
    except Exception as error:
        swallowed(error)
        return CaseReply(refusal=describe_error(error)[:300])
    np.save(result_file, values, allow_pickle=False)
    return CaseReply(result_file, dtype)


def open_backend(name: str, *, tf32: bool) -> Backend:
    framework = FRAMEWORK_OF[name]
    if importlib.util.find_spec(framework) is None:
        raise _Lacking("not installed")
    openers = {
        "numpy": _open_numpy,
        "torch": lambda: _open_torch(asks_for_cuda(name), tf32),
        "cupy": lambda: _open_cupy(tf32),
        "jax": lambda: _open_jax(tf32),
        "jittor": lambda: _open_jittor(asks_for_cuda(name)),
    }
    return openers[framework]()


def _reduction(function: Function, axis_keyword: str, keepdim_keyword: str, **more: object) -> Function:
    """Frameworks name the two arguments differently."""
    return lambda x, axis, keepdim: function(x, **{axis_keyword: axis, keepdim_keyword: keepdim}, **more)


def _like_numpy(xp: ModuleType) -> Functions:
    """numpy and CuPy have no softmax, sigmoid or logsumexp, so these are the usual formulas."""

    def softmax(x: Native, axis: int) -> Native:
        powers = xp.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    def logsumexp(x: Native, axis: int, keepdim: bool) -> Native:
        top = xp.nan_to_num(x.max(axis, keepdims=True), nan=0, posinf=0, neginf=0)
        result = xp.log(xp.exp(x - top).sum(axis, keepdims=True)) + top
        return result if keepdim else result.squeeze(axis)

    return {
        **{name: getattr(xp, name) for name in _SAME_NAME},
        **{name: _reduction(getattr(xp, name), "axis", "keepdims") for name in ("sum", "mean", "var", "max", "min")},
        **_OPERATORS,
        "norm": _reduction(xp.linalg.norm, "axis", "keepdims"),
        "softmax": softmax,
        "logsumexp": logsumexp,
        "sigmoid": lambda x: 1 / (1 + xp.exp(-x)),
    }


def _open_numpy() -> Backend:
    return Backend(BackendReady(np.__version__, "cpu"), _like_numpy(np), Transfer(np.array, np.asarray))


def _open_cupy(tf32: bool) -> Backend:
    os.environ["CUPY_TF32"] = str(int(tf32))
    import cupy

    if not cupy.cuda.is_available():
        raise _Lacking("CuPy sees no GPU")
    about = BackendReady(cupy.__version__, "cuda", tf32)
    return Backend(about, _like_numpy(cupy), Transfer(cupy.asarray, cupy.asnumpy))


def _open_torch(cuda: bool, tf32: bool) -> Backend:
    import torch

    if cuda and not torch.cuda.is_available():
        raise _Lacking("torch sees no GPU")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    device = "cuda" if cuda else "cpu"
    functions = {
        **{name: getattr(torch, name) for name in (*_SAME_NAME, "softmax", "sigmoid")},
        **{name: _reduction(getattr(torch, name), "dim", "keepdim") for name in ("sum", "mean", "logsumexp")},
        **_OPERATORS,
        "max": _reduction(torch.amax, "dim", "keepdim"),
        "min": _reduction(torch.amin, "dim", "keepdim"),
        "norm": _reduction(torch.linalg.vector_norm, "dim", "keepdim"),
        "var": _reduction(torch.var, "dim", "keepdim", correction=0),
    }
    plain = Transfer(put=lambda values: torch.from_numpy(values).to(device), get=lambda tensor: tensor.cpu().numpy())
    by_bits = Transfer(
        put=lambda bits: plain.put(bits.view(np.int16)).view(torch.bfloat16),
        get=lambda tensor: plain.get(tensor.view(torch.int16)),
    )
    return Backend(BackendReady(str(torch.__version__), device, tf32 and cuda), functions, plain, by_bits)


def _open_jax(tf32: bool) -> Backend:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of a shared GPU
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)  # or 64-bit input is silently narrowed
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    functions = {
        **_like_numpy(jnp),
        "softmax": jax.nn.softmax,
        "sigmoid": jax.nn.sigmoid,
        "logsumexp": _reduction(jax.nn.logsumexp, "axis", "keepdims"),
    }
    by_bits = Transfer(
        put=lambda bits: jnp.asarray(bits.view(jnp.bfloat16)),
        get=lambda array: np.asarray(array).view(np.uint16),
    )
    device = jax.default_backend().replace("gpu", "cuda")
    about = BackendReady(jax.__version__, device, tf32 and device != "cpu")
    return Backend(about, functions, Transfer(jnp.asarray, np.asarray), by_bits)


def _open_jittor(cuda: bool) -> Backend:
    _keep_jittor_from_downloading(cuda)
    import jittor as jt

    jt.flags.use_cuda = int(cuda)
    jt.flags.auto_convert_64_to_32 = 0
    reductions = ("sum", "mean", "var", "norm", "max", "min")
    functions = {
        **{name: getattr(jt, name) for name in (*_SAME_NAME, "sigmoid")},
        **{name: _reduction(getattr(jt, name), "dim", "keepdims") for name in reductions},
        **_OPERATORS,
        "logsumexp": _reduction(jt.nn.logsumexp, "dim", "keepdims"),
        "softmax": jt.nn.softmax,
    }
    about = BackendReady(jt.__version__, "cuda" if cuda else "cpu")
    return Backend(about, functions, Transfer(jt.array, lambda array: array.numpy()))


def _keep_jittor_from_downloading(cuda: bool) -> None:
    """Jittor reads these variables on import. Left alone, it downloads CUDA, MKL, NCCL and on Windows a compiler."""
    if sys.platform == "win32" and not os.environ.get("cc_path"):  # noqa: SIM112
        raise _Lacking("Jittor would download a compiler; set cc_path to cl.exe")
    nvcc = ""
    if cuda:
        nvcc = os.environ.get("nvcc_path") or shutil.which("nvcc") or ""  # noqa: SIM112
        if not nvcc or not shutil.which("nvidia-smi"):
            raise _Lacking("Jittor needs a GPU, and nvcc on PATH")
    os.environ.update(nvcc_path=nvcc, gdb_path="", FIX_TORCH_ERROR="0")
    os.environ.update({f"use_{library}": "0" for library in ("mkl", "mpi", "nccl", "cutt", "cutlass")})
    # In a virtual environment Jittor would take the system Python's headers, if it finds any.
    config = os.path.join(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}-config")
    if os.path.exists(config):
        os.environ.setdefault("python_config_path", config)

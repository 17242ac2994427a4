"""The operations and backends that exist. A new operation also needs an entry in error_bounds.py and in backends.py."""

from __future__ import annotations

REDUCTIONS = ("sum", "mean", "var", "norm", "max", "min", "logsumexp")
ALONG_AXIS = ("cumsum", "softmax")  # these keep the shape
WITH_AXIS = (*REDUCTIONS, *ALONG_AXIS)
ELEMENTWISE = ("exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos")
BINARY = ("add", "mul", "div", "matmul")
OPERATIONS = (*WITH_AXIS, *ELEMENTWISE, *BINARY)
EXACT_ON_INTEGERS = ("sum", "max", "min", "cumsum", "add", "mul", "matmul")

FLOATS = ("float32", "float64", "float16", "bfloat16")

FRAMEWORK_OF = {
    "numpy": "numpy",
    "torch-cpu": "torch",
    "torch-cuda": "torch",
    "cupy": "cupy",
    "jax": "jax",
    "jittor": "jittor",
    "jittor-cuda": "jittor",
}
BACKENDS = tuple(FRAMEWORK_OF)
FRAMEWORKS = tuple(dict.fromkeys(FRAMEWORK_OF.values()))
DEFAULT_BACKENDS = tuple(name for name in BACKENDS if name != "jittor-cuda")  # it would build Jittor a second time


def asks_for_cuda(backend: str) -> bool:
    """For the frameworks that have a backend for each device."""
    return backend.endswith("-cuda")

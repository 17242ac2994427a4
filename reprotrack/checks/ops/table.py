"""The operations and backends that exist. A new operation also needs an entry in references.py and in backends.py."""

from __future__ import annotations

REDUCTIONS = ("sum", "mean", "var", "norm", "max", "min", "logsumexp")
ALONG_AXIS = ("cumsum", "softmax")
ELEMENTWISE = ("exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos")
BINARY = ("add", "mul", "div", "matmul")
OPERATIONS = (*REDUCTIONS, *ALONG_AXIS, *ELEMENTWISE, *BINARY)
EXACT_ON_INTEGERS = ("sum", "max", "min", "cumsum", "add", "mul", "matmul")

FLOATS = ("float32", "float64", "float16", "bfloat16")

# Each backend's framework.
BACKENDS = {
    "numpy": "numpy",
    "torch-cpu": "torch",
    "torch-cuda": "torch",
    "cupy": "cupy",
    "jax": "jax",
    "jittor": "jittor",
    "jittor-cuda": "jittor",
}
DEFAULT_BACKENDS = tuple(name for name in BACKENDS if name != "jittor-cuda")  # it would build Jittor a second time

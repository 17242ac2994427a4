"""Turns what `watch` is given into buffers: numpy, CuPy and JAX arrays, pandas objects, numbers and text."""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from reprotrack.errors import ReprotrackError
from reprotrack.observed.recorder.nesting import DEPTH
from reprotrack.schema.sites import Form

# (path, a torch tensor) or (path, (form, row-major bytes))
Piece = tuple[str, Any]

_PLAIN = (str, bytes, bool, int, float, complex, type(None))


def _refuse(name: str, problem: str) -> ReprotrackError:
    return ReprotrackError(
        f'cannot watch "{name}": {problem}. Pass a torch, numpy or CuPy array, a pandas object, numbers or text.',
        "cannot-watch",
    )


def _text(name: str, items: list[Any], shape: tuple[int, ...]) -> tuple[Form, memoryview]:
    """Objects are digested by how they print, which must not be their address, nor an array's shortened form."""
    texts = []
    for item in items:
        if type(item).__repr__ is object.__repr__:
            raise _refuse(name, f"it holds a {type(item).__name__}, which has no printable value")
        value = item.tolist() if hasattr(item, "tolist") and hasattr(item, "shape") else item
        texts.append(repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value))
    return Form("text", shape), memoryview(ascii(texts).encode())


def _numpy(name: str, path: str, array: Any) -> Iterator[Piece]:
    numpy = sys.modules["numpy"]
    if hasattr(array, "filled") and hasattr(array, "mask"):
        yield from _numpy(name, f"{path}.mask", numpy.ma.getmaskarray(array))
        array = array.filled()
    array = numpy.asarray(array)
    if array.dtype.names:  # the padding between fields holds anything
        for field in array.dtype.names:
            yield from _numpy(name, f"{path}.{field}", array[field])
    elif array.dtype.kind in "OUST" or array.dtype.char in "gG":  # so does a long double's
        yield path, _text(name, [repr(x) if array.dtype.char in "gG" else x for x in array.flat], array.shape)
    else:
        flat = numpy.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
        yield path, (Form(array.dtype.name, array.shape), memoryview(flat.view("u1")))


def _pandas(name: str, path: str, value: Any) -> Iterator[Piece]:
    if hasattr(value, "columns"):
        yield f"{path}.columns", _text(name, list(value.columns), value.columns.shape)
        for number, label in enumerate(value.columns):
            yield from _numpy(name, f"{path}[{label}]", value.iloc[:, number].to_numpy())
    else:
        yield from _numpy(name, path, value.to_numpy())
    if hasattr(value, "index"):
        yield from _numpy(name, f"{path}.index", value.index.to_numpy())


def pieces(name: str, value: Any, path: str = "", depth: int = 0) -> Iterator[Piece]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    package = type(value).__module__.partition(".")[0]
    if depth > DEPTH:
        raise _refuse(name, f"it nests deeper than {DEPTH} levels")
    if torch and isinstance(value, torch.Tensor):
        yield path, value
    elif package == "cupy" and hasattr(value, "get"):
        # Through torch it stays on the GPU. That must not be what starts torch's CUDA, and torch has no reversed views.
        on_gpu = torch and torch.cuda.is_initialized() and min(value.strides, default=0) >= 0
        yield from [(path, torch.from_dlpack(value.copy()))] if torch and on_gpu else _numpy(name, path, value.get())
    elif package == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "shape"):
        yield from _pandas(name, path, value)
    elif package == "scipy" and hasattr(value, "tocoo"):
        coo = value.tocoo()
        yield from pieces(name, {"shape": coo.shape, "row": coo.row, "col": coo.col, "data": coo.data}, path, depth)
    elif numpy and hasattr(value, "__array__"):
        yield from _numpy(name, path, value)
    elif isinstance(value, float):
        yield path, (Form("float64", ()), memoryview(struct.pack("d", value)))
    elif isinstance(value, _PLAIN):
        yield path, _text(name, [value], ())
    elif isinstance(value, Mapping):
        if all(isinstance(item, _PLAIN) for item in value.values()):
            yield path, _text(name, list(value.items()), (len(value),))
        else:
            for key, item in value.items():
                yield from pieces(name, item, f"{path}.{key}", depth + 1)
    elif isinstance(value, list | tuple):
        if all(isinstance(item, _PLAIN) for item in value):
            yield path, _text(name, list(value), (len(value),))
        else:
            for index, item in enumerate(value):
                yield from pieces(name, item, f"{path}[{index}]", depth + 1)
    else:
        raise _refuse(name, f"it is a {type(value).__name__}")

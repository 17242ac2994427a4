"""Results as JSON that any parser reads. A result type is shaped as its JSON is, so none needs a builder."""

from __future__ import annotations

import json
import math
import os
from typing import Any, TypeVar

import msgspec

from reprotrack.results.public_comparison import JSON_FORMAT

T = TypeVar("T")


def jsonable(result: object) -> Any:
    """Plain dicts and lists. NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    return _finite(msgspec.to_builtins(result, str_keys=True, enc_hook=_builtin))


def strict_json(result: object) -> str:
    return json.dumps({"format": JSON_FORMAT, **jsonable(result)}, indent=2, allow_nan=False)


def from_json(data: bytes, kind: type[T]) -> T:
    """Undoes `strict_json`. Raises ValueError. It is not strict, because NaN and the infinities are spelt as text."""
    try:
        return msgspec.convert(json.loads(data), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def _builtin(value: float | os.PathLike[str]) -> object:
    """For a path, and for numpy's float64."""
    return float(value) if isinstance(value, float) else os.fspath(value)


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value

"""Text that is safe to print, and JSON that any parser reads."""

from __future__ import annotations

import json
import math
import os
import re
from typing import Any

JSON_FORMAT = 1

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a name in a record cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def jsonable(value: Any) -> Any:
    """Dataclasses become objects; NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__dataclass_fields__"):
        return {name: jsonable(getattr(value, name)) for name in value.__dataclass_fields__}
    return value


def strict_json(body: dict[str, object]) -> str:
    return json.dumps({"format": JSON_FORMAT, **jsonable(body)}, indent=2, allow_nan=False)

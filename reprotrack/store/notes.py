"""Reads the small JSON notes that are kept beside a record. Unlike the record they can be done without."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.schema.sealed import read_limited

T = TypeVar("T")

_NOTE_BYTES = 1 << 20


def parse_note(text: bytes | str, kind: type[T]) -> T | None:
    """None if it is damaged."""
    with swallowing(ValueError, RecursionError, msgspec.ValidationError):
        # msgspec's own parser refuses the lone surrogates that undecodable paths and variables leave in a string.
        return msgspec.convert(json.loads(text), kind)
    return None


def read_note(path: Path, kind: type[T]) -> T | None:
    """None if it is missing or damaged."""
    with swallowing(ReprotrackError, OSError):
        if path.exists():
            return parse_note(read_limited(path, _NOTE_BYTES), kind)
    return None

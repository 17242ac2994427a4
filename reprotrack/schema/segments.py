"""Reads the kept tensors of one trace."""

from __future__ import annotations

from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from xxhash import xxh3_64_hexdigest

from reprotrack.errors import DamagedRecord
from reprotrack.schema import limits
from reprotrack.schema.sealed import read_limited
from reprotrack.schema.trace_format import segment_path


class Segment(NamedTuple):
    first: int  # positions in the trace
    last: int
    checksum: str


class _Loaded(NamedTuple):
    number: int
    positions: np.ndarray
    ends: np.ndarray
    data: bytes


class Segments:
    """Holds one file in memory at a time, so reading in trace order is fast and small."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key
        self.known: list[Segment] = []
        self._loaded: _Loaded | None = None

    def verify(self) -> None:
        for number in range(len(self.known)):
            self._content(number)

    def get(self, position: int) -> bytes | None:
        number = bisect_right(self.known, position, key=lambda segment: segment.first) - 1
        if number < 0 or position > self.known[number].last:
            return None
        if self._loaded is None or self._loaded.number != number:
            self._loaded = self._load(number)
        _, positions, ends, data = self._loaded
        index = int(positions.searchsorted(position))
        if index == len(positions) or positions[index] != position:
            return None
        return bytes(data[ends[index - 1] if index else 0 : ends[index]])

    def _content(self, number: int) -> bytes:
        path = segment_path(self._folder, self._key, number)
        content = read_limited(path, limits.SEGMENT_BYTES)
        if xxh3_64_hexdigest(content) != self.known[number].checksum:
            raise DamagedRecord(path, "its checksum does not match")
        return content

    def _load(self, number: int) -> _Loaded:
        path = segment_path(self._folder, self._key, number)
        try:
            arrays = {name: array["data"] for name, array in safetensors.deserialize(self._content(number))}
            positions, sizes = (np.frombuffer(arrays[name], "<i8") for name in ("position", "size"))
            data = arrays["data"]
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DamagedRecord(path, f"it does not hold kept tensors ({error})") from None
        if len(sizes) != len(positions) or ((sizes < 0) | (sizes > len(data))).any() or sizes.sum() != len(data):
            raise DamagedRecord(path, "its index does not match its data")
        return _Loaded(number, positions, np.cumsum(sizes), data)

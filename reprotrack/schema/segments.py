"""Reads the kept tensors of one trace. They lie in numbered files, the segments, in the order they were taken."""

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
    first: int  # the positions, in the trace, of the first and last tensor in it
    last: int
    checksum: str


class _LoadedSegment(NamedTuple):
    number: int
    positions: np.ndarray  # of its tensors, ascending
    bounds: np.ndarray  # tensor n is data[bounds[n] : bounds[n + 1]]
    data: bytes


class Segments:
    """Holds one file in memory at a time, so reading in trace order is fast and small."""

    def __init__(self, folder: Path, key: str, defined: list[Segment]) -> None:
        """`defined` is the trace's own list, which grows as a live trace is refreshed."""
        self._folder = folder
        self._key = key
        self._defined = defined
        self._loaded: _LoadedSegment | None = None

    def verify(self) -> None:
        for number in range(len(self._defined)):
            self._verified_content(number)

    def get(self, position: int) -> bytes | None:
        """The bytes that were kept for the digest at this position, if any."""
        number = bisect_right(self._defined, position, key=lambda segment: segment.first) - 1
        if number < 0 or position > self._defined[number].last:
            return None
        if self._loaded is None or self._loaded.number != number:
            self._loaded = self._load(number)
        _, positions, bounds, data = self._loaded
        index = int(positions.searchsorted(position))
        if index == len(positions) or positions[index] != position:
            return None
        return bytes(data[bounds[index] : bounds[index + 1]])

    def _verified_content(self, number: int) -> bytes:
        path = segment_path(self._folder, self._key, number)
        content = read_limited(path, limits.SEGMENT_BYTES)
        if xxh3_64_hexdigest(content) != self._defined[number].checksum:
            raise DamagedRecord(path, "its checksum does not match")
        return content

    def _load(self, number: int) -> _LoadedSegment:
        path = segment_path(self._folder, self._key, number)
        try:
            arrays = dict(safetensors.deserialize(self._verified_content(number)))
            positions = np.frombuffer(arrays["position"]["data"], "<i8")
            sizes = np.frombuffer(arrays["size"]["data"], "<i8")
            data = arrays["data"]["data"]
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DamagedRecord(path, f"it does not hold kept tensors ({error})") from None
        possible = ((sizes >= 0) & (sizes <= len(data))).all()  # so that their sum cannot overflow
        if len(sizes) != len(positions) or not possible or sizes.sum() != len(data):
            raise DamagedRecord(path, "its index does not match its data")
        return _LoadedSegment(number, positions, np.concatenate(([0], np.cumsum(sizes))), data)

"""Reads one trace's kept tensors and their own sketches. They lie in numbered files, the segments, in order."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from xxhash import xxh3_64_hexdigest

from reprotrack.errors import DamagedRecord
from reprotrack.schema import limits
from reprotrack.schema.sealed import read_limited
from reprotrack.schema.sketch_block import SKETCH_BYTES
from reprotrack.schema.trace_format import segment_path

_NO_ARRAY = {"data": b""}


class Segment(NamedTuple):
    first: int  # the positions, in the trace, of the first and last tensor or sketch in it
    last: int
    checksum: str


class LoadedSegment(NamedTuple):
    """Its methods take an array of positions in the trace."""

    number: int
    positions: np.ndarray  # of its tensors, ascending
    bounds: np.ndarray  # tensor n is data[bounds[n] : bounds[n + 1]]
    data: bytes
    sketch_positions: np.ndarray  # ascending
    sketches: bytes

    def sizes(self, positions: np.ndarray) -> np.ndarray:
        """How many bytes were kept at each."""
        first, end = self.positions.searchsorted(positions), self.positions.searchsorted(positions, "right")
        return self.bounds[np.minimum(end, first + 1)] - self.bounds[first]

    def tensors(self, positions: np.ndarray, size: int) -> np.ndarray:
        """A row of bytes for each. All must have this size."""
        from_each_byte = np.ndarray((len(self.data) - size + 1, size), np.uint8, self.data, strides=(1, 1))
        return from_each_byte[self.bounds[self.positions.searchsorted(positions)]]

    def have_sketches(self, positions: np.ndarray) -> np.ndarray:
        return self.sketch_positions.searchsorted(positions) < self.sketch_positions.searchsorted(positions, "right")

    def sketches_at(self, positions: np.ndarray) -> np.ndarray:
        """A row for each. All must have one."""
        table = np.frombuffer(self.sketches, "<f8").reshape(len(self.sketch_positions), -1)
        return table[self.sketch_positions.searchsorted(positions)]


_NO_SEGMENT = LoadedSegment(-1, np.zeros(0, int), np.zeros(1, int), b"", np.zeros(0, int), b"")


class Segments:
    """Holds one file in memory at a time, so reading in trace order is fast and small."""

    def __init__(self, folder: Path, key: str, defined: list[Segment]) -> None:
        """`defined` is the trace's own list, which grows as a live trace is refreshed."""
        self._folder = folder
        self._key = key
        self._defined = defined
        self._loaded: LoadedSegment | None = None

    def verify(self) -> None:
        for number in range(len(self._defined)):
            self._verified_content(number)

    def get(self, position: int) -> bytes | None:
        """The bytes that were kept for the digest at this position, if any."""
        segment = self._around(position)
        if segment is None or (index := _index_of(segment.positions, position)) is None:
            return None
        return bytes(segment.data[segment.bounds[index] : segment.bounds[index + 1]])

    def sketch(self, position: int) -> np.ndarray | None:
        """The tensor's own sketch, if it has one."""
        segment = self._around(position)
        if segment is None or (index := _index_of(segment.sketch_positions, position)) is None:
            return None
        return np.frombuffer(segment.sketches[SKETCH_BYTES * index : SKETCH_BYTES * (index + 1)], "<f8")

    def have_bytes(self, positions: np.ndarray) -> np.ndarray:
        """Whether bytes were kept at each of these positions, which ascend."""
        found = np.zeros(len(positions), bool)
        if len(positions):
            first = bisect_left(self._defined, positions[0], key=lambda segment: segment.last)
            end = bisect_right(self._defined, positions[-1], key=lambda segment: segment.first)
            for number in range(first, end):
                kept = self._segment(number).positions
                found |= kept.searchsorted(positions) < kept.searchsorted(positions, side="right")
        return found

    def numbers(self, positions: np.ndarray) -> np.ndarray:
        """Of the only segment that can hold each of these positions. It loads none."""
        return np.array([segment.last for segment in self._defined], int).searchsorted(positions)

    def holding(self, positions: np.ndarray) -> LoadedSegment:
        """For positions that have one number. It is empty where no segment reaches any of them."""
        return self._around(int(positions.max())) or _NO_SEGMENT

    def _around(self, position: int) -> LoadedSegment | None:
        number = bisect_right(self._defined, position, key=lambda segment: segment.first) - 1
        if number < 0 or position > self._defined[number].last:
            return None
        return self._segment(number)

    def _segment(self, number: int) -> LoadedSegment:
        if self._loaded is None or self._loaded.number != number:
            self._loaded = self._load(number)
        return self._loaded

    def _verified_content(self, number: int) -> bytes:
        path = segment_path(self._folder, self._key, number)
        content = read_limited(path, limits.SEGMENT_BYTES)
        if xxh3_64_hexdigest(content) != self._defined[number].checksum:
            raise DamagedRecord(path, "its checksum does not match")
        return content

    def _load(self, number: int) -> LoadedSegment:
        path = segment_path(self._folder, self._key, number)
        try:
            arrays = dict(safetensors.deserialize(self._verified_content(number)))
            positions = np.frombuffer(arrays["position"]["data"], "<i8")
            sizes = np.frombuffer(arrays["size"]["data"], "<i8")
            data = arrays["data"]["data"]
            sketch_positions = np.frombuffer(arrays.get("sketch_position", _NO_ARRAY)["data"], "<i8")
            sketches = arrays.get("sketch", _NO_ARRAY)["data"]
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DamagedRecord(path, f"it does not hold kept tensors ({error})") from None
        possible = ((sizes >= 0) & (sizes <= len(data))).all()  # so that their sum cannot overflow
        if len(sizes) != len(positions) or not possible or sizes.sum() != len(data):
            raise DamagedRecord(path, "its index does not match its data")
        if len(sketches) != SKETCH_BYTES * len(sketch_positions):
            raise DamagedRecord(path, "its index does not match its sketches")
        bounds = np.concatenate(([0], np.cumsum(sizes)))
        return LoadedSegment(number, positions, bounds, data, sketch_positions, sketches)


def _index_of(positions: np.ndarray, position: int) -> int | None:
    index = int(positions.searchsorted(position))
    return index if index < len(positions) and positions[index] == position else None

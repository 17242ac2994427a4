"""Array access to a trace's steps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from reprotrack.errors import DamagedRecord
from reprotrack.schema.sealed import open_regular
from reprotrack.schema.sites import Form, Site
from reprotrack.schema.trace import Trace


def layouts(self: Trace, step: int) -> tuple[int, ...]:
    """The layout of each of a step's blocks."""
    return tuple(self._layouts[self._first_rows[step] : self._first_rows[step + 1]].tolist())


def layout(self: Trace, number: int) -> list[tuple[Site, Form]]:
    return self._layout(number)


def digests(self: Trace, step: int) -> tuple[np.ndarray, int]:
    """A step's digests, and the position of the first."""
    first, end = self._first_rows[step : step + 2].tolist()
    positions = self._positions[first : end + 1].tolist()
    data = bytearray()
    with open_regular(self.path) as file:
        for offset, start, stop in zip(self._offsets[first:end].tolist(), positions, positions[1:], strict=False):
            file.seek(offset)
            data += file.read(8 * (stop - start))
    if len(data) != 8 * (positions[-1] - positions[0]):
        raise DamagedRecord(self.path, "it shrank while being read")
    return np.frombuffer(data, "<u8"), positions[0]


def steps_holding(self: Trace, digest: int) -> Iterator[int]:
    """The steps that may hold this digest, found without decoding any."""
    needle, start, piece = digest.to_bytes(8, "little"), 0, 1 << 22
    with open_regular(self.path) as file:
        while len(self.steps) and start < self._read_to:
            file.seek(start)
            data = file.read(piece + 7)
            at = data.find(needle)
            while at >= 0:
                row = self._offsets.searchsorted(start + at, side="right") - 1
                yield max(0, int(self._first_rows.searchsorted(row, side="right")) - 1)
                at = data.find(needle, at + 1)
            start += piece

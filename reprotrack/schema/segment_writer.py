"""Writes one trace's kept tensors. Runs in the observed process, so it needs only the standard library and xxhash."""

from __future__ import annotations

import json
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, compress, count
from pathlib import Path

from xxhash import xxh3_64

from reprotrack.schema.room import TOO_LITTLE_ROOM, take_room
from reprotrack.schema.run import Note
from reprotrack.schema.sealed import storable, write_atomically
from reprotrack.schema.sketch_block import PROJECTIONS, SKETCH_BYTES
from reprotrack.schema.trace_format import TENSORS, segment_path

_TARGET = 4 << 20  # a segment ends with the tensor, or the sketch, that takes them past so many bytes


class SegmentWriter:
    """Gathers kept tensors and their own sketches, and cuts them into files, the segments.

    Where it cuts depends on the data alone, and neither on the clock nor on how a step came in rows. So identical runs
    write equal files, which can be stored once. It cuts:

    - where a segment is full, and again at the end of that step. So of a step that has ended, all is on disk or none.
    - after 1, 2, 3, 5, 8, 12, 18... steps, so that a live run can be charted and a killed one loses little.
    """

    def __init__(self, folder: Path, key: str, define: Callable[[str, object], object]) -> None:
        """`define` adds to a table of the trace."""
        self._folder = folder
        self._key = key
        self._define = define
        self._numbers = count()
        self._has_room = True
        self._steps_at_next_cut = 1
        self._step_was_cut = False
        self._positions = array("Q")
        self._contents: list[bytes] = []
        self._size = 0  # of them all
        self._sketch_positions = array("Q")
        self._sketches = bytearray()

    def add(self, position: int, kept: Sequence[bytes | None], sketches: Mapping[int, bytes] | None) -> None:
        """Takes what a row keeps. `position` is that of its first digest."""
        if contents := list(filter(None, kept)):
            self._positions.extend(compress(count(position), kept))
            self._contents += contents
            self._size += sum(map(len, contents))
        if sketches:
            self._sketch_positions.extend(map(position.__add__, sketches))
            self._sketches += b"".join(sketches.values())
        while self._size > _TARGET or len(self._sketches) > _TARGET:
            self._cut_before(self._last_of_full_segment() + 1)
            self._step_was_cut = True

    def end_step(self, step: int) -> None:
        if step + 1 >= self._steps_at_next_cut:
            self._steps_at_next_cut += (self._steps_at_next_cut + 1) // 2
            self.write_all()
        elif self._step_was_cut:
            self.write_all()
        self._step_was_cut = False

    def write_all(self) -> None:
        if self._contents or self._sketches:
            self._cut_before(1 << 64)

    def _last_of_full_segment(self) -> int:
        tensors = bisect_right(list(accumulate(map(len, self._contents))), _TARGET)
        sketches = _TARGET // SKETCH_BYTES
        return min(self._positions[tensors : tensors + 1] + self._sketch_positions[sketches : sketches + 1])

    def _cut_before(self, position: int) -> None:
        tensors = bisect_left(self._positions, position)
        sketches = bisect_left(self._sketch_positions, position)
        size = sum(map(len, self._contents[:tensors]))
        if self._has_room and take_room(self._folder / TENSORS, size + sketches * SKETCH_BYTES):
            self._write(tensors, sketches)
        elif self._has_room:
            self._has_room = False
            note = Note("little-room", f"{TOO_LITTLE_ROOM}, so not all tensors were kept that could have been")
            self._define("notes", storable(note))
        self._size -= size
        del self._positions[:tensors], self._contents[:tensors]
        del self._sketch_positions[:sketches], self._sketches[: sketches * SKETCH_BYTES]

    def _write(self, tensors: int, sketches: int) -> None:
        """The first so many tensors and sketches."""
        contents = self._contents[:tensors]
        data = b"".join(contents)
        head = _safetensors_head(
            position=("U64", [tensors], self._positions[:tensors]),
            size=("U64", [tensors], array("Q", map(len, contents))),
            sketch_position=("U64", [sketches], self._sketch_positions[:sketches]),
            sketch=("F64", [sketches, PROJECTIONS + 1], self._sketches[: sketches * SKETCH_BYTES]),
            data=("U8", [len(data)], data),
        )
        path = segment_path(self._folder, self._key, next(self._numbers))
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, head, data)
        checksum = xxh3_64(head)
        checksum.update(data)
        ascending = list(filter(None, (self._positions[:tensors], self._sketch_positions[:sketches])))
        first, last = min(positions[0] for positions in ascending), max(positions[-1] for positions in ascending)
        self._define("segments", (first, last, checksum.hexdigest()))


def _safetensors_head(**arrays: tuple[str, list[int], array[int] | bytearray | bytes]) -> bytes:
    """The file up to the data of the last array, which is too large to copy. Each is a dtype, a shape and the data.

    The safetensors library would load numpy into the observed process.
    """
    index = {}
    end = 0
    for name, (dtype, shape, data) in arrays.items():
        start, end = end, end + memoryview(data).nbytes
        index[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return b"".join((struct.pack("<Q", len(header)), header, *[data for _, _, data in arrays.values()][:-1]))

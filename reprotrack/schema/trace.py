"""Reads a trace. The whole file is verified once; digests stay on disk until a step is asked for."""

from __future__ import annotations

import os
import struct
from array import array
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from reprotrack.errors import DamagedRecord
from reprotrack.schema import limits
from reprotrack.schema.definitions import Definitions
from reprotrack.schema.run import Note
from reprotrack.schema.sealed import FORMAT, open_regular
from reprotrack.schema.segments import Segments
from reprotrack.schema.sites import Form, Site
from reprotrack.schema.trace_format import (
    CHECKSUM,
    CHUNK,
    ENDS_STEP,
    HAS_LOSS,
    HEADER,
    MAGIC,
    ROW,
    split_key,
    trace_path,
)

_ROW = np.dtype(
    [("step", "<u4"), ("layout", "<u4"), ("time", "<u4"), ("flags", "u1"), ("loss", "<f8"), ("hash", "<u8")]
)
_WINDOW = 1 << 19  # bytes read at a time; small enough to be hashed straight from the cache
STEP = np.dtype([("hash", "<u8"), ("flags", "u1"), ("loss", "<f8"), ("seconds", "<f8"), ("sites", "<i8")])


class Entry(NamedTuple):
    """One digest."""

    site: Site
    call: int  # how often this site was seen earlier in the step
    form: Form
    digest: int
    position: int  # among all the digests of the trace


class Trace:
    """`steps[n]` sums up step n:

    hash     over the identities and digests of its judged sites, in order; equal hashes mean equal steps
    flags    see trace_format; only the last step can lack ENDS_STEP
    loss     the first scalar that `backward` was called on, where HAS_LOSS is set
    seconds  from the start of the run to the step's end
    sites    the number of its digests
    """

    def __init__(self, folder: Path, key: str, run_id: str) -> None:
        self.key = key
        self.process, self.rank = split_key(key)
        self.path = trace_path(folder, key)
        self.segments = Segments(folder, key)
        self.steps = np.zeros(0, STEP)
        self._header = HEADER.pack(MAGIC, FORMAT, bytes.fromhex(run_id))
        self._checksum = xxh3_64_intdigest(self._header)
        self._read_to = 0
        self._definitions = Definitions(self.segments.known)
        self._layout = lru_cache(maxsize=64)(self._definitions.layout)
        self._row_bytes = b""
        self._chunks = array("q")  # for each chunk: rows, digests, and where in the file the digests start
        self.refresh()

    @property
    def ended(self) -> bool:
        """Whether the writer closed the trace. Otherwise it is still being written, or its process was killed."""
        return self._definitions.ended

    @property
    def sites(self) -> list[Site]:
        return self._definitions.sites

    @property
    def notes(self) -> list[Note]:
        return self._definitions.notes

    @property
    def hash(self) -> str:
        return xxh3_64_hexdigest(self.steps["hash"].tobytes())

    def entries(self, step: int) -> Iterator[Entry]:
        """A step's digests in the order they were taken. Without an optimizer, step 0 can hold millions."""
        if not 0 <= step < len(self.steps):
            return
        calls: dict[tuple[str, str, str, bool], int] = {}
        with open_regular(self.path) as file:
            for row in range(self._first_rows[step], self._first_rows[step + 1]):
                layout = self._layout(int(self._layouts[row]))
                file.seek(self._offsets[row])
                data = file.read(8 * len(layout))
                if len(data) != 8 * len(layout):
                    raise DamagedRecord(self.path, "it shrank while being read")
                position = int(self._positions[row])
                for (site, form), digest in zip(layout, struct.unpack(f"<{len(layout)}Q", data), strict=True):
                    identity = site[:4]
                    calls[identity] = call = calls.get(identity, -1) + 1
                    yield Entry(site, call, form, digest, position)
                    position += 1

    def layouts(self, step: int) -> tuple[int, ...]:
        """The layout of each of a step's blocks."""
        return tuple(self._layouts[self._first_rows[step] : self._first_rows[step + 1]].tolist())

    def layout(self, number: int) -> list[tuple[Site, Form]]:
        return self._layout(number)

    def digests(self, step: int) -> tuple[np.ndarray, int]:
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

    def steps_holding(self, digest: int) -> Iterator[int]:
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

    def kept(self, entry: Entry) -> bytes | None:
        """The tensor's bytes in row-major order, or those of its sample (see `sample_stride`), if it was kept."""
        return self.segments.get(entry.position)

    def refresh(self) -> None:
        """Reads what was appended since the last call."""
        with open_regular(self.path) as file:
            try:
                self._read_chunks(file)
                self._index()
            except ValueError as error:
                raise DamagedRecord(self.path, str(error)) from None

    def _read_chunks(self, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        if not self._read_to:
            header = file.read(HEADER.size)
            if not self._header.startswith(header):
                raise ValueError("its header is not that of this run's trace")
            if len(header) < HEADER.size:
                return
            self._read_to = HEADER.size
        rows = [self._row_bytes]
        window = memoryview(bytearray(min(_WINDOW, size)))
        while self._read_to < size:
            file.seek(self._read_to)
            filled = file.readinto(window[: size - self._read_to])  # type: ignore[attr-defined]
            before = self._read_to
            needed = self._take_chunks(window[:filled], rows)
            if self._read_to == before:
                if needed <= len(window) or before + needed > size:
                    break  # the torn tail of a live or killed writer
                window = memoryview(bytearray(needed))
        self._row_bytes = b"".join(rows)

    def _take_chunks(self, data: memoryview, rows: list[bytes]) -> int:
        """Verifies and takes in the whole chunks that `data` starts with. Returns the bytes that the next one needs."""
        start, origin, available, definitions = 0, self._read_to, len(data), self._definitions
        while start < available:
            if definitions.ended:
                raise ValueError("it goes on after its end")
            if start + CHUNK.size > available:
                break
            table_bytes, row_count, digests = CHUNK.unpack_from(data, start)
            rows_at = start + CHUNK.size + table_bytes
            digests_at = rows_at + row_count * ROW.size
            end = digests_at + 8 * digests
            if end - start > limits.CHUNK_BYTES:
                raise ValueError(f"a chunk claims {end - start:,} bytes and the limit is {limits.CHUNK_BYTES:,}")
            if end + CHECKSUM.size > available:
                return end + CHECKSUM.size - start
            checksum = xxh3_64_intdigest(data[start:end], self._checksum)
            if checksum != CHECKSUM.unpack_from(data, end)[0]:
                raise ValueError(f"the checksum of the chunk at byte {origin + start:,} does not match")
            if table_bytes:
                definitions.add(data[rows_at - table_bytes : rows_at])
            rows.append(data[rows_at:digests_at].tobytes())
            self._chunks.extend((row_count, digests, origin + digests_at))
            start = end + CHECKSUM.size
            self._checksum, self._read_to = checksum, origin + start
        return CHUNK.size

    def _index(self) -> None:
        rows = np.frombuffer(self._row_bytes, _ROW)
        if not len(rows):
            return
        self._layouts = rows["layout"]
        if self._layouts.max() >= len(self._definitions.layout_sizes):
            raise ValueError("a step refers to an undefined layout")
        sizes = np.array(self._definitions.layout_sizes)[self._layouts]
        self._positions = np.concatenate(([0], np.cumsum(sizes)))
        row_counts, digests, starts = np.array(self._chunks).reshape(-1, 3).T
        if (self._positions[np.cumsum(row_counts)] != np.cumsum(digests)).any():
            raise ValueError("its steps and digests do not add up")
        self._offsets = np.repeat(starts - 8 * (np.cumsum(digests) - digests), row_counts) + 8 * self._positions[:-1]

        ends = rows["flags"] & ENDS_STEP
        if (rows["step"] != np.cumsum(ends, dtype=np.int64) - ends).any():
            raise ValueError("its steps are out of order")
        first = np.flatnonzero(np.concatenate(([1], ends[:-1])))
        self._first_rows = np.append(first, len(rows))
        last = self._first_rows[1:] - 1
        steps = np.zeros(len(first), STEP)
        steps["hash"] = rows["hash"][last]
        steps["flags"] = np.bitwise_or.reduceat(rows["flags"], first)
        steps["seconds"] = rows["time"][last] / 100
        steps["sites"] = np.diff(self._positions[self._first_rows])
        with_loss = np.flatnonzero(rows["flags"] & HAS_LOSS)
        earliest = with_loss[np.diff(rows["step"][with_loss], prepend=-1) != 0]
        steps["loss"] = np.nan
        steps["loss"][rows["step"][earliest]] = rows["loss"][earliest]
        self.steps = steps

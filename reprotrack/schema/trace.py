"""Reads a trace: one process's digests, step by step. docs/record-format.md describes the bytes."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from reprotrack.errors import DamagedRecord
from reprotrack.schema import limits
from reprotrack.schema.definitions import Definitions
from reprotrack.schema.run import Note
from reprotrack.schema.sealed import FORMAT, open_regular
from reprotrack.schema.segments import Segments
from reprotrack.schema.sites import RESULT_PHASES, Form, Identity, Site
from reprotrack.schema.sketch_block import BlockLayout
from reprotrack.schema.trace_format import (
    CHECKSUM,
    CHUNK,
    DIGEST_BYTES,
    ENDS_STEP,
    ENDS_UPDATE,
    HAS_LOSS,
    HEADER,
    MAGIC,
    ROW,
    SKETCHED,
    split_key,
    trace_path,
)

# trace_format.ROW, as numpy reads it.
_ROW = np.dtype(
    [("step", "<u4"), ("layout", "<u4"), ("time", "<u4"), ("flags", "u1"), ("loss", "<f8"), ("hash", "<u8")]
)
_STEP = np.dtype([("hash", "<u8"), ("flags", "u1"), ("loss", "<f8"), ("seconds", "<f8"), ("sites", "<i8")])
_WINDOW = 1 << 19  # bytes verified at a time; small enough to be hashed straight from the cache
_SEARCH_WINDOW = 1 << 22


class Entry(NamedTuple):
    """One digest."""

    site: Site
    call: int  # how often this site was seen earlier in the step
    form: Form
    digest: int
    position: int  # among all the digests of the trace


class StepLosses(NamedTuple):
    """Each array has an item for each step. A step has several losses if it has several backward passes."""

    counts: np.ndarray
    sums: np.ndarray  # NaN where there is no loss
    is_whole: np.ndarray  # otherwise the first loss stands for all, as in format 1
    has_nan: np.ndarray


class Trace:
    """A trace file, which may still be growing.

    A trace can hold hundreds of millions of digests, so they stay on disk until a step is asked for. Only the rows
    are held in memory. A row is a step, or a piece of a long one, and its layout says which sites its digests are of.
    `steps[n]` sums up the rows of step n:

        hash     over the identities and digests of its judged sites, in order; equal hashes mean equal steps
        flags    see trace_format
        loss     the first scalar that `backward` was called on, where HAS_LOSS is set
        seconds  from the start of the run to the step's end
        sites    the number of its digests

    Invariants:

    - All that is visible here comes from chunks whose checksums matched. A chunk that is cut short, as by a live or
      killed writer, is not seen at all. Anything else that is wrong raises DamagedRecord.
    - Steps are numbered from 0 without a gap, and only the last can lack ENDS_STEP.
    - `refresh` only adds: a step that has ENDS_STEP never changes.
    """

    def __init__(self, folder: Path, key: str, run_id: str, format: int = FORMAT) -> None:
        self.key = key
        self.format = format
        self.process, self.rank = split_key(key)
        self.path = trace_path(folder, key)
        self._definitions = Definitions()
        self._chunks = _ChunkReader(HEADER.pack(MAGIC, format, bytes.fromhex(run_id)), self._definitions)
        self.segments = Segments(folder, key, self._definitions.segments)
        self.layout = lru_cache(maxsize=64)(self._definitions.layout)
        self._block_layout = lru_cache(maxsize=64)(lambda number: BlockLayout(self.layout(number)))
        self.refresh()

    def refresh(self) -> None:
        """Reads what was appended since the last call."""
        with open_regular(self.path) as file:
            try:
                self._chunks.read_on(file)
                rows = np.frombuffer(self._chunks.rows, _ROW)
                self._index = _index_rows(rows, self._chunks.extents, self._definitions)
            except ValueError as error:
                raise DamagedRecord(self.path, str(error)) from None
        self.steps = _sum_up_steps(rows, self._index)

    @property
    def ended(self) -> bool:
        """Whether the writer closed the trace. Otherwise it is still being written, or its process was killed."""
        return self._definitions.ended

    @property
    def sites(self) -> list[Site]:
        return self._definitions.sites

    @property
    def has_renamed_sites(self) -> bool:
        """Then a step may be equal to one that has another hash."""
        return self._definitions.has_renamed_sites

    @property
    def notes(self) -> list[Note]:
        return self._definitions.notes

    @property
    def hash(self) -> str:
        return xxh3_64_hexdigest(self.steps["hash"].tobytes())

    @property
    def whole_steps(self) -> int:
        """How many steps ended. What follows the last optimizer step, such as a final validation, is one more."""
        return int(np.count_nonzero(self.steps["flags"] & ENDS_STEP))

    @property
    def computing_steps(self) -> int:
        """All steps but a last one that holds only the run's results."""
        if len(self.steps) == self.whole_steps:
            return len(self.steps)
        sites = (site for layout in self.layouts(self.whole_steps) for site, _ in self.layout(layout))
        return self.whole_steps + any(site.phase not in RESULT_PHASES for site in sites)

    def has_note(self, slug: str) -> bool:
        return any(note.slug == slug for note in self.notes)

    def as_format_1(self) -> Trace:
        """With a step for each update of an optimizer. If that changes anything, it cannot be refreshed."""
        if not (self.steps["flags"] & ENDS_UPDATE).any():
            return self
        rows = np.frombuffer(self._chunks.rows, _ROW).copy()
        rows["flags"][rows["flags"] & ENDS_UPDATE != 0] |= ENDS_STEP
        ends_step = rows["flags"] & ENDS_STEP
        rows["step"] = np.cumsum(ends_step, dtype=np.int64) - ends_step
        view = copy(self)
        view._index = replace(self._index, first_rows=_first_rows(rows))
        view.steps = _sum_up_steps(rows, view._index)
        return view

    def entries(self, step: int) -> Iterator[Entry]:
        """A step's digests in the order they were taken. Without an optimizer, step 0 can hold millions."""
        if not 0 <= step < len(self.steps):
            return
        index = self._index
        calls: dict[Identity, int] = {}
        with open_regular(self.path) as file:
            for row in range(index.first_rows[step], index.first_rows[step + 1]):
                layout = self.layout(int(index.layouts[row]))
                data = self._read_digests(file, int(index.offsets[row]), len(layout))
                position = int(index.positions[row])
                for (site, form), digest in zip(layout, np.frombuffer(data, "<u8").tolist(), strict=True):
                    identity = site.identity
                    call = calls.get(identity, 0)
                    yield Entry(site, call, form, digest, position)
                    calls[identity] = call + 1
                    position += 1

    def layouts(self, step: int) -> tuple[int, ...]:
        """The number of the layout of each of a step's rows. `layout` gives its sites and forms."""
        first, end = self._index.first_rows[step : step + 2].tolist()
        return tuple(self._index.layouts[first:end].tolist())

    def digests(self, step: int) -> tuple[np.ndarray, int]:
        """A step's digests, and the position of the first."""
        digests, positions = self.digests_of(np.array([step]))
        return digests[0], int(positions[0])

    def digests_of(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `digests`, with a row for each of these steps. Their layouts may differ only in shapes."""
        index = self._index
        rows = self._rows_of(steps).reshape(-1)
        data = self._read_all(index.offsets[rows], index.positions[rows + 1] - index.positions[rows])
        return np.frombuffer(data, "<u8").reshape(len(steps), -1), self.first_positions(steps)

    def first_positions(self, steps: np.ndarray) -> np.ndarray:
        return self._index.positions[self._index.first_rows[steps]]

    def sketch_blocks(self, steps: np.ndarray) -> Iterator[tuple[int, BlockLayout, np.ndarray, np.ndarray]]:
        """For each row of steps whose layouts differ at most in shapes, and whose blocks are laid out alike.

        It gives the place of the row's first digest in a step, the bytes of each step's block, and whether each step
        has one. Those that have none get zeros.
        """
        index = self._index
        first = 0
        for rows in self._rows_of(steps).T:
            layout = self._block_layout(int(index.layouts[rows[0]]))
            digests = int(index.positions[rows[0] + 1] - index.positions[rows[0]])
            words = index.block_sizes[rows]
            has_block = words > 0
            for step in steps[has_block & (words * DIGEST_BYTES != layout.size)]:
                raise DamagedRecord(self.path, f"the sketches of step {step} do not fit its sites")
            data = self._read_all(index.offsets[rows[has_block]] + DIGEST_BYTES * digests, words[has_block])
            blocks = np.zeros((len(steps), layout.size), np.uint8)
            blocks[has_block] = np.frombuffer(data, np.uint8).reshape(has_block.sum(), layout.size)
            yield first, layout, blocks, has_block
            first += digests

    def losses(self, start: int, stop: int) -> StepLosses:
        """Of a range of steps. Only those with several losses are read from the file."""
        index, steps = self._index, self.steps[start:stop]
        bounds = index.first_rows[start : start + len(steps) + 1]
        owners = np.repeat(np.arange(len(steps)), np.diff(bounds))  # the step of each row
        rows = bounds[:1] + np.arange(len(owners))
        in_row = np.array(self._definitions.loss_counts)[index.layouts[rows]]
        counts = np.bincount(owners, in_row, len(steps)).astype(int)
        is_whole = counts < 2
        is_read = ~is_whole & (np.bincount(owners, in_row > index.block_sizes[rows], len(steps)) == 0)
        sums = steps["loss"].copy()
        has_nan = np.isnan(sums) & (steps["flags"] & HAS_LOSS != 0)
        if is_read.any():
            wanted = is_read[owners] & (in_row > 0)
            rows, in_row = rows[wanted], in_row[wanted]
            blocks = index.offsets[rows] + DIGEST_BYTES * (index.positions[rows + 1] - index.positions[rows])
            values = np.frombuffer(self._read_all(blocks, in_row), "<f8")
            owners = np.repeat(owners[wanted], in_row)
            sums[is_read] = np.bincount(owners, values, len(steps))[is_read]
            has_nan[owners[np.isnan(values)]] = True
        return StepLosses(counts, sums, is_whole | is_read, has_nan)

    def _rows_of(self, steps: np.ndarray) -> np.ndarray:
        first_rows = self._index.first_rows
        return first_rows[steps, None] + np.arange(first_rows[steps[0] + 1] - first_rows[steps[0]])

    def _read_all(self, offsets: np.ndarray, counts: np.ndarray) -> bytes:
        with open_regular(self.path) as file:
            return b"".join(map(partial(self._read_digests, file), offsets.tolist(), counts.tolist()))

    def steps_holding(self, digest: int) -> Iterator[int]:
        """The steps that may hold this digest. It searches the file's bytes, so other data can match by chance."""
        if not len(self.steps):
            return
        needle = digest.to_bytes(DIGEST_BYTES, "little")
        with open_regular(self.path) as file:
            for start in range(0, self._chunks.verified, _SEARCH_WINDOW):
                file.seek(start)
                data = file.read(_SEARCH_WINDOW + DIGEST_BYTES - 1)  # a digest may straddle two windows
                at = data.find(needle)
                while at >= 0:
                    yield self._index.step_at(start + at)
                    at = data.find(needle, at + 1)

    def kept(self, entry: Entry) -> bytes | None:
        """The tensor's bytes in row-major order, or those of its sample (see `sample_stride`), if it was kept."""
        return self.segments.get(entry.position)

    def _read_digests(self, file: BufferedReader, offset: int, count: int) -> bytes:
        file.seek(offset)
        data = file.read(DIGEST_BYTES * count)
        if len(data) != DIGEST_BYTES * count:
            raise DamagedRecord(self.path, "it shrank while being read")
        return data


class _ChunkReader:
    """Verifies a trace's chunks, each once, and collects all but their digests. Raises ValueError for damage.

    Each checksum is seeded with the one before, and the first with the header, which holds the run's id. So a chunk
    cannot be dropped, moved, or taken from another run unnoticed.
    """

    def __init__(self, header: bytes, definitions: Definitions) -> None:
        self.verified = 0  # bytes of the file
        self.rows = b""
        self.extents = array("q")  # three numbers for each chunk: its rows, its words, and their offset in the file
        self._header = header
        self._checksum = xxh3_64_intdigest(header)
        self._definitions = definitions

    def read_on(self, file: BufferedReader) -> None:
        size = os.fstat(file.fileno()).st_size
        if not self.verified:
            header = file.read(HEADER.size)
            if not self._header.startswith(header):
                raise ValueError("its header is not that of this run's trace")
            if len(header) < HEADER.size:
                return
            self.verified = HEADER.size
        rows = [self.rows]
        window = memoryview(bytearray(min(_WINDOW, size)))
        while self.verified < size:
            start = self.verified
            file.seek(start)
            filled = file.readinto(window[: size - start])
            needed = self._take_chunks(window[:filled], rows)
            if self.verified == start:
                if needed <= len(window) or start + needed > size:
                    break  # the torn tail of a live or killed writer
                window = memoryview(bytearray(needed))
        self.rows = b"".join(rows)

    def _take_chunks(self, data: memoryview, rows: list[bytes]) -> int:
        """Takes in the whole chunks that `data` starts with. Returns the bytes that the next one needs."""
        origin = self.verified
        available = len(data)
        start = 0
        while start < available:
            if self._definitions.ended:
                raise ValueError("it goes on after its end")
            if start + CHUNK.size > available:
                break
            definition_bytes, row_count, digest_count = CHUNK.unpack_from(data, start)
            rows_at = start + CHUNK.size + definition_bytes
            digests_at = rows_at + row_count * ROW.size
            end = digests_at + digest_count * DIGEST_BYTES
            if end - start > limits.CHUNK_BYTES:
                raise ValueError(f"a chunk claims {end - start:,} bytes and the limit is {limits.CHUNK_BYTES:,}")
            if end + CHECKSUM.size > available:
                return end + CHECKSUM.size - start
            checksum = xxh3_64_intdigest(data[start:end], self._checksum)
            if checksum != CHECKSUM.unpack_from(data, end)[0]:
                raise ValueError(f"the checksum of the chunk at byte {origin + start:,} does not match")
            if definition_bytes:
                self._definitions.add(data[rows_at - definition_bytes : rows_at])
            rows.append(data[rows_at:digests_at].tobytes())
            self.extents.extend((row_count, digest_count, origin + digests_at))
            start = end + CHECKSUM.size
            self._checksum = checksum
            self.verified = origin + start
        return CHUNK.size


@dataclass(frozen=True, eq=False)
class _RowIndex:
    """Finds a step's digests in the file."""

    layouts: np.ndarray  # of each row
    offsets: np.ndarray  # of each row's first digest, in the file
    positions: np.ndarray  # of each row's first digest, among all digests; then the number of digests
    block_sizes: np.ndarray  # of each row's sketches, in words; they follow its digests
    first_rows: np.ndarray  # of each step; then the number of rows

    def step_at(self, offset: int) -> int:
        row = self.offsets.searchsorted(offset, side="right") - 1
        return max(0, int(self.first_rows.searchsorted(row, side="right")) - 1)


def _index_rows(rows: np.ndarray, extents: array[int], definitions: Definitions) -> _RowIndex:
    layouts = rows["layout"]
    if (layouts >= len(definitions.layout_sizes)).any():
        raise ValueError("a step refers to an undefined layout")
    positions = np.concatenate(([0], np.cumsum(np.array(definitions.layout_sizes)[layouts])))
    block_sizes = np.array(definitions.block_sizes)[layouts] * (rows["flags"] & SKETCHED != 0)
    words = positions + np.concatenate(([0], np.cumsum(block_sizes)))

    row_counts, word_counts, chunk_offsets = np.array(extents).reshape(-1, 3).T
    words_so_far = np.cumsum(word_counts)
    if (words[np.cumsum(row_counts)] != words_so_far).any():
        raise ValueError("its steps and digests do not add up")
    # Where word 0 would lie if all earlier words stood right before each chunk's own.
    origins = chunk_offsets - DIGEST_BYTES * (words_so_far - word_counts)
    offsets = np.repeat(origins, row_counts) + DIGEST_BYTES * words[:-1]

    ends_step = rows["flags"] & ENDS_STEP
    if (rows["step"] != np.cumsum(ends_step, dtype=np.int64) - ends_step).any():
        raise ValueError("its steps are out of order")
    return _RowIndex(layouts, offsets, positions, block_sizes, _first_rows(rows))


def _first_rows(rows: np.ndarray) -> np.ndarray:
    begins_step = np.concatenate(([1], rows["flags"] & ENDS_STEP))[:-1]
    return np.append(np.flatnonzero(begins_step), len(rows))


def _sum_up_steps(rows: np.ndarray, index: _RowIndex) -> np.ndarray:
    first_rows = index.first_rows[:-1]
    last_rows = index.first_rows[1:] - 1
    steps = np.zeros(len(first_rows), _STEP)
    steps["hash"] = rows["hash"][last_rows]
    steps["flags"] = np.bitwise_or.reduceat(rows["flags"], first_rows)
    steps["seconds"] = rows["time"][last_rows] / 100
    steps["sites"] = np.diff(index.positions[index.first_rows])

    with_loss = np.flatnonzero(rows["flags"] & HAS_LOSS)
    first_with_loss = with_loss[np.diff(rows["step"][with_loss], prepend=-1) != 0]
    steps["loss"] = np.nan
    steps["loss"][rows["step"][first_with_loss]] = rows["loss"][first_with_loss]
    return steps

"""Appends to a trace. Runs in the observed process, so it needs only the standard library and xxhash."""

from __future__ import annotations

import json
import os
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest, xxh3_64_intdigest

from reprotrack.schema import limits
from reprotrack.schema.run import Note
from reprotrack.schema.sealed import FORMAT, encodable, write_atomically
from reprotrack.schema.sites import Form, Site
from reprotrack.schema.trace_format import (
    CHECKSUM,
    CHUNK,
    ENDS_STEP,
    HAS_LOSS,
    HEADER,
    MAGIC,
    ROW,
    segment_path,
    trace_path,
)

_CHUNK_TARGET = 1 << 20
_SEGMENT_TARGET = 4 << 20
_CACHED_SLOTS = 200_000  # past this the caches start over, so ever-new shapes cannot fill the memory


class Slot:
    """A site with a form. The writer caches by identity, so callers reuse their slots."""

    __slots__ = ("form", "site")

    def __init__(self, site: Site, form: Form) -> None:
        self.site = site
        self.form = form


class _Layout(NamedTuple):
    number: int
    judged: tuple[bool, ...]
    identities: bytes
    identities_hash: int
    packer: struct.Struct
    judged_packer: struct.Struct


class TraceWriter:
    """Buffers blocks of digests; `flush` makes them durable. One thread at a time."""

    def __init__(self, folder: Path, key: str, run_id: str) -> None:
        self._folder, self._key = folder, key
        self._file = trace_path(folder, key).open("xb", buffering=0)
        header = HEADER.pack(MAGIC, FORMAT, bytes.fromhex(run_id))
        self._write(header)
        self._checksum = xxh3_64_intdigest(header)

        self._sites: dict[Site, tuple[int, bytes]] = {}
        self._forms: dict[Form, int] = {}
        self._slots: dict[Slot, int] = {}
        self._layouts: dict[tuple[Slot, ...], _Layout] = {}
        self._cached = 0
        self._numbers: dict[str, count[int]] = defaultdict(count)

        self._definitions: dict[str, list[Any]] = defaultdict(list)
        self._rows, self._digests = bytearray(), bytearray()
        self._open_step: tuple[xxh3_64, xxh3_64] | None = None
        self._position = 0
        self._kept_positions, self._kept_sizes, self._kept = array("Q"), array("Q"), bytearray()

    def append(
        self,
        step: int,
        slots: tuple[Slot, ...],
        digests: Sequence[int],
        kept: Sequence[bytes | None] = (),
        *,
        flags: int = ENDS_STEP,
        seconds: float = 0.0,
        loss: float | None = None,
    ) -> None:
        """Adds a step, or a part of one. `kept` holds each tensor's bytes, those of its sample, or None."""
        contents: list[bytes] = list(filter(None, kept))
        sizes = list(map(len, contents))
        if len(slots) > limits.BLOCK_SITES or (len(sizes) > 1 and sum(sizes) > 16 * _SEGMENT_TARGET):
            cut = len(slots) // 2
            self.append(step, slots[:cut], digests[:cut], kept[:cut], flags=flags & ~ENDS_STEP, seconds=seconds)
            self.append(step, slots[cut:], digests[cut:], kept[cut:], flags=flags, seconds=seconds, loss=loss)
            return
        layout = self._layouts.get(slots) or self._define_layout(slots)
        self._digests += layout.packer.pack(*digests)
        judged = layout.judged_packer.pack(*compress(digests, layout.judged))
        if flags & ENDS_STEP and self._open_step is None:
            step_hash = xxh3_64_intdigest(xxh3_64_digest(judged), layout.identities_hash)
        else:
            step_hash = self._hash_in_pieces(layout.identities, judged, ends=bool(flags & ENDS_STEP))
        if loss is not None:
            flags |= HAS_LOSS
        moment = min(max(int(seconds * 100), 0), 0xFFFFFFFF)
        self._rows += ROW.pack(step, layout.number, moment, flags, 0.0 if loss is None else loss, step_hash)

        if contents:
            self._kept_positions.extend(compress(count(self._position), kept))
            self._kept_sizes.extend(sizes)
            self._kept += b"".join(contents)
        self._position += len(slots)
        if len(self._kept) > _SEGMENT_TARGET or len(self._digests) > _CHUNK_TARGET:
            self.flush(tensors=len(self._kept) > _SEGMENT_TARGET)

    def note(self, note: Note) -> None:
        self._definitions["notes"].append({**vars(note), "text": encodable(note.text)})

    def flush(self, *, tensors: bool = False, end: bool = False) -> None:
        if tensors and self._kept:
            self._write_segment()
        if not (self._rows or self._definitions or end):
            return
        definitions = b""
        if self._definitions or end:
            text = json.dumps({**self._definitions, "end": end}, separators=(",", ":"))
            definitions = zlib.compress(text.encode())
        head = CHUNK.pack(len(definitions), len(self._rows) // ROW.size, len(self._digests) // 8)
        chunk = b"".join((head, definitions, self._rows, self._digests))
        self._checksum = xxh3_64_intdigest(chunk, self._checksum)
        self._definitions.clear()
        self._rows.clear()
        self._digests.clear()
        self._write(chunk + CHECKSUM.pack(self._checksum))

    def close(self) -> None:
        """Marks the trace as whole."""
        with self._file:
            self.flush(tensors=True, end=True)

    @property
    def deleted(self) -> bool:
        """Whether the file was removed from under this writer."""
        return os.fstat(self._file.fileno()).st_nlink == 0

    def abandon(self) -> None:
        """Leaves the trace as a killed process would."""
        self._file.close()

    def _hash_in_pieces(self, identities: bytes, judged: bytes, *, ends: bool) -> int:
        """The same result as for a whole step, wherever the step was cut into blocks."""
        sites, digests = self._open_step or (xxh3_64(), xxh3_64())
        sites.update(identities)
        digests.update(judged)
        self._open_step = None if ends else (sites, digests)
        return xxh3_64_intdigest(digests.digest(), sites.intdigest())

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]

    def _define(self, kind: str, definition: object) -> int:
        self._definitions[kind].append(definition)
        return next(self._numbers[kind])

    def _define_slot(self, slot: Slot) -> int:
        site, form = slot.site, slot.form
        if site not in self._sites:
            stored = site._replace(name=encodable(site.name), path=encodable(site.path))
            self._sites[site] = self._define("sites", stored), xxh3_64_digest(json.dumps(stored.identity).encode())
        if form not in self._forms:
            self._forms[form] = self._define("forms", form)
        self._slots[slot] = number = self._define("slots", (self._sites[site][0], self._forms[form]))
        return number

    def _define_layout(self, slots: tuple[Slot, ...]) -> _Layout:
        self._cached += len(slots)
        if self._cached > _CACHED_SLOTS:
            self._layouts.clear()
            self._cached = 0
            if len(self._slots) > _CACHED_SLOTS // 4:
                self._slots.clear()
                self._forms.clear()
        runs: list[list[int]] = []
        for slot in slots:
            number = self._slots[slot] if slot in self._slots else self._define_slot(slot)
            if runs and sum(runs[-1]) == number:
                runs[-1][1] += 1
            else:
                runs.append([number, 1])
        judged = tuple(slot.site.judged for slot in slots)
        identities = b"".join(self._sites[slot.site][1] for slot in compress(slots, judged))
        self._layouts[slots] = layout = _Layout(
            self._define("layouts", runs),
            judged,
            identities,
            xxh3_64_intdigest(identities),
            struct.Struct(f"<{len(slots)}Q"),
            struct.Struct(f"<{sum(judged)}Q"),
        )
        return layout

    def _write_segment(self) -> None:
        # Written by hand: the safetensors library would load numpy into the observed process.
        entries, size = len(self._kept_positions), len(self._kept)
        header = json.dumps(
            {
                "position": {"dtype": "U64", "shape": [entries], "data_offsets": [0, 8 * entries]},
                "size": {"dtype": "U64", "shape": [entries], "data_offsets": [8 * entries, 16 * entries]},
                "data": {"dtype": "U8", "shape": [size], "data_offsets": [16 * entries, 16 * entries + size]},
            }
        ).encode()
        header += b" " * (-len(header) % 8)
        content = b"".join((struct.pack("<Q", len(header)), header, self._kept_positions, self._kept_sizes, self._kept))
        first, last = self._kept_positions[0], self._kept_positions[-1]
        path = segment_path(self._folder, self._key, next(self._numbers["files"]))
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
        self._define("segments", (first, last, xxh3_64_hexdigest(content)))
        del self._kept_positions[:], self._kept_sizes[:], self._kept[:]

"""The tables that a trace's rows refer to, checked as they are read."""

from __future__ import annotations

import zlib
from array import array

import msgspec

from reprotrack.schema import limits
from reprotrack.schema.run import Note
from reprotrack.schema.segments import Segment
from reprotrack.schema.sites import CONTEXT_PHASES, JUDGED_PHASES, Form, Site


class _Additions(msgspec.Struct):
    sites: list[Site] = []
    forms: list[Form] = []
    slots: list[tuple[int, int]] = []
    layouts: list[list[tuple[int, int]]] = []
    segments: list[Segment] = []
    notes: list[Note] = []
    end: bool = False


class Definitions:
    def __init__(self, segments: list[Segment]) -> None:
        self.sites: list[Site] = []
        self.forms: list[Form] = []
        self.notes: list[Note] = []
        self.layout_sizes = array("q")
        self.ended = False
        self._segments = segments
        self._slot_sites, self._slot_forms = array("I"), array("I")
        self._layouts: list[array[int]] = []  # each a flat list of (first slot, count)
        self._bytes = 0

    def add(self, compressed: bytes | memoryview) -> None:
        """Raises ValueError, with the reason, for anything that a writer would not have written."""
        try:
            stream = zlib.decompressobj()
            text = stream.decompress(compressed, limits.CHUNK_BYTES)
            self._bytes += len(text)
            if not stream.eof or self._bytes > limits.DEFINITION_BYTES:
                raise ValueError("its tables are cut short or past the size limit")
            new = msgspec.json.decode(text, type=_Additions)
        except (zlib.error, msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(f"its tables cannot be read ({error})") from None

        self.sites += new.sites
        self.forms += new.forms
        if len(self.sites) > limits.SITES:
            raise ValueError(f"it has more than {limits.SITES:,} sites")
        if any(site.phase not in JUDGED_PHASES + CONTEXT_PHASES for site in new.sites):
            raise ValueError("a site has an unknown phase")
        for form in new.forms:
            if len(form.shape) > limits.DIMENSIONS or not all(0 <= size < 1 << 63 for size in form.shape):
                raise ValueError("a tensor has an impossible shape")
        for site_number, form_number in new.slots:
            if not (0 <= site_number < len(self.sites) and 0 <= form_number < len(self.forms)):
                raise ValueError("it refers to an undefined site")
            self._slot_sites.append(site_number)
            self._slot_forms.append(form_number)
        for runs in new.layouts:
            size = sum(length for _, length in runs)
            defined = all(0 <= first < first + length <= len(self._slot_sites) for first, length in runs)
            if size > limits.BLOCK_SITES or not defined:
                raise ValueError("it has an impossible layout")
            self._layouts.append(array("I", [number for run in runs for number in run]))
            self.layout_sizes.append(size)
        self._segments += new.segments
        self.notes += new.notes
        self.ended = new.end

    def layout(self, number: int) -> list[tuple[Site, Form]]:
        runs = self._layouts[number]
        return [
            (self.sites[self._slot_sites[slot]], self.forms[self._slot_forms[slot]])
            for first, length in zip(runs[::2], runs[1::2], strict=True)
            for slot in range(first, first + length)
        ]

"""The tables that a trace's rows refer to."""

from __future__ import annotations

import zlib
from array import array
from itertools import chain

import msgspec

from reprotrack.schema import limits
from reprotrack.schema.run import Note
from reprotrack.schema.segments import Segment
from reprotrack.schema.sites import PHASES, WEIGHABLE_LOSSES, Form, Site
from reprotrack.schema.sketch_block import is_single_loss

_OF_A_CALL = ("input", "argument", "forward")


class _Additions(msgspec.Struct):
    """What one chunk adds to each table."""

    sites: list[Site] = []
    forms: list[Form] = []
    slots: list[tuple[int, int]] = []  # the numbers of a site and a form
    layouts: list[list[tuple[int, int]]] = []  # ranges of slots: the first, and how many
    blocks: list[tuple[int, int]] = []  # the number of a layout, and the words in a block of its sketches
    segments: list[Segment] = []
    notes: list[Note] = []
    end: bool = False


class Definitions:
    """Grows chunk by chunk. Every number in it was checked to refer to something, so look-ups cannot fail."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.segments: list[Segment] = []
        self.notes: list[Note] = []
        self.layout_sizes = array("q")
        self.block_sizes = array("q")  # of each layout, in words
        self.loss_counts = array("q")  # of each layout: its single losses
        self.ended = False
        self.has_renamed_sites = False  # then the steps' hashes are of other names than these
        self._with_weights: set[str] = set()  # the numbered losses that have some
        self._forms: list[Form] = []
        # Flat arrays, since a run with ever-new shapes defines millions of slots.
        self._slot_sites = array("I")
        self._slot_forms = array("I")
        self._losses_before = array("I", [0])  # the single losses before each slot, and then in all
        self._layouts: list[array[int]] = []  # first slot, count, first slot, count...
        self._bytes = 0

    def add(self, compressed: memoryview) -> None:
        """Raises ValueError, with the reason, for anything that a writer would not have written."""
        new = self._decode(compressed)
        self._add_sites(new.sites)
        self._add_forms(new.forms)
        self._add_slots(new.slots)
        for ranges in new.layouts:
            self._add_layout(ranges)
        for layout, words in new.blocks:
            if not (0 <= layout < len(self.block_sizes) and 0 < words <= limits.CHUNK_BYTES):
                raise ValueError("it has an impossible block of sketches")
            self.block_sizes[layout] = words
        self.segments += new.segments
        self.notes += new.notes
        self.ended = new.end

    def layout(self, number: int) -> list[tuple[Site, Form]]:
        """What each digest of a row with this layout is of."""
        ranges = self._layouts[number]
        return [
            (self.sites[self._slot_sites[slot]], self._forms[self._slot_forms[slot]])
            for first, length in zip(ranges[::2], ranges[1::2], strict=True)
            for slot in range(first, first + length)
        ]

    def _decode(self, compressed: memoryview) -> _Additions:
        try:
            stream = zlib.decompressobj()
            text = stream.decompress(compressed, limits.CHUNK_BYTES)
            self._bytes += len(text)
            if not stream.eof or self._bytes > limits.DEFINITION_BYTES:
                raise ValueError("its tables are cut short or past the size limit")
            return msgspec.json.decode(text, type=_Additions)
        except (zlib.error, msgspec.MsgspecError, RecursionError) as error:
            raise ValueError(f"its tables cannot be read ({error})") from None

    def _add_sites(self, sites: list[Site]) -> None:
        if len(self.sites) + len(sites) > limits.SITES:
            raise ValueError(f"it has more than {limits.SITES:,} sites")
        if any(site.phase not in PHASES for site in sites):
            raise ValueError("a site has an unknown phase")
        self.sites += [self._without_number(site) if "Loss#" in site.name else site for site in sites]

    def _without_number(self, site: Site) -> Site:
        """A trace may give each loss module a number of its own. Only one that has weights keeps it."""
        module, dot, _ = site.name.partition(".")
        kind, _, _ = module.partition("#")
        if site.phase == "init":
            self._with_weights.add(module)
        if dot or kind not in WEIGHABLE_LOSSES or module in self._with_weights or site.phase not in _OF_A_CALL:
            return site
        self.has_renamed_sites = True
        return site._replace(name=kind)

    def _add_forms(self, forms: list[Form]) -> None:
        for form in forms:
            if len(form.shape) > limits.DIMENSIONS or not all(0 <= size < 1 << 63 for size in form.shape):
                raise ValueError("a tensor has an impossible shape")
        self._forms += forms

    def _add_slots(self, slots: list[tuple[int, int]]) -> None:
        for site, form in slots:
            if not (0 <= site < len(self.sites) and 0 <= form < len(self._forms)):
                raise ValueError("it refers to an undefined site")
            self._slot_sites.append(site)
            self._slot_forms.append(form)
            self._losses_before.append(self._losses_before[-1] + is_single_loss(self.sites[site], self._forms[form]))

    def _add_layout(self, ranges: list[tuple[int, int]]) -> None:
        size = sum(length for _, length in ranges)
        defined = all(0 <= first < first + length <= len(self._slot_sites) for first, length in ranges)
        if size > limits.BLOCK_SITES or not defined:
            raise ValueError("it has an impossible layout")
        self._layouts.append(array("I", chain.from_iterable(ranges)))
        self.layout_sizes.append(size)
        self.block_sizes.append(0)
        before = self._losses_before
        self.loss_counts.append(sum(before[first + length] - before[first] for first, length in ranges))

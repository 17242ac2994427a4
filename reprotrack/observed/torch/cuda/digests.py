"""Launches digest.cu for batches of tensors, and collects the results without waiting for the GPU."""

from __future__ import annotations

import struct
import sys
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, List

from xxhash import xxh3_64_intdigest

from reprotrack.observed.torch.compat import current_stream_getter
from reprotrack.observed.torch.cuda.driver import Kernel, gpu_context
from reprotrack.observed.torch.cuda.interleaved import DECLARED_SHARED
from reprotrack.observed.torch.cuda.pages import PAGE_BYTES, PAGES, PinnedPage, zeroed_page
from reprotrack.observed.torch.cuda.tables import TABLE_SIZES, DigestJob, tables
from reprotrack.schema.sketch_block import PROJECTIONS, SKETCH_BYTES

# Three items for each tensor: its plan, its strides or None if it is contiguous, and whether to keep it.
Requests = List[Any]

# A ticket says where a batch's results will appear: ~(page number << 40 | offset).
# It is negative, and so unlike any digest.
_PAGE_SHIFT = 40

_CACHED_TENSORS = 20_000  # past this the cache of batches starts over
_FEW_WORDS = 200  # are quicker to check without numpy


def _aligned(size: int) -> int:
    return (size + 15) // 16 * 16


class Batch:
    """Tensors that are digested together, with all that can be worked out before their addresses are known.

    Its results take one stretch of a page: every leaf's hash, every thread block's part of a sketch, the kept
    elements and the kernels' relay. They write there, so it is done once no word of the first two is zero.
    """

    def __init__(self, launcher: DigestLauncher, requests: Requests, sketch: bool) -> None:
        self._reserve = launcher.reserve
        self.plans = plans = requests[::3]
        self.keeps = requests[2::3]
        self.sketches = sketch
        kept_sizes = [plan.keep_size if keep else 0 for plan, keep in zip(plans, self.keeps)]
        self.kept_bytes = sum(kept_sizes)
        *first_hashes, hashes = 0, *accumulate(plan.leaves for plan in plans)
        *kept_starts, kept_end = 0, *accumulate(map(_aligned, kept_sizes))
        jobs = [
            DigestJob(number, plan, strides, first_hash, kept_at if keep else None, sketch and plan.sketched)
            for number, (plan, strides, keep, first_hash, kept_at) in enumerate(
                zip(plans, requests[1::3], self.keeps, first_hashes, kept_starts)
            )
        ]

        self._launches = []
        self._first_parts = array("q")  # of each tensor, in the order of the launches
        order: list[int] = []
        parts = 0
        relay_end = kept_end
        for table in tables(jobs, launcher.gpu_size):
            packer = struct.Struct(f"<{4 + len(table.numbers)}Q{len(table.tail)}s")
            parts_at = 8 * hashes + parts * SKETCH_BYTES
            self._launches.append((launcher.kernels[table.kernel], packer, table, parts_at, relay_end))
            relay_end += table.relay_bytes
            self._first_parts.extend(parts + first for first in table.first_blocks)
            order += table.numbers
            parts += table.blocks
        self._places = array("q", sorted(range(len(order)), key=order.__getitem__))  # of each tensor in that order
        self._hashes = hashes
        self._parts = parts if any(job.sketch for job in jobs) else 0
        self._words = hashes + self._parts * (PROJECTIONS + 1)
        self._kept_at = _aligned(8 * self._words)
        self.size = self._kept_at + relay_end

        self._seeds = [plan.seed for plan in plans]
        self._leaf_hashes = struct.Struct("".join(f"{8 * plan.leaves}s" for plan in plans))
        self._kept = struct.Struct("".join(f"{size}s{_aligned(size) - size}x" for size in kept_sizes))
        self._entries: list[Any] = [item for plan in plans for item in (plan, -1, None, None)]

    def launch(self, addresses: Sequence[int]) -> list[Any]:
        """Returns the tensors' entries. The first has a ticket for its digest, and this batch for its kept bytes."""
        page, offset, stream = self._reserve(self.size)
        start = page.address + offset
        kept = start + self._kept_at
        for kernel, packer, table, parts_at, relay_at in self._launches:
            results = start, self._parts and start + parts_at, kept, kept + relay_at
            packer.pack_into(kernel.argument, 0, *results, *map(addresses.__getitem__, table.numbers), table.tail)
            kernel.launch(stream, table.blocks, 1, table.shared_bytes)
        entries = self._entries.copy()
        entries[1:3] = ~(page.number << _PAGE_SHIFT | offset), self
        return entries

    def collect(self, entries: list[Any], first: int) -> bool:
        """Fills in what `launch` returned, from index `first` on. False while the GPU is not there yet.

        It makes no CUDA call, and no call of Python's for each tensor.
        """
        number, offset = divmod(~entries[first + 1], 1 << _PAGE_SHIFT)
        page = PAGES[number]
        if not self._is_done(page, offset):
            return False
        end = first + len(self._entries)
        if self._parts:
            entries[first + 3] = self._sketches(page, offset + 8 * self._hashes)
        entries[first + 2] = None
        if self.kept_bytes:
            kept = self._kept.unpack_from(page.memory, offset + self._kept_at)
            entries[first + 2 : end : 4] = [content or None for content in kept]
        leaves = self._leaf_hashes.unpack_from(page.memory, offset)
        entries[first + 1 : end : 4] = map(xxh3_64_intdigest, leaves, self._seeds)
        page.mark_read(offset)
        return True

    def _is_done(self, page: PinnedPage, offset: int) -> bool:
        if self._parts and self._words > _FEW_WORDS:
            numpy = sys.modules["numpy"]  # a sketch is asked for only once it is loaded
            return bool(numpy.count_nonzero(numpy.frombuffer(page.memory, "u8", self._words, offset)) == self._words)
        return all(memoryview(page.memory[offset : offset + 8 * self._words]).cast("Q"))

    def _sketches(self, page: PinnedPage, offset: int) -> bytearray:
        """Of all tensors, joined. Parts are added in their order, so the sum is the same in every run."""
        if self._parts == 1:
            return bytearray(page.memory[offset : offset + SKETCH_BYTES])
        numpy = sys.modules["numpy"]
        parts = numpy.ndarray((self._parts, PROJECTIONS + 1), "f8", page.memory, offset)
        with numpy.errstate(all="ignore"):
            return bytearray(numpy.add.reduceat(parts, self._first_parts).take(self._places, 0))


class DigestLauncher:
    """Digests tensors on one GPU, for one thread at a time, on torch's current stream."""

    def __init__(self, torch: Any, index: int) -> None:
        self._index = index
        self.kernels = {name: Kernel(index, "digest", name) for name in TABLE_SIZES}
        self.gpu_size = gpu_context(index).size
        self.kernels["digest_interleaved"].allow_shared(self.gpu_size.shared_limit - DECLARED_SHARED)
        self._stream = current_stream_getter(torch)
        self._batches: dict[tuple[object, ...], Batch] = {}
        self._cached_tensors = 0
        self._page = zeroed_page(index, PAGE_BYTES)

    def __del__(self) -> None:
        if hasattr(self, "_page"):  # the constructor may have failed
            self._page.retire()

    def batch(self, requests: Requests, sketch: bool) -> Batch:
        """For plans that are likely to come again."""
        key = (sketch, *requests)
        batch = self._batches.get(key)
        if batch is None:
            if self._cached_tensors > _CACHED_TENSORS:
                self._batches.clear()
                self._cached_tensors = 0
            batch = self._batches[key] = Batch(self, requests, sketch)
            self._cached_tensors += len(batch.plans)
        return batch

    def reserve(self, size: int) -> tuple[PinnedPage, int, int]:
        """A page, the offset of that many zeros in it, and the stream."""
        page = self._page
        if page.used + size > page.size:
            full = page
            self._page = page = zeroed_page(self._index, size)
            full.retire()
        return page, page.take(size), self._stream(self._index)

    def synchronize(self) -> None:
        gpu_context(self._index).synchronize()

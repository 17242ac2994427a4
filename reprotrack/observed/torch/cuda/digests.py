"""Batches tensors into launches of digest.cu, and collects the results without waiting for the GPU."""

from __future__ import annotations

import ctypes
import itertools
import struct
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from reprotrack.observed.torch.compat import current_stream_getter
from reprotrack.observed.torch.cuda.driver import Kernel, gpu_context
from reprotrack.observed.torch.taps import DigestPlan

if TYPE_CHECKING:
    from torch import Tensor

# These are as in digest.cu.
_JOB = struct.Struct("<QQQIIII")
_COUNT = struct.Struct("<Q")
_FEW = 4  # jobs in a launch of digest_few
_MANY = 100
_DIMENSIONS = 16
_GEOMETRY = struct.Struct(f"<{1 + 2 * _DIMENSIONS}Q")

_PAGE_BYTES = 4 << 20
_UNWRITTEN = bytes(8)


class PinnedPage:
    """Pinned host memory that kernels write to. The launching thread counts `issued`, the reading one `read`."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self.memory: Any = (ctypes.c_char * size).from_address(address)
        self.used = 0  # bytes
        self.issued = 0  # jobs
        self.read = 0
        self.number = next(_page_numbers)
        _pages[self.number] = self


# Where a job's results will appear, and whether elements are kept: ~(page number << 48 | offset | keep). An offset is
# even, which leaves the lowest bit free. The inversion makes it negative, and so unlike any digest.
Ticket = int
_PAGE_SHIFT = 48
_OFFSET_MASK = (1 << _PAGE_SHIFT) - 2

# Pinned memory is slow to get, and freeing it waits for the GPU, so pages outlive their users.
_pages: dict[int, PinnedPage] = {}
_page_numbers = itertools.count()
_spare_pages: list[PinnedPage] = []


def collect(plan: DigestPlan, ticket: Ticket) -> tuple[int, bytes | None] | None:
    """A job's digest and kept bytes, once; None while the GPU is not there yet. Makes no CUDA call."""
    fields = ~ticket
    page = _pages[fields >> _PAGE_SHIFT]
    offset = fields & _OFFSET_MASK
    keep = fields & 1
    leaves = page.memory[offset : offset + 8 * plan.leaves]
    if _UNWRITTEN in leaves:
        return None
    start = offset + plan.aligned_leaves_size
    kept = page.memory[start : start + plan.keep_size] if keep else None
    page.read += 1
    return xxh3_64_intdigest(leaves, plan.seed), kept


def _geometry(tensor: Tensor, itemsize: int) -> list[tuple[int, int]]:
    """(size, stride in bytes) from the innermost dimension out, with neighbours merged where they can be."""
    dimensions = [(2, 8)] if itemsize == 16 else []  # the kernel reads at most 8 bytes at a time
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if dimensions:
            inner_size, inner_stride = dimensions[-1]
            if inner_size * inner_stride == stride * itemsize:
                dimensions[-1] = inner_size * size, inner_stride
                continue
        if size > 1:
            dimensions.append((size, stride * itemsize))
    return dimensions or [(1, itemsize)]


class DigestLauncher:
    """Digests tensors on one GPU, for one thread at a time. Jobs run on torch's current stream.

    Each job gets a zeroed stretch of a pinned page, and a ticket that points to it. The kernel writes there, so a job
    is done once none of its hashes is zero. A page is used again only when every job on it has been collected.
    """

    def __init__(self, torch: Any, index: int) -> None:
        self._index = index
        self._stream = current_stream_getter(torch)
        self._few = Kernel(index, "digest", "digest_few")
        self._many = Kernel(index, "digest", "digest_many")
        self._strided = {size: Kernel(index, "digest", f"digest_strided_{size}") for size in (1, 2, 4, 8)}
        self._jobs: list[bytes] = []
        self._leaves = 0
        self._page = self._fresh_page(_PAGE_BYTES)

    def __del__(self) -> None:
        if hasattr(self, "_page"):  # the constructor may have failed
            _spare_pages.append(self._page)

    def add(self, plan: DigestPlan, address: int, keep: bool) -> Ticket:
        """Queues a contiguous tensor. It must stay alive and unchanged until `launch`."""
        if len(self._jobs) == _MANY:
            self.launch()
        ticket, job = self._job(plan, address, keep, self._leaves)
        self._jobs.append(job)
        self._leaves += plan.leaves
        return ticket

    def launch(self) -> None:
        jobs = self._jobs
        if not jobs:
            return
        leaves = self._leaves
        self._jobs = []
        self._leaves = 0
        kernel = self._few if len(jobs) <= _FEW else self._many
        kernel.argument.raw = _COUNT.pack(len(jobs)) + b"".join(jobs)
        kernel.launch(self._stream(self._index), leaves)

    def launch_strided(self, plan: DigestPlan, tensor: Tensor, keep: bool) -> Ticket:
        """Reads a tensor of any strides in place, so it costs no GPU memory."""
        dimensions = _geometry(tensor, plan.itemsize)
        if len(dimensions) > _DIMENSIONS:
            return self.launch_strided(plan, tensor.detach().contiguous(), keep)
        unused = [(0, 0)] * (_DIMENSIONS - len(dimensions))
        sizes, strides = zip(*dimensions, *unused, strict=True)
        ticket, job = self._job(plan, tensor.data_ptr(), keep, 0)
        kernel = self._strided[min(plan.itemsize, 8)]
        kernel.argument.raw = job + _GEOMETRY.pack(len(dimensions), *sizes, *strides)
        kernel.launch(self._stream(self._index), plan.leaves)
        return ticket

    def synchronize(self) -> None:
        gpu_context(self._index).synchronize()

    def _job(self, plan: DigestPlan, address: int, keep: bool, first_leaf: int) -> tuple[Ticket, bytes]:
        size = plan.aligned_leaves_size
        count = 0
        if keep:
            size += plan.aligned_keep_size
            count = plan.keep_count
        page = self._page
        if page.used + size > page.size:
            full = page
            self._page = page = self._fresh_page(size)
            _spare_pages.append(full)
        offset = page.used
        page.used = offset + size
        page.issued += 1
        job = _JOB.pack(address, plan.size, page.address + offset, first_leaf, plan.itemsize, count, plan.keep_stride)
        return ~(page.number << _PAGE_SHIFT | offset | keep), job

    def _fresh_page(self, size: int) -> PinnedPage:
        """A zeroed page of at least that many bytes."""
        page = _take_spare_page(size)
        if page is None:
            size = max(_PAGE_BYTES, 1 << size.bit_length())
            page = PinnedPage(gpu_context(self._index).pinned(size), size)
            page.used = size
        ctypes.memset(page.address, 0, page.used)
        page.used = 0
        return page


def _take_spare_page(size: int) -> PinnedPage | None:
    for page in list(_spare_pages):
        if page.read == page.issued and page.size >= size:
            try:
                _spare_pages.remove(page)
            except ValueError:  # another thread took it
                continue
            return page
    return None

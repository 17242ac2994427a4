"""Batches tensors into launches of digest.cu, and collects the results without waiting for the GPU."""

from __future__ import annotations

import ctypes
import itertools
import struct
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from reprotrack.observed.torch.cuda.driver import Kernel, device
from reprotrack.observed.torch.taps import DigestPlan

if TYPE_CHECKING:
    from torch import Tensor

_JOB = struct.Struct("<QQQIIII")
_COUNT = struct.Struct("<Q")
_FEW, _MANY, _DIMENSIONS = 4, 100, 16  # as in digest.cu
_GEOMETRY = struct.Struct(f"<{1 + 2 * _DIMENSIONS}Q")
_PAGE = 4 << 20
_UNWRITTEN = bytes(8)


class Page:
    """Pinned host memory that kernels write to. The launching thread counts `issued`, the reading one `read`."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.memory: Any = (ctypes.c_char * size).from_address(address)
        self.used = self.issued = self.read = 0
        self.number = next(_page_numbers)
        _pages[self.number] = self


# Where a job's results will appear, and whether elements are kept: ~(page number << 48 | offset | keep).
Ticket = int

# Pinned memory is slow to get, and freeing it waits for the GPU, so pages outlive their users.
_pages: dict[int, Page] = {}
_page_numbers = itertools.count()
_spare_pages: list[Page] = []


def collect(recipe: DigestPlan, ticket: Ticket) -> tuple[int, bytes | None] | None:
    """A job's digest and kept bytes, once; None while the GPU is not there yet. Makes no CUDA call."""
    page, offset, keep = _pages[~ticket >> 48], ~ticket & (1 << 48) - 2, ~ticket & 1
    leaves = page.memory[offset : offset + 8 * recipe.leaves]
    if _UNWRITTEN in leaves:
        return None
    start = offset + recipe.leaves_size
    kept = page.memory[start : start + recipe.keep_size] if keep else None
    page.read += 1
    return xxh3_64_intdigest(leaves, recipe.seed), kept


def _geometry(tensor: Tensor, itemsize: int) -> list[tuple[int, int]]:
    """(size, stride in bytes) from the innermost dimension out, with neighbours merged where they can be."""
    dimensions = [(2, 8)] if itemsize == 16 else []
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if dimensions and dimensions[-1][0] * dimensions[-1][1] == stride * itemsize:
            dimensions[-1] = dimensions[-1][0] * size, dimensions[-1][1]
        elif size > 1:
            dimensions.append((size, stride * itemsize))
    return dimensions or [(1, itemsize)]


class Launcher:
    """For one GPU and one thread at a time. Jobs run on torch's current stream."""

    def __init__(self, torch: Any, index: int) -> None:
        self._index = index
        self._stream = torch._C._cuda_getCurrentRawStream
        self._few, self._many = (Kernel(index, "digest", name) for name in ("digest_few", "digest_many"))
        self._strided = {size: Kernel(index, "digest", f"digest_strided_{size}") for size in (1, 2, 4, 8)}
        self._jobs: list[bytes] = []
        self._leaves = 0
        self._page = self._fresh_page(_PAGE)

    def __del__(self) -> None:
        if page := getattr(self, "_page", None):
            _spare_pages.append(page)

    def add(self, recipe: DigestPlan, address: int, keep: bool) -> Ticket:
        """Queues a contiguous tensor. It must stay alive and unchanged until `launch`."""
        if len(self._jobs) == _MANY:
            self.launch()
        ticket, job = self._job(recipe, address, keep, self._leaves)
        self._jobs.append(job)
        self._leaves += recipe.leaves
        return ticket

    def launch(self) -> None:
        if jobs := self._jobs:
            kernel = self._few if len(jobs) <= _FEW else self._many
            kernel.argument.raw = _COUNT.pack(len(jobs)) + b"".join(jobs)
            leaves, self._leaves, self._jobs = self._leaves, 0, []
            kernel.launch(self._stream(self._index), leaves)

    def launch_strided(self, recipe: DigestPlan, tensor: Tensor, keep: bool) -> Ticket:
        """Reads a tensor of any strides in place, so it costs no GPU memory."""
        dimensions = _geometry(tensor, recipe.itemsize)
        if len(dimensions) > _DIMENSIONS:
            return self.launch_strided(recipe, tensor.detach().contiguous(), keep)
        sizes, strides = zip(*dimensions, *[(0, 0)] * (_DIMENSIONS - len(dimensions)), strict=True)
        ticket, job = self._job(recipe, tensor.data_ptr(), keep, 0)
        kernel = self._strided[min(recipe.itemsize, 8)]
        kernel.argument.raw = job + _GEOMETRY.pack(len(dimensions), *sizes, *strides)
        kernel.launch(self._stream(self._index), recipe.leaves)
        return ticket

    def synchronize(self) -> None:
        device(self._index).synchronize()

    def _job(self, recipe: DigestPlan, address: int, keep: bool, first_leaf: int) -> tuple[Ticket, bytes]:
        size = recipe.leaves_size + (recipe.keep_size + 15 & -16) if keep else recipe.leaves_size
        page = self._page
        if page.used + size > page.size:
            full, page = page, self._fresh_page(size)
            self._page = page
            _spare_pages.append(full)
        offset = page.used
        page.used = offset + size
        page.issued += 1
        count = recipe.keep_count if keep else 0
        job = _JOB.pack(
            address, recipe.size, page.address + offset, first_leaf, recipe.itemsize, count, recipe.keep_stride
        )
        return ~(page.number << 48 | offset | keep), job

    def _fresh_page(self, size: int) -> Page:
        for page in list(_spare_pages):
            if page.read == page.issued and page.size >= size:
                try:
                    _spare_pages.remove(page)
                except ValueError:  # another thread took it
                    continue
                break
        else:
            size = max(_PAGE, 1 << size.bit_length())
            page = Page(device(self._index).pinned(size), size)
            page.used = size
        ctypes.memset(page.address, 0, page.used)
        page.used = 0
        return page

"""Shares tensors out among launches of digest.cu and their thread blocks, and writes the tables of their jobs."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reprotrack.numerics.dtypes import DTYPES
from reprotrack.observed.torch.cuda.driver import GpuSize
from reprotrack.observed.torch.cuda.interleaved import RELAY, STAGE, plane_launch
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.schema.sketch_block import REAL_DTYPES

# These are as in digest.cu and its headers.
MOST_DIMENSIONS = 8
_JOB = struct.Struct("<Q5IBBH")
_GEOMETRY = struct.Struct(f"<{3 + 2 * MOST_DIMENSIONS}Q")
TABLE_SIZES = {"digest_few": 4, "digest_many": 101, "digest_runs": 21, "digest_strided": 21, "digest_interleaved": 1}
# The Kind of each dtype's real components.
_KINDS = {
    name: 1 + [DTYPES[real] for real in REAL_DTYPES].index(dtype._replace(components=1))
    for name, dtype in DTYPES.items()
}
_RESIDENT = 4  # thread blocks on a multiprocessor
_LONGEST_SPAN = 32


class DigestJob(NamedTuple):
    """One tensor, and where its results go."""

    number: int  # in its batch
    plan: DigestPlan
    strides: tuple[int, ...] | None  # None if it is contiguous
    first_hash: int
    kept_at: int | None
    sketch: bool


class Table(NamedTuple):
    """One launch. Its argument is four addresses for results, those of the tensors, and `tail`."""

    kernel: str
    numbers: list[int]  # of its jobs
    first_blocks: list[int]
    blocks: int
    shared_bytes: int
    relay_bytes: int
    tail: bytes


def tables(jobs: Sequence[DigestJob], gpu: GpuSize) -> Iterator[Table]:
    contiguous = [job for job in jobs if job.strides is None]
    are_few = len(contiguous) <= TABLE_SIZES["digest_few"]
    yield from _split("digest_few" if are_few else "digest_many", contiguous, gpu)
    others: dict[str, list[DigestJob]] = {"digest_runs": [], "digest_strided": []}
    for job in jobs:
        if job.strides is None:
            continue
        dimensions = _geometry(job)
        if launch := plane_launch(job.plan, dimensions, gpu):
            table = _table("digest_interleaved", [job], launch.bundle // 4)
            yield table._replace(
                blocks=launch.blocks, shared_bytes=launch.shared_bytes, relay_bytes=launch.blocks * RELAY
            )
        else:
            run, _ = dimensions[0]
            others["digest_runs" if run >= STAGE else "digest_strided"].append(job)
    for kernel, its_jobs in others.items():
        yield from _split(kernel, its_jobs, gpu)


def _ceil(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _split(kernel: str, jobs: list[DigestJob], gpu: GpuSize) -> Iterator[Table]:
    """The largest go first, so that they share a launch and small ones fill the gaps at its end.

    Every thread block sends a part of the sketch to the host, so there should be few of them. The GPU is busy to the
    end if they make whole waves.
    """
    wave = _RESIDENT * gpu.multiprocessors
    jobs = sorted(jobs, key=lambda job: -job.plan.leaves)
    for start in range(0, len(jobs), TABLE_SIZES[kernel]):
        some = jobs[start : start + TABLE_SIZES[kernel]]
        leaves = sum(job.plan.leaves for job in some)
        waves = _ceil(leaves, wave * _LONGEST_SPAN)
        yield _table(kernel, some, _ceil(leaves, wave * waves))


def _table(kernel: str, jobs: list[DigestJob], span: int) -> Table:
    """`span` is as in jobs.cuh."""
    first_blocks = []
    packed = []
    blocks = 0
    for job in jobs:
        plan = job.plan
        keeping = (0, 0, 1) if job.kept_at is None else (job.kept_at // 16, plan.keep_count, plan.keep_stride)
        kind = _KINDS[plan.form.dtype] if job.sketch else 0
        fields = _JOB.pack(plan.size, blocks, job.first_hash, *keeping, kind, span, plan.itemsize)
        packed.append(fields if job.strides is None else fields + _packed_geometry(_geometry(job)))
        first_blocks.append(blocks)
        blocks += _ceil(plan.leaves, span)
    unused = TABLE_SIZES[kernel] - len(jobs)
    tail = b"".join((bytes(8 * unused), *packed, bytes(len(packed[0]) * unused), len(jobs).to_bytes(8, "little")))
    return Table(kernel, [job.number for job in jobs], first_blocks, blocks, 0, 0, tail)


def _geometry(job: DigestJob) -> list[tuple[int, int]]:
    """(size, stride in bytes) from the innermost dimension out, with neighbours merged where they can be.

    The first is a run of bytes: those of one element, or of several that lie in a row.
    """
    itemsize = job.plan.itemsize
    dimensions = [(itemsize, 1)]
    for size, stride in zip(reversed(job.plan.shape), reversed(job.strides or ())):
        inner_size, inner_stride = dimensions[-1]
        if inner_size * inner_stride == stride * itemsize:
            dimensions[-1] = inner_size * size, inner_stride
        elif size > 1:
            dimensions.append((size, stride * itemsize))
    return dimensions


def _packed_geometry(dimensions: list[tuple[int, int]]) -> bytes:
    sizes, strides = zip(*dimensions, *[(1, 0)] * (1 + MOST_DIMENSIONS - len(dimensions)))
    return _GEOMETRY.pack(len(dimensions), *sizes, *strides)

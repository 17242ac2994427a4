"""Shares tensors out among launches of digest.cu and their thread blocks, and writes the tables of their jobs."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reprotrack.numerics.digest import BLOCK, LEAF
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.sketch import COLUMNS
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.schema.sketch_block import LOSS_DTYPES, REAL_DTYPES

# These are as in digest.cu and its headers.
MOST_DIMENSIONS = 8
_JOB = struct.Struct("<Q5IBBH")
_GEOMETRY = struct.Struct(f"<{3 + 2 * MOST_DIMENSIONS}Q")
TABLE_SIZES = {"digest_few": 4, "digest_many": 101, "digest_runs": 21, "digest_strided": 21, "digest_interleaved": 1}
DECLARED_SHARED = 8 << 10  # bytes that digest_interleaved takes beside what its launch gives it
_GROUP = 32  # planes
_TILES = 2 * _GROUP * BLOCK
_TURN = 4 * COLUMNS
_SUMS = 64  # bytes a block
_RELAY = 128  # bytes a thread block
_MOST_PLANE_BYTES = 28 * LEAF  # of a thread block
_VECTOR = 16  # bytes
_SECTOR = 32  # bytes that a GPU reads at least
# The Kind of each dtype's real components.
_KINDS = {
    name: 1 + [DTYPES[real] for real in REAL_DTYPES].index(dtype._replace(components=1))
    for name, dtype in DTYPES.items()
}

# Every thread block sends a part of the sketch to the host, so there should be few of them. A large GPU runs this many
# at once, and is busy to the end if their number is a multiple of it.
_WAVE = 528
_LONGEST_SPAN = 32
_LEAVES_A_TURN = 7  # that digest_strided reads of interleaved planes while digest_interleaved takes one turn
_STAGE = 16 * BLOCK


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


def tables(jobs: Sequence[DigestJob], shared_limit: int) -> Iterator[Table]:
    """`shared_limit` is how many bytes of shared memory a thread block can have."""
    contiguous = [job for job in jobs if job.strides is None]
    yield from _split("digest_few" if len(contiguous) <= TABLE_SIZES["digest_few"] else "digest_many", contiguous)
    others: dict[str, list[DigestJob]] = {"digest_runs": [], "digest_strided": []}
    for job in jobs:
        if job.strides is None:
            continue
        if span := _interleaved_span(job, shared_limit):
            plane_bytes = _plane_bytes(job)
            blocks = _ceil(job.plan.size, span * plane_bytes)
            table = _table("digest_interleaved", [job], span // 4)
            yield table._replace(blocks=blocks, shared_bytes=_shared(span * plane_bytes), relay_bytes=blocks * _RELAY)
        else:
            run, _ = _geometry(job)[0]
            others["digest_runs" if run >= _STAGE else "digest_strided"].append(job)
    for kernel, its_jobs in others.items():
        yield from _split(kernel, its_jobs)


def _ceil(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _split(kernel: str, jobs: list[DigestJob]) -> Iterator[Table]:
    """The largest go first, so that they share a launch and small ones fill the gaps at its end."""
    jobs = sorted(jobs, key=lambda job: -job.plan.leaves)
    for start in range(0, len(jobs), TABLE_SIZES[kernel]):
        some = jobs[start : start + TABLE_SIZES[kernel]]
        leaves = sum(job.plan.leaves for job in some)
        waves = _ceil(leaves, _WAVE * _LONGEST_SPAN)
        yield _table(kernel, some, _ceil(leaves, _WAVE * waves))


def _table(kernel: str, jobs: list[DigestJob], span: int) -> Table:
    """A thread block takes `span` leaves."""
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


def _plane_bytes(job: DigestJob) -> int:
    """0 unless the tensor consists of interleaved planes that digest_interleaved can read."""
    plan = job.plan
    dimensions = _geometry(job)
    if plan.form.dtype not in LOSS_DTYPES or plan.itemsize > 4 or len(dimensions) not in (3, 4):
        return 0
    (run, _), (plane, stride), (_, between_planes) = dimensions[:3]
    are_interleaved = run == between_planes == plan.itemsize and _SECTOR <= stride < 1 << 32
    return plane * run if are_interleaved and plane * run >= _VECTOR else 0


def _shared(size: int) -> int:
    """What a launch gives a thread block whose planes have so many bytes. They may begin anywhere in a leaf."""
    return _TILES + ((LEAF + size) // BLOCK + 2) * _SUMS


def _interleaved_span(job: DigestJob, shared_limit: int) -> int:
    """How many planes a thread block takes. 0 unless digest_interleaved is the quicker way."""
    plane_bytes = _plane_bytes(job)
    if not plane_bytes:
        return 0

    def resident(span: int) -> int:
        size = span * plane_bytes
        return min(2, shared_limit // (_shared(size) + DECLARED_SHARED)) if size <= _MOST_PLANE_BYTES else 0

    def turns(span: int) -> float:
        """Of the whole launch. A group takes one more to begin, and each relay within a leaf four."""
        of_one = _ceil(span, _GROUP) * (_ceil(plane_bytes, _TURN) + 1) + 4 * _ceil(LEAF, span * plane_bytes)
        return of_one * _ceil(job.plan.size, span * plane_bytes * resident(span) * _WAVE // 4)

    spans = [
        span for span in (768, 384, 192, 96, 64, 32, 16, 8, 4) if span * job.plan.itemsize >= _VECTOR and resident(span)
    ]
    span = min(spans, key=turns, default=0)
    # Where a stage holds several planes, digest_strided reads more, at a cost for each value.
    leaves_a_turn = _LEAVES_A_TURN * (job.plan.itemsize if 4 * plane_bytes <= _STAGE else 1)
    return span if span and turns(span) * leaves_a_turn <= job.plan.leaves else 0

"""The digest of a tensor, and its reference implementation.

The bytes, in row-major order, are cut into 64 KiB leaves; the last is zero-padded to a multiple of 1,024. Each leaf is
hashed with XXH3-64. The digest is the XXH3-64 of the leaf hashes (big-endian), seeded with a hash of dtype and shape.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from xxhash import xxh3_64_digest, xxh3_64_intdigest

LEAF = 1 << 16
BLOCK = 1 << 10


def form_seed(dtype: str, shape: Sequence[int]) -> int:
    return xxh3_64_intdigest(f"{dtype}[{','.join(map(str, shape))}]".encode())


def leaf_count(size: int) -> int:
    return (size + LEAF - 1) // LEAF


def padding(size: int) -> bytes:
    """The zeros that follow data of this size."""
    return bytes(-size % BLOCK)


def leaf_hashes(data: bytes | memoryview) -> bytes:
    view = memoryview(data)
    whole = len(view) - len(view) % LEAF
    leaves = [xxh3_64_digest(view[start : start + LEAF]) for start in range(0, whole, LEAF)]
    if whole < len(view):
        leaves.append(xxh3_64_digest(b"".join((view[whole:], padding(len(view))))))
    return b"".join(leaves)


def digest_bytes(data: bytes | memoryview, dtype: str, shape: Sequence[int]) -> int:
    return xxh3_64_intdigest(leaf_hashes(data), form_seed(dtype, shape))


def joint_digest(digests: Sequence[int]) -> int:
    """Of several tensors, in this order."""
    return xxh3_64_intdigest(struct.pack(f"<{len(digests)}Q", *digests))

"""Picks some steps of a long run.

A fixed stride would always meet the same turn of a run that has a period, such as one of two optimizers that alternate.
So a hash picks the step within each stretch, and it picks the same in every run.
"""

from __future__ import annotations

import numpy as np
from xxhash import xxh3_64_intdigest


def one_of_each(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A number from each of these stretches. It depends on that stretch alone."""
    hashes = [xxh3_64_intdigest(start.to_bytes(8, "little")) >> 1 for start in starts.tolist()]
    return starts + np.array(hashes, np.int64) % lengths


def scattered(numbers: range, count: int) -> list[int]:
    """At most `count` of these, about evenly spaced, with the first and the last."""
    if len(numbers) <= count:
        return list(numbers)
    bounds = np.linspace(numbers[1], numbers[-1], max(0, count - 1)).astype(np.int64)
    return [numbers[0], *one_of_each(bounds[:-1], np.maximum(np.diff(bounds), 1)).tolist(), numbers[-1]][:count]

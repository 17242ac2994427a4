"""Checks that the ranks of one run hold the same bits where they should."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from reprotrack.diff.pairing import pair_outlines
from reprotrack.diff.steps import IdentityNumbers, StepReader
from reprotrack.results.comparison import ReplicaMismatch
from reprotrack.schema.record import Record

# Replicas that part stay apart, so a long run is probed at this many steps in all and searched only where one fails.
_PROBES = 8_000
_LEAST_PROBES_A_RANK = 8


def replica_mismatch(record: Record) -> ReplicaMismatch | None:
    """The earliest disagreement between a program's first rank and another."""
    if len(record.traces) < 2:
        return None
    probes = max(_LEAST_PROBES_A_RANK, _PROBES // len(record.traces))
    numbers: IdentityNumbers = {}
    first_ranks: dict[int, StepReader] = {}  # by process
    mismatches = []
    for trace in record.traces.values():
        if not any(site.replicated for site in trace.sites):
            continue
        reader = StepReader(trace, numbers)
        if trace.process not in first_ranks:
            first_ranks[trace.process] = reader
        elif mismatch := _ReplicaPair(first_ranks[trace.process], reader).first_mismatch(probes):
            mismatches.append(mismatch)
    return min(mismatches, key=lambda mismatch: mismatch.at.step, default=None)


class _ReplicaPair:
    def __init__(self, first_rank: StepReader, other_rank: StepReader) -> None:
        self._first_rank = first_rank
        self._other_rank = other_rank
        self._pair_outlines = lru_cache(maxsize=8)(pair_outlines)

    def first_mismatch(self, probes: int) -> ReplicaMismatch | None:
        steps = min(len(self._first_rank), len(self._other_rank))
        probed = set(np.linspace(0, steps - 1, min(steps, probes)).astype(int).tolist())
        if steps >= 2:
            probed.add(steps - 2)  # the last step may be validation alone, with nothing replicated in it
        unchecked = 0
        for probe in sorted(probed):
            if found := self._mismatch_at(probe):
                earlier = map(self._mismatch_at, range(unchecked, probe))
                return next(filter(None, earlier), found)
            unchecked = probe + 1
        return None

    def _mismatch_at(self, number: int) -> ReplicaMismatch | None:
        first = self._first_rank[number]
        other = self._other_rank[number]
        in_first, in_other, *_ = self._pair_outlines(first.outline, other.outline)
        replicated = first.outline.slots["replicated"][in_first] & other.outline.slots["replicated"][in_other]
        mismatches = in_other[replicated & (first.digests[in_first] != other.digests[in_other])]
        if not len(mismatches):
            return None
        return ReplicaMismatch(other.locate(other.entry(mismatches[0])), first.trace.rank)

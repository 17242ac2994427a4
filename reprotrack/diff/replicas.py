"""Checks that the ranks of one run hold the same bits where they should."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from reprotrack.diff.align import match
from reprotrack.diff.steps import Identities, StepReader
from reprotrack.results.comparison import Location, ReplicaMismatch
from reprotrack.schema.record import Record

# Replicas that part stay apart, so a long run is probed at this many steps in all and searched only where one fails.
_PROBES = 8_000


class _Replicas:
    def __init__(self, leader: StepReader, other: StepReader) -> None:
        self._leader, self._other = leader, other
        self._match = lru_cache(maxsize=8)(match)

    def mismatch_at(self, number: int) -> ReplicaMismatch | None:
        a, b = self._leader[number], self._other[number]
        left, right = self._match(a.outline, b.outline)
        shared = a.outline.slots["replicated"][left] & b.outline.slots["replicated"][right]
        for index in right[shared & (a.digests[left] != b.digests[right])][:1]:
            site, call, *_ = b.entry(index)
            at = Location(b.trace.key, number, site.phase, site.name, site.path, call, site.no_grad)
            return ReplicaMismatch(at, a.trace.rank)
        return None

    def first_mismatch(self, probes: int) -> ReplicaMismatch | None:
        steps, checked = min(len(self._leader), len(self._other)), -1
        # The last step may be validation alone, with nothing replicated in it.
        for probe in sorted(
            {*np.linspace(0, steps - 1, min(steps, probes)).astype(int).tolist(), steps - 2} - {-1, -2}
        ):
            if self.mismatch_at(probe):
                return next(filter(None, map(self.mismatch_at, range(checked + 1, probe + 1))))
            checked = probe
        return None


def replica_mismatch(record: Record) -> ReplicaMismatch | None:
    """The earliest disagreement between a program's first rank and another."""
    identities: Identities = {}
    leaders: dict[int, StepReader] = {}
    found = []
    for trace in record.traces.values() if len(record.traces) > 1 else ():
        if any(site.replicated for site in trace.sites):
            reader = StepReader(trace, identities)
            leader = leaders.setdefault(trace.process, reader)
            if leader is not reader:
                found.append(_Replicas(leader, reader).first_mismatch(max(8, _PROBES // len(record.traces))))
    return min(filter(None, found), key=lambda mismatch: mismatch.at.step, default=None)

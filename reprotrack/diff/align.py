"""Pairs the sites of two traces by step, identity and call number."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from reprotrack.diff.steps import Identities, Outline, Step, StepReader
from reprotrack.errors import DamagedRecord
from reprotrack.results.comparison import Location
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Entry
from reprotrack.schema.trace_format import DETAILED, ENDS_STEP


@dataclass(frozen=True, eq=False)
class StepPair:
    """`a` is the baseline's step and `b` the candidate's. Pair n is entry `left[n]` of a and `right[n]` of b."""

    a: Step
    b: Step
    left: np.ndarray  # ascending
    right: np.ndarray
    judged: np.ndarray  # of each pair
    unequal: np.ndarray  # of each pair
    only_a: np.ndarray  # judged entries without a partner
    only_b: np.ndarray

    @cached_property
    def differing(self) -> np.ndarray:
        """The pairs that are divergences."""
        return np.flatnonzero(self.judged & self.unequal)

    @property
    def detailed(self) -> bool:
        return all(step.trace.steps["flags"][step.number] & DETAILED for step in (self.a, self.b))

    def in_phase(self, *phases: str) -> np.ndarray:
        return np.flatnonzero(self.a.outline.in_phase(*phases)[self.left])

    def entries(self, pair: int) -> tuple[Entry, Entry]:
        return self.a.entry(self.left[pair]), self.b.entry(self.right[pair])

    def locate(self, entry: Entry) -> Location:
        site = entry.site
        return Location(self.a.trace.key, self.a.number, site.phase, site.name, site.path, entry.call, site.no_grad)


def match(a: Outline, b: Outline) -> tuple[np.ndarray, np.ndarray]:
    """The indices in each outline of the sites that both have, in a's order."""
    if np.array_equal(a.identities, b.identities):
        return (same := np.arange(len(a))), same
    in_a, in_b = [outline.identities.astype(np.int64) << 32 | outline.calls for outline in (a, b)]
    _, left, right = np.intersect1d(in_a, in_b, assume_unique=True, return_indices=True)
    order = np.argsort(left)
    return left[order], right[order]


def _embedding(short: np.ndarray, long: np.ndarray) -> np.ndarray | None:
    """Where in `long` the values of `short` occur in order, if they all do."""
    values, places, at = long.tolist(), [], 0
    for value in short.tolist():
        try:
            at = values.index(value, at) + 1
        except ValueError:
            return None
        places.append(at - 1)
    return np.array(places)


def _skip_extra_calls(a: Step, b: Step, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repairs call numbers that an extra call shifted, such as a probe batch before validation.

    Only where every call of the side with fewer finds its own bits on the other side, so no divergence is hidden.
    """
    size = int(max(a.outline.identities.max(), b.outline.identities.max())) + 1
    uneven = np.bincount(a.outline.identities, minlength=size) != np.bincount(b.outline.identities, minlength=size)
    paired = a.outline.identities[left]
    shifted = np.unique(paired[uneven[paired] & (a.digests[left] != b.digests[right])])
    left, right = left.copy(), right.copy()
    for identity in shifted:
        pairs = paired == identity
        in_a, in_b = (np.flatnonzero(step.outline.identities == identity) for step in (a, b))
        if len(in_a) < len(in_b):
            if (places := _embedding(a.digests[in_a], b.digests[in_b])) is not None:
                right[pairs] = in_b[places]
        elif (places := _embedding(b.digests[in_b], a.digests[in_a])) is not None:
            left[pairs] = in_a[places]
    order = np.argsort(left)
    return left[order], right[order]


def _unpaired(outline: Outline, paired: np.ndarray) -> np.ndarray:
    alone = outline.judged.copy()
    alone[paired] = False
    return np.flatnonzero(alone)


def _plan(a: Outline, b: Outline) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]:
    """What steps of these outlines share: the pairs, the unpaired sites, and whether the judged sites are the same."""
    left, right = match(a, b)
    same_sites = np.array_equal(a.identities[a.judged], b.identities[b.judged])
    return left, right, _unpaired(a, left), _unpaired(b, right), same_sites


class TracePair:
    """One trace of each run. The candidate's step n is the baseline's step n + offset."""

    def __init__(self, baseline: Record, candidate: Record, key: str, offset: int = 0) -> None:
        identities: Identities = {}
        self.key, self.offset = key, offset
        self.a, self.b = (StepReader(record.traces[key], identities) for record in (baseline, candidate))
        self._finished = [record.info.status == "finished" for record in (baseline, candidate)]
        self._plan = lru_cache(maxsize=8)(_plan)
        self._last: StepPair | None = None

    @property
    def end(self) -> int:
        """One past the last step that both have."""
        return max(self.offset, min(len(self.a), len(self.b) + self.offset))

    def rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Both sides' `Trace.steps` for a range within the overlap."""
        return self.a.trace.steps[start:stop], self.b.trace.steps[start - self.offset : stop - self.offset]

    def unequal_steps(self) -> np.ndarray:
        """The steps whose hashes differ: by a digest, or by which sites they hold."""
        a, b = self.rows(self.offset, self.end)
        return np.flatnonzero(a["hash"] != b["hash"]) + self.offset

    def is_epilogue(self, step: int) -> bool:
        """Whether a run that finished has here what followed its training, while the other is still training."""
        a, b = (bool(rows["flags"][0] & ENDS_STEP) for rows in self.rows(step, step + 1))
        return (b and not a and self._finished[0]) or (a and not b and self._finished[1])

    def step(self, number: int) -> StepPair:
        if self._last is None or self._last.a.number != number:
            self._last = self._align(number)
        return self._last

    def unequal_pairs(self, start: int = 0, stop: int | None = None) -> Iterator[StepPair]:
        steps = self.unequal_steps()
        for number in steps[(steps >= start) & (steps < (self.end if stop is None else stop))]:
            yield self.step(int(number))

    def _check_hashes(self, a: Step, b: Step, same_sites: bool) -> None:
        """Hashes decide which steps are opened at all, so one that contradicts its digests spoils the whole record."""
        same = same_sites and np.array_equal(a.digests[a.outline.judged], b.digests[b.outline.judged])
        if same != (a.trace.steps["hash"][a.number] == b.trace.steps["hash"][b.number]):
            problem = f"the hash of step {a.number} is not that of its digests"
            raise DamagedRecord(f"{a.trace.path} or {b.trace.path}", problem)

    def _align(self, number: int) -> StepPair:
        a, b = self.a[number], self.b[number - self.offset]
        left, right, only_a, only_b, same_sites = self._plan(a.outline, b.outline)
        self._check_hashes(a, b, same_sites)
        unequal = a.digests[left] != b.digests[right]
        if len(left) < max(len(a.outline), len(b.outline)) and (unequal & a.outline.judged[left]).any():
            left, right = _skip_extra_calls(a, b, left, right)
            unequal = a.digests[left] != b.digests[right]
            only_a, only_b = _unpaired(a.outline, left), _unpaired(b.outline, right)
        if number == self.end - 1 and self.is_epilogue(number):
            kept = a.outline.in_phase("init")[left]
            left, right, unequal = left[kept], right[kept], unequal[kept]
            only_a = only_b = left[:0]
        if self.offset:
            only_a, only_b = self._beyond_restart(a, only_a, number), self._beyond_restart(b, only_b, number)
        return StepPair(a, b, left, right, a.outline.judged[left], unequal, only_a, only_b)

    def _beyond_restart(self, step: Step, alone: np.ndarray, number: int) -> np.ndarray:
        """Drops what any restart leaves unpaired: `init`, steps recorded in detail, validation at the checkpoint."""
        expected = step.outline.slots["detail"] | step.outline.in_phase("init")
        if number == self.offset:
            expected |= step.outline.slots["no_grad"]
        return alone[~expected[alone]]


def trace_pairs(baseline: Record, candidate: Record, offset: int = 0) -> list[TracePair]:
    return [TracePair(baseline, candidate, key, offset) for key in baseline.traces if key in candidate.traces]

"""Pairs the entries of one step of two runs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from reprotrack.diff.sketch_sums import group_errors
from reprotrack.diff.steps import Outline, Step, Steps
from reprotrack.numerics.l2 import SKETCH, L2Errors
from reprotrack.results.comparison import Location
from reprotrack.schema.sites import NEVER_CALLED, Site
from reprotrack.schema.trace import Entry
from reprotrack.schema.trace_format import DETAILED, SIDE

NO_ENTRIES = np.zeros(0, int)
# What entries without an order are paired by, the surest first. So a file's name may change, and so may a key's.
_KEYS: tuple[Callable[[Site, int], Hashable], ...] = (
    lambda site, digest: (site.identity, site.file, digest),
    lambda site, digest: (site.identity, site.file) if site.file else None,
    lambda site, digest: (site.identity, digest),
    lambda site, digest: site.identity,
    lambda site, digest: (site.phase, digest),
)


class Pairing(NamedTuple):
    """Pair n is the baseline's entry `in_baseline[n]` with the candidate's entry `in_candidate[n]`."""

    in_baseline: np.ndarray  # ascending
    in_candidate: np.ndarray
    only_baseline: np.ndarray  # the judged entries that have no partner
    only_candidate: np.ndarray
    extra_baseline: np.ndarray = NO_ENTRIES  # results without a partner that are no gap, such as one more checkpoint
    extra_candidate: np.ndarray = NO_ENTRIES


@dataclass(frozen=True, eq=False)
class StepBatch:
    """Steps of two runs with one kind of outline in each, and one pairing. Its arrays are [step, pair], or [pair]."""

    baseline: Steps
    candidate: Steps
    pairing: Pairing

    @cached_property
    def judged(self) -> np.ndarray:
        """Whether each pair counts for the verdict."""
        in_baseline, in_candidate = self.pairing[:2]
        return self.baseline.outline.judged[in_baseline] & self.candidate.outline.judged[in_candidate]

    @cached_property
    def unequal(self) -> np.ndarray:
        """Whether the two digests of each pair differ."""
        in_baseline, in_candidate = self.pairing[:2]
        return self.baseline.digests.take(in_baseline, 1) != self.candidate.digests.take(in_candidate, 1)

    @cached_property
    def comparable(self) -> np.ndarray:
        """Whether both hold numbers, in one shape."""
        return np.equal(*self._slots("shape")) & np.logical_and(*self._slots("measurable"))

    @cached_property
    def summed_errors(self) -> L2Errors:
        """What the sums of sketches say of each differing pair."""
        return self.summed_errors_without(np.zeros(len(self.baseline.outline), bool))

    def summed_errors_without(self, scalars: np.ndarray) -> L2Errors:
        """`scalars` marks entries of the baseline's outline that are to be no part of any sum."""
        in_baseline, in_candidate = self.pairing[:2]
        ours, theirs = self.baseline.sums, self.candidate.sums
        partners = np.full(len(self.baseline.outline), -1)
        partners[in_baseline] = in_candidate
        unequal, same_shape = np.zeros((2, *self.baseline.digests.shape), bool)
        unequal[:, in_baseline] = self.unequal
        same_shape[:, in_baseline] = np.equal(*self._slots("shape"))
        errors = group_errors(ours, theirs, partners, same_shape, unequal, scalars).take(np.s_[:, in_baseline])
        left_out = np.isnan(ours.norms[:, in_baseline] + theirs.norms[:, in_candidate])
        errors.put(left_out, L2Errors.filled(1, SKETCH, np.nan))
        return errors

    def in_phase(self, *phases: str) -> np.ndarray:
        """The pairs in these phases."""
        return np.flatnonzero(self.baseline.outline.in_phase(*phases)[self.pairing.in_baseline])

    def _slots(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        in_baseline, in_candidate = self.pairing[:2]
        return self.baseline.slots[field].take(in_baseline, 1), self.candidate.slots[field].take(in_candidate, 1)


@dataclass(frozen=True, eq=False)
class StepPair:
    """One step of each run, with their entries paired. A `pair` is the number of a pair in `pairing`."""

    baseline: Step
    candidate: Step
    pairing: Pairing

    @property
    def number(self) -> int:
        """In the baseline's numbering."""
        return self.baseline.number

    @cached_property
    def alone(self) -> StepBatch:
        return StepBatch(self.baseline.alone, self.candidate.alone, self.pairing)

    @property
    def judged(self) -> np.ndarray:
        return self.alone.judged

    @property
    def unequal(self) -> np.ndarray:
        return self.alone.unequal[0]

    @cached_property
    def differing(self) -> np.ndarray:
        """The pairs that are divergences, in the order the baseline computed them."""
        return np.flatnonzero(self.judged & self.unequal)

    @property
    def detailed(self) -> bool:
        return self.baseline.has_flag(DETAILED) and self.candidate.has_flag(DETAILED)

    def in_phase(self, *phases: str) -> np.ndarray:
        return self.alone.in_phase(*phases)

    def entries(self, pair: int) -> tuple[Entry, Entry]:
        pairing = self.pairing
        return self.baseline.entry(pairing.in_baseline[pair]), self.candidate.entry(pairing.in_candidate[pair])

    def locate(self, entry: Entry) -> Location:
        """The place of either side's entry, in the baseline's numbering."""
        return self.baseline.locate(entry)


def pair_outlines(baseline: Outline, candidate: Outline) -> Pairing:
    """Pairs the entries that have the same identity and call number."""
    if np.array_equal(baseline.identities, candidate.identities):
        in_baseline = in_candidate = np.arange(len(baseline))
    else:
        _, in_baseline, in_candidate = np.intersect1d(
            _identities_with_calls(baseline), _identities_with_calls(candidate), assume_unique=True, return_indices=True
        )
    return _pairing(baseline, candidate, in_baseline, in_candidate)


def _identities_with_calls(outline: Outline) -> np.ndarray:
    return outline.identities.astype(np.int64) << 32 | outline.calls


def _pairing(baseline: Outline, candidate: Outline, in_baseline: np.ndarray, in_candidate: np.ndarray) -> Pairing:
    order = np.argsort(in_baseline, kind="stable")
    only_baseline = _unpaired(baseline, in_baseline)
    only_candidate = _unpaired(candidate, in_candidate)
    return Pairing(in_baseline[order], in_candidate[order], only_baseline, only_candidate)


def _unpaired(outline: Outline, paired: np.ndarray) -> np.ndarray:
    alone = outline.judged.copy()
    alone[paired] = False
    return np.flatnonzero(alone)


def same_hashed_sites(baseline: Outline, candidate: Outline) -> bool:
    return np.array_equal(baseline.identities[baseline.hashed], candidate.identities[candidate.hashed])


def is_paired_by_digests(step: StepPair) -> bool:
    """Whether `skip_extra_calls` or `pair_unordered` may pair another step of this kind in another way."""
    if _unordered(step.baseline).any() or _unordered(step.candidate).any():
        return True
    baseline, candidate = step.baseline.outline, step.candidate.outline
    paired = baseline.identities[step.pairing.in_baseline]
    return len(paired) > 0 and bool(_called_unevenly(baseline, candidate)[paired].any())


def skip_extra_calls(step: StepPair) -> StepPair:
    """Repairs call numbers that an extra call shifted, such as a probe batch before validation.

    If a site gave x, y in one run and p, x, y in the other, then x is paired with x, y with y, and p is a gap. This is
    done only where every call of the side with fewer finds its own bits on the other side, in order.
    """
    baseline, candidate = step.baseline, step.candidate
    in_baseline = step.pairing.in_baseline.copy()
    in_candidate = step.pairing.in_candidate.copy()
    identities = baseline.outline.identities[in_baseline]
    called_unevenly = _called_unevenly(baseline.outline, candidate.outline)[identities]
    for identity in np.unique(identities[called_unevenly & step.unequal]):
        baseline_calls = np.flatnonzero(baseline.outline.identities == identity)
        candidate_calls = np.flatnonzero(candidate.outline.identities == identity)
        if len(baseline_calls) < len(candidate_calls):
            places = _find_in_order(baseline.digests[baseline_calls], candidate.digests[candidate_calls])
            if places is not None:
                in_candidate[identities == identity] = candidate_calls[places]
        else:
            places = _find_in_order(candidate.digests[candidate_calls], baseline.digests[baseline_calls])
            if places is not None:
                in_baseline[identities == identity] = baseline_calls[places]
    return StepPair(baseline, candidate, _pairing(baseline.outline, candidate.outline, in_baseline, in_candidate))


def _called_unevenly(baseline: Outline, candidate: Outline) -> np.ndarray:
    """For each identity, whether one side has more calls of it."""
    size = int(max(baseline.identities.max(), candidate.identities.max())) + 1
    return np.bincount(baseline.identities, minlength=size) != np.bincount(candidate.identities, minlength=size)


def _find_in_order(fewer: np.ndarray, more: np.ndarray) -> list[int] | None:
    """Where in `more` the digests of `fewer` occur, one after the other. None unless they all do."""
    wanted = fewer.tolist()
    places: list[int] = []
    for place, digest in enumerate(more.tolist()):
        if digest == wanted[len(places)]:
            places.append(place)
            if len(places) == len(wanted):
                return places
    return None


def pair_unordered(step: StepPair) -> StepPair:
    """Pairs the results again, and all of a side trace: their call numbers mean nothing."""
    baseline, candidate = step.baseline, step.candidate
    of_baseline, of_candidate = _unordered(baseline), _unordered(candidate)
    if not (of_baseline.any() or of_candidate.any()):
        return step
    stays = ~of_baseline[step.pairing.in_baseline] & ~of_candidate[step.pairing.in_candidate]
    pairs = match(_sites_and_digests(baseline, of_baseline), _sites_and_digests(candidate, of_candidate), _KEYS)
    in_baseline = np.concatenate((step.pairing.in_baseline[stays], np.array(list(pairs), int)))
    in_candidate = np.concatenate((step.pairing.in_candidate[stays], np.array(list(pairs.values()), int)))
    pairing = _pairing(baseline.outline, candidate.outline, in_baseline, in_candidate)
    extra_baseline = _extra_results(baseline.outline, pairing.only_baseline, list(pairs))
    extra_candidate = _extra_results(candidate.outline, pairing.only_candidate, list(pairs.values()))
    pairing = pairing._replace(
        only_baseline=np.setdiff1d(pairing.only_baseline, extra_baseline),
        only_candidate=np.setdiff1d(pairing.only_candidate, extra_candidate),
        extra_baseline=extra_baseline,
        extra_candidate=extra_candidate,
    )
    return StepPair(baseline, candidate, pairing)


def match(
    baseline: dict[int, tuple[Site, int]],
    candidate: dict[int, tuple[Site, int]],
    keys: tuple[Callable[[Site, int], Hashable], ...],
) -> dict[int, int]:
    """Pairs sites with their digests by each key in turn, as far as it leaves any. A key of None pairs nothing."""
    baseline, candidate = dict(baseline), dict(candidate)
    pairs = {}
    for key in keys:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, entry in candidate.items():
            waiting[key(*entry)].append(index)
        waiting.pop(None, None)
        for index, entry in list(baseline.items()):
            if partners := waiting.get(key(*entry)):
                pairs[index] = partners.popleft()
                del baseline[index], candidate[pairs[index]]
    return pairs


def _unordered(step: Step) -> np.ndarray:
    if step.trace.key == SIDE:
        return step.outline.judged
    return step.outline.judged & step.outline.in_phase("saved", "final")


def _sites_and_digests(step: Step, wanted: np.ndarray) -> dict[int, tuple[Site, int]]:
    return {index: (step.outline.site(index), int(step.digests[index])) for index in np.flatnonzero(wanted).tolist()}


def _extra_results(outline: Outline, alone: np.ndarray, paired: list[int]) -> np.ndarray:
    """Of the entries without a partner: whole saves, and models that were never called."""
    paired_saves = {(site.name, site.file) for site in map(outline.site, paired) if site.phase == "saved"}

    def is_extra(site: Site) -> bool:
        if site.phase == "saved":
            return (site.name, site.file) not in paired_saves
        return site.phase == "final" and site.path.startswith(NEVER_CALLED)

    return np.array([index for index in alone.tolist() if is_extra(outline.site(index))], int)

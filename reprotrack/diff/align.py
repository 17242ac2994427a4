"""Pairs the sites of two traces by step, identity and call number."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from reprotrack.diff.steps import IdentityNumbers, Outline, Step, StepReader
from reprotrack.errors import DamagedRecord
from reprotrack.results.comparison import Location
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Entry
from reprotrack.schema.trace_format import DETAILED, ENDS_STEP


class Pairing(NamedTuple):
    """Pair n is the baseline's entry `in_baseline[n]` with the candidate's entry `in_candidate[n]`."""

    in_baseline: np.ndarray  # ascending
    in_candidate: np.ndarray
    only_baseline: np.ndarray  # the judged entries that have no partner
    only_candidate: np.ndarray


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
    def judged(self) -> np.ndarray:
        """Whether each pair counts for the verdict."""
        return self.baseline.outline.judged[self.pairing.in_baseline]

    @cached_property
    def unequal(self) -> np.ndarray:
        """Whether the two digests of each pair differ."""
        return self.baseline.digests[self.pairing.in_baseline] != self.candidate.digests[self.pairing.in_candidate]

    @cached_property
    def differing(self) -> np.ndarray:
        """The pairs that are divergences, in the order the baseline computed them."""
        return np.flatnonzero(self.judged & self.unequal)

    @property
    def detailed(self) -> bool:
        return self.baseline.has_flag(DETAILED) and self.candidate.has_flag(DETAILED)

    def in_phase(self, *phases: str) -> np.ndarray:
        """The pairs in these phases."""
        return np.flatnonzero(self.baseline.outline.in_phase(*phases)[self.pairing.in_baseline])

    def entries(self, pair: int) -> tuple[Entry, Entry]:
        pairing = self.pairing
        return self.baseline.entry(pairing.in_baseline[pair]), self.candidate.entry(pairing.in_candidate[pair])

    def locate(self, entry: Entry) -> Location:
        """The place of either side's entry, in the baseline's numbering."""
        return self.baseline.locate(entry)


class TracePair:
    """The same trace of two runs, such as rank 1 of each, set side by side.

    Steps are paired by number. Within a step, two entries are a pair if they have the same identity (phase, name,
    path, and whether gradients were on) and the same call number. Their place in the step plays no part, so an extra
    layer, or validation in one run only, leaves all the rest aligned.

    Every step has a hash of its judged digests. Comparing those finds the steps worth opening, so two long runs that
    agree cost hardly more than reading their rows.

    Invariants:

    - Steps are numbered as in the baseline. A candidate that restarted from a checkpoint has an `offset`: its own step
      n is step n + offset here. Both runs have the steps from `offset` up to, but not including, `end`.
    - Only a pair can be a divergence. An entry without a partner is a gap, which keeps runs from being identical.
    - Pairing may turn a shifted call into a gap, but only where that hides no differing bit.
    - A step that is opened has its hash checked against its digests, and DamagedRecord is raised if they disagree.
    """

    def __init__(self, baseline: Record, candidate: Record, key: str, offset: int = 0) -> None:
        numbers: IdentityNumbers = {}
        self.key = key
        self.offset = offset
        self.baseline = StepReader(baseline.traces[key], numbers)
        self.candidate = StepReader(candidate.traces[key], numbers)
        self._baseline_finished = baseline.info.status == "finished"
        self._candidate_finished = candidate.info.status == "finished"
        self._pair_outlines = lru_cache(maxsize=8)(pair_outlines)
        self._same_sites = lru_cache(maxsize=8)(_same_judged_sites)
        self._last: StepPair | None = None

    @property
    def end(self) -> int:
        return max(self.offset, min(len(self.baseline), len(self.candidate) + self.offset))

    @property
    def shared_steps(self) -> range:
        return range(self.offset, self.end)

    def summaries(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The baseline's and the candidate's `Trace.steps` for a range of shared steps."""
        baseline = self.baseline.trace.steps[start:stop]
        candidate = self.candidate.trace.steps[start - self.offset : stop - self.offset]
        return baseline, candidate

    def unequal_steps(self) -> np.ndarray:
        """The steps whose hashes differ: by a digest, or by which sites they hold."""
        baseline, candidate = self.summaries(self.offset, self.end)
        return np.flatnonzero(baseline["hash"] != candidate["hash"]) + self.offset

    def open_unequal_steps(self, start: int = 0, stop: int | None = None) -> Iterator[StepPair]:
        numbers = self.unequal_steps()
        if stop is not None:
            numbers = numbers[numbers < stop]
        for number in numbers[numbers >= start]:
            yield self.step(int(number))

    def step(self, number: int) -> StepPair:
        if self._last is None or self._last.number != number:
            self._last = self._align(number)
        return self._last

    def _align(self, number: int) -> StepPair:
        baseline = self.baseline[number]
        candidate = self.candidate[number - self.offset]
        self._check_hashes(baseline, candidate)
        step = StepPair(baseline, candidate, self._pair_outlines(baseline.outline, candidate.outline))
        all_paired = len(step.pairing.in_baseline) == len(baseline.outline) == len(candidate.outline)
        if not all_paired and len(step.differing):
            step = _skip_extra_calls(step)
        if number == self.end - 1 and self._one_stopped_training(baseline, candidate):
            step = _initial_weights_alone(step)
        if self.offset:
            step = _without_gaps_of_a_restart(step)
        return step

    def _check_hashes(self, baseline: Step, candidate: Step) -> None:
        """Hashes decide which steps are opened at all, so one that contradicts its digests spoils the whole record."""
        equal = self._same_sites(baseline.outline, candidate.outline) and np.array_equal(
            baseline.digests[baseline.outline.judged], candidate.digests[candidate.outline.judged]
        )
        if equal != (baseline.hash == candidate.hash):
            problem = f"the hash of step {baseline.number} is not that of its digests"
            raise DamagedRecord(f"{baseline.trace.path} or {candidate.trace.path}", problem)

    def _one_stopped_training(self, baseline: Step, candidate: Step) -> bool:
        """Whether one is a training step, and the other what a finished run did after its last, such as validation."""
        if baseline.has_flag(ENDS_STEP) == candidate.has_flag(ENDS_STEP):
            return False
        return self._candidate_finished if baseline.has_flag(ENDS_STEP) else self._baseline_finished


def trace_pairs(baseline: Record, candidate: Record, offset: int = 0) -> list[TracePair]:
    """The traces that both runs have, in order of process and rank."""
    return [TracePair(baseline, candidate, key, offset) for key in baseline.traces if key in candidate.traces]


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


def _same_judged_sites(baseline: Outline, candidate: Outline) -> bool:
    return np.array_equal(baseline.identities[baseline.judged], candidate.identities[candidate.judged])


def _skip_extra_calls(step: StepPair) -> StepPair:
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


def _initial_weights_alone(step: StepPair) -> StepPair:
    """For two steps that did different work. The verdict notices that the runs differ in length."""
    initial = step.in_phase("init")
    no_gaps = np.zeros(0, int)
    pairing = Pairing(step.pairing.in_baseline[initial], step.pairing.in_candidate[initial], no_gaps, no_gaps)
    return StepPair(step.baseline, step.candidate, pairing)


def _without_gaps_of_a_restart(step: StepPair) -> StepPair:
    """Any restart leaves some sites unpaired: `init`, steps recorded in detail, and validation at the checkpoint."""

    def unexpected(outline: Outline, alone: np.ndarray) -> np.ndarray:
        expected = outline.slots["detail"] | outline.in_phase("init")
        if step.candidate.number == 0:
            expected |= outline.slots["no_grad"]
        return alone[~expected[alone]]

    pairing = step.pairing._replace(
        only_baseline=unexpected(step.baseline.outline, step.pairing.only_baseline),
        only_candidate=unexpected(step.candidate.outline, step.pairing.only_candidate),
    )
    return StepPair(step.baseline, step.candidate, pairing)

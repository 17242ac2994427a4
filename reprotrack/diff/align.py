"""Sets the traces of two runs side by side, step by step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np

from reprotrack.diff.pairing import (
    NO_ENTRIES,
    Pairing,
    StepBatch,
    StepPair,
    is_paired_by_digests,
    pair_outlines,
    pair_unordered,
    same_hashed_sites,
    skip_extra_calls,
)
from reprotrack.diff.steps import IdentityNumbers, Outline, Step, StepReader, Steps
from reprotrack.errors import DamagedRecord
from reprotrack.schema.record import Record, in_common_format
from reprotrack.schema.run import SWAPPED, UNORDERED
from reprotrack.schema.sites import Site
from reprotrack.schema.trace import StepLosses
from reprotrack.schema.trace_format import ENDS_STEP, SIDE

_DIGESTS_A_WINDOW = 1 << 16  # this bounds the memory that measuring takes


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
    - The final state counts only if `ends_alike`. Against format 1, no site counts that format 1 lacks.
    - A step that is opened has its hash checked against its digests, and DamagedRecord is raised if they disagree.
    """

    def __init__(self, baseline: Record, candidate: Record, key: str, offset: int = 0) -> None:
        baseline, candidate = in_common_format(baseline, candidate)
        traces = baseline.all_traces[key], candidate.all_traces[key]
        numbers: IdentityNumbers = {}
        self.key = key
        self.offset = offset
        self.selection = baseline.selection or candidate.selection
        self.mixed_formats = any(record.info.format == 1 for record in (baseline, candidate)) and any(
            trace.format > 1 for trace in traces
        )
        self.ends_alike = ends_alike(baseline, candidate, offset) and all(trace.ended for trace in traces)
        self.baseline = StepReader(traces[0], numbers, self.counts)
        self.candidate = StepReader(traces[1], numbers, self.counts)
        self._baseline_finished = baseline.info.status == "finished"
        self._candidate_finished = candidate.info.status == "finished"
        self._pair_outlines = lru_cache(maxsize=8)(pair_outlines)
        self._same_sites = lru_cache(maxsize=8)(same_hashed_sites)
        self._last: StepPair | None = None

    def counts(self, site: Site) -> bool:
        """Whether a difference at this site is a divergence."""
        if site.added and self.mixed_formats:
            return False
        if site.phase in ("final", "file") and not self.ends_alike:
            return False
        return self.selection.counts(site)

    @cached_property
    def ignores_a_saved_value(self) -> bool:
        sites = (*self.baseline.trace.sites, *self.candidate.trace.sites)
        return any(site.phase == "saved" and not self.selection.counts(site) for site in sites)

    @property
    def computed_steps(self) -> range:
        """The shared steps, without a last one that holds only results."""
        end = min(self.baseline.trace.computing_steps, self.candidate.trace.computing_steps + self.offset)
        return range(self.offset, max(self.offset, end))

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

    def losses(self, start: int, stop: int) -> tuple[StepLosses, StepLosses]:
        """The baseline's and the candidate's, for a range of shared steps."""
        baseline = self.baseline.trace.losses(start, stop)
        return baseline, self.candidate.trace.losses(start - self.offset, stop - self.offset)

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

    def windows(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Cuts ascending steps into stretches that are not too large, and that begin in one segment of each trace.

        So a stretch can be measured in any order, without reading a segment again for each of its steps.
        """
        marks = [np.cumsum(self.baseline.trace.steps["sites"][numbers]) // _DIGESTS_A_WINDOW]
        for trace, own in (self.baseline.trace, numbers), (self.candidate.trace, numbers - self.offset):
            marks.append(trace.segments.numbers(trace.first_positions(own)))
        if len(numbers):
            yield from np.split(numbers, np.flatnonzero(np.diff(marks).any(0)) + 1)

    def batches(self, window: np.ndarray) -> list[StepBatch]:
        """Each of these steps is in one of them, paired as `step` would. They are in order of their first steps."""
        ours = {number: self.baseline.outline(number) for number in window.tolist()}
        theirs = {number: self.candidate.outline(number - self.offset) for number in ours}
        edges = self.offset, self.end - 1  # `_align` has rules for them

        def kind(number: int) -> Hashable:
            if number in edges:
                return number
            baseline, candidate = ours[number], theirs[number]
            if baseline.names == candidate.names:  # then entries are paired by their places, whatever they are called
                return baseline.kind, candidate.kind
            return baseline.kind, candidate.kind, baseline.names, candidate.names

        def pairing(number: int) -> Hashable:
            return tuple(places.tobytes() for places in self.step(number).pairing)

        def batch(numbers: list[int]) -> StepBatch:
            first = self.step(numbers[0])
            if len(numbers) == 1:
                return first.alone
            baseline = Steps(self.baseline.trace, np.array(numbers), [ours[each] for each in numbers])
            candidate = Steps(self.candidate.trace, baseline.numbers - self.offset, [theirs[each] for each in numbers])
            self._check_hashes(baseline, candidate)
            return StepBatch(baseline, candidate, first.pairing)

        batches: list[StepBatch] = []
        for alike in _grouped(ours, kind):
            if len(alike) > 1 and is_paired_by_digests(self.step(alike[0])):
                batches += map(batch, _grouped(alike, pairing))
            else:
                batches.append(batch(alike))
        return sorted(batches, key=lambda batch: batch.baseline.numbers[0])

    def _align(self, number: int) -> StepPair:
        baseline = self.baseline[number]
        candidate = self.candidate[number - self.offset]
        self._check_hashes(baseline.alone, candidate.alone)
        step = StepPair(baseline, candidate, self._pair_outlines(baseline.outline, candidate.outline))
        all_paired = len(step.pairing.in_baseline) == len(baseline.outline) == len(candidate.outline)
        if not all_paired and len(step.differing):
            step = skip_extra_calls(step)
        step = pair_unordered(step)
        if self.mixed_formats and (baseline.trace.has_note(SWAPPED) or candidate.trace.has_note(SWAPPED)):
            # Format 1 went on recording the parameters that the optimizer had first.
            step = StepPair(baseline, candidate, Pairing(*step.pairing[:2], NO_ENTRIES, NO_ENTRIES))
        if number == self.end - 1 and self._one_stopped_training(baseline, candidate):
            step = _initial_weights_alone(step)
        if self.offset:
            step = _without_gaps_of_a_restart(step)
        return step

    def _check_hashes(self, baseline: Steps, candidate: Steps) -> None:
        """Hashes decide which steps are opened at all, so one that contradicts its digests spoils the whole record."""
        if self.mixed_formats:  # a view's steps may be parts of those that were hashed
            return
        if baseline.trace.has_renamed_sites or candidate.trace.has_renamed_sites:
            return
        equal = np.zeros(len(baseline.numbers), bool)
        if self._same_sites(baseline.outline, candidate.outline):
            ours, theirs = (side.digests.compress(side.outline.hashed, 1) for side in (baseline, candidate))
            equal = (ours == theirs).all(1)
        ours, theirs = (side.trace.steps["hash"][side.numbers] for side in (baseline, candidate))
        for number in baseline.numbers[equal != (ours == theirs)]:
            problem = f"the hash of step {number} is not that of its digests"
            raise DamagedRecord(f"{baseline.trace.path} or {candidate.trace.path}", problem)

    def _one_stopped_training(self, baseline: Step, candidate: Step) -> bool:
        """Whether one is a training step, and the other what a finished run did after its last, such as validation."""
        if baseline.has_flag(ENDS_STEP) == candidate.has_flag(ENDS_STEP):
            return False
        return self._candidate_finished if baseline.has_flag(ENDS_STEP) else self._baseline_finished


def ends_alike(baseline: Record, candidate: Record, offset: int) -> bool:
    """Whether both runs reached their end, after as many steps. Otherwise their results differ for a plain reason."""
    shared = [(trace, candidate.traces[key]) for key, trace in baseline.traces.items() if key in candidate.traces]
    in_order = [traces for traces in shared if not any(trace.has_note(UNORDERED) for trace in traces)]
    as_long = all(ours.whole_steps == theirs.whole_steps + offset for ours, theirs in in_order)
    return as_long and baseline.reached_end and candidate.reached_end


def trace_pairs(baseline: Record, candidate: Record, offset: int = 0) -> list[TracePair]:
    """The traces that both runs have and that can be compared, in order of process and rank, the side trace last."""
    baseline, candidate = in_common_format(baseline, candidate)
    pairs = []
    for key, trace in baseline.traces.items():
        other = candidate.traces.get(key)
        if other and not (trace.has_note(UNORDERED) or other.has_note(UNORDERED)):
            pairs.append(TracePair(baseline, candidate, key, offset))
    if baseline.side and candidate.side and not offset and ends_alike(baseline, candidate, 0):
        pairs.append(TracePair(baseline, candidate, SIDE))
    return pairs


def _grouped(numbers: Iterable[int], key: Callable[[int], Hashable]) -> Iterable[list[int]]:
    groups = defaultdict(list)
    for number in numbers:
        groups[key(number)].append(number)
    return groups.values()


def _initial_weights_alone(step: StepPair) -> StepPair:
    """For two steps that did different work. The verdict notices that the runs differ in length."""
    initial = step.in_phase("init")
    pairing = Pairing(step.pairing.in_baseline[initial], step.pairing.in_candidate[initial], NO_ENTRIES, NO_ENTRIES)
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
    if step.candidate.number == 0:  # the checkpoint itself
        pairing = pairing._replace(extra_baseline=NO_ENTRIES)
    return StepPair(step.baseline, step.candidate, pairing)

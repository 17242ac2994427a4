"""Finds the first site at which two runs differ."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.measure import measure
from reprotrack.diff.pairing import StepPair
from reprotrack.diff.steps import Step
from reprotrack.diff.written_files import FilePair, file_divergence, file_pairs
from reprotrack.numerics.difference import Tolerance
from reprotrack.results.comparison import Divergence, Gap, Side
from reprotrack.schema.sites import RESULT_PHASES
from reprotrack.schema.trace_format import ARGUMENTS, SIDE

# Ranks exchange these, so one rank's fault shows in all of them. What came before names the rank.
_EXCHANGED = ("gradient", "parameter", "buffer", "optimizer")


@dataclass(frozen=True)
class Scan:
    """What a walk through two runs' steps met, up to their first divergence.

    Each trace is walked up to its own first divergence, and no further than the earliest step found in another. Of
    those, the first is the one in the earliest program, then step. Within a step, a rank's own input, output or loss
    comes before what the ranks exchange. Written files come last of all.

    Without a divergence, every step whose hashes differ was opened, so `gaps` is complete. That alone does not make
    the runs identical: one may be shorter, or incomplete. verdict.py decides that.
    """

    first: Divergence | None
    traces: TracePair | None  # those that hold `first`
    gaps: tuple[Gap, ...]  # at most one for each side
    extras: tuple[Gap, ...] = ()  # results that one run alone has, and that are no gap: one for each side and phase
    files: tuple[FilePair, ...] = ()


def scan(pairs: list[TracePair], *, stop: int | None = None, tolerance: Tolerance | None = None) -> Scan:
    first: Divergence | None = None
    holder: TracePair | None = None
    gaps: dict[Side, Gap] = {}
    extras: dict[tuple[Side, str], Gap] = {}
    reaches_files = all(stop is None or stop >= traces.end for traces in pairs)
    for traces in pairs:
        if holder and traces.baseline.trace.process > holder.baseline.trace.process:
            break  # a later program of the same command
        for step in traces.open_unequal_steps(stop=stop):
            _add_gaps(gaps, step)
            _add_extras(extras, step)
            if not len(step.differing):
                continue
            found = _divergence(step, int(step.differing[0]), tolerance)
            if first is None or _earliness(found) < _earliness(first):
                first, holder = found, traces
            stop = step.number + 1
            break
    files = list(file_pairs(pairs)) if reaches_files else []
    if first is None:
        first, holder = file_divergence(files) or (None, None)
    return Scan(first, holder, tuple(gaps.values()), tuple(extras.values()), tuple(files))


def _earliness(found: Divergence) -> tuple[int, bool, int, int]:
    return found.step, found.phase in (*_EXCHANGED, *RESULT_PHASES), found.order, found.rank


def _add_gaps(gaps: dict[Side, Gap], step: StepPair) -> None:
    def add(side: Side, own: Step, alone: np.ndarray) -> None:
        if side in gaps:
            gaps[side] = replace(gaps[side], sites=gaps[side].sites + len(alone))
        elif len(alone):
            gaps[side] = Gap(side, step.locate(own.entry(alone[0])), len(alone))

    add("baseline", step.baseline, step.pairing.only_baseline)
    add("candidate", step.candidate, step.pairing.only_candidate)


def _add_extras(extras: dict[tuple[Side, str], Gap], step: StepPair) -> None:
    def add(side: Side, own: Step, alone: np.ndarray) -> None:
        for entry in map(own.entry, alone.tolist()):
            earlier = extras.get((side, entry.site.phase)) or Gap(side, step.locate(entry), 0)
            extras[side, entry.site.phase] = replace(earlier, sites=earlier.sites + 1)

    add("baseline", step.baseline, step.pairing.extra_baseline)
    add("candidate", step.candidate, step.pairing.extra_candidate)


def _divergence(step: StepPair, pair: int, tolerance: Tolerance | None) -> Divergence:
    baseline, candidate = step.entries(pair)
    found = Divergence(
        **vars(measure(step, pair, tolerance)),
        order=int(step.pairing.in_baseline[pair]),
        baseline_digest=baseline.digest,
        candidate_digest=candidate.digest,
    )
    if found.phase in RESULT_PHASES or found.trace == SIDE:
        return found
    arguments_equal = _arguments_equal(step, pair)
    inner = found.phase == "forward" and baseline.site.detail
    return replace(
        found,
        inputs_equal=_inputs_equal(step, pair),
        arguments_equal=arguments_equal,
        weights_equal=_weights_equal(step),
        inner=inner,
        after=_output_before(step, pair) if inner and arguments_equal is False else None,
        detailed=step.detailed,
    )


def _output_before(step: StepPair, pair: int) -> str | None:
    outputs = step.in_phase("forward")
    earlier = outputs[outputs < pair]
    return step.entries(int(earlier[-1]))[0].site.name if len(earlier) else None


def _inputs_equal(step: StepPair, pair: int) -> bool | None:
    """Of the inputs up to this pair. If it comes before them all, of the step's first input."""
    inputs = step.in_phase("input")
    if not len(inputs):
        return None
    so_far = inputs[inputs <= max(pair, inputs[0])]
    return not step.unequal[so_far].any()


def _weights_equal(step: StepPair) -> bool | None:
    """Of the weights that the first divergent step began with."""
    initial = step.in_phase("init")
    if len(initial):
        return not step.unequal[initial].any()
    if step.number and any(site.phase == "parameter" for site in step.baseline.trace.sites):
        return True  # earlier steps recorded them, and were equal
    return None


def _arguments_equal(step: StepPair, pair: int) -> bool | None:
    """Of the arguments of the module whose output this pair is."""
    in_baseline = int(step.pairing.in_baseline[pair])
    in_candidate = int(step.pairing.in_candidate[pair])
    site = step.baseline.outline.site(in_baseline)
    if site.phase != "forward" or site.added:  # a function's arguments are not recorded
        return None
    if not site.detail:  # an outermost module, whose arguments are the inputs
        return _inputs_equal(step, pair)
    if not (step.baseline.has_flag(ARGUMENTS) and step.candidate.has_flag(ARGUMENTS)):
        return None
    baseline = _argument_digests(step.baseline, in_baseline)
    candidate = _argument_digests(step.candidate, in_candidate)
    if len(baseline) != len(candidate):
        return None
    # An argument that is not recorded is a tensor that was, and all of those were equal up to here.
    return baseline == candidate


def _argument_digests(step: Step, output: int) -> list[int]:
    """A module's arguments are recorded right before its outputs, under the same name."""
    name = step.outline.site(output).name
    digests: list[int] = []
    for index in reversed(range(output)):
        site = step.outline.site(index)
        if site.name != name:
            break
        if site.phase == "argument":
            digests.append(int(step.digests[index]))
        elif site.phase != "forward" or digests:  # anything but another output of the same call
            break
    return digests

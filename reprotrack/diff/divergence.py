"""Finds the first site at which two runs differ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from reprotrack.diff.align import StepPair, TracePair, trace_pairs
from reprotrack.diff.measure import measure
from reprotrack.diff.steps import Step
from reprotrack.numerics.difference import Tolerance
from reprotrack.results.comparison import Divergence, Gap, Side
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import ARGUMENTS

# Ranks exchange these, so one rank's fault shows in all of them. What came before names the rank.
_EXCHANGED = ("gradient", "parameter", "buffer", "optimizer")


@dataclass(frozen=True)
class Scan:
    first: Divergence | None
    pair: TracePair | None  # the traces that hold it
    gaps: tuple[Gap, ...]  # up to there


def first_divergence(baseline: Record, candidate: Record, *, up_to_step: int | None = None) -> Divergence | None:
    """Looks no further than `up_to_step`, which is included. None does not mean that both runs got that far."""
    return scan(trace_pairs(baseline, candidate), up_to_step=up_to_step).first


def scan(pairs: list[TracePair], *, up_to_step: int | None = None, tolerance: Tolerance | None = None) -> Scan:
    found: list[tuple[Divergence, TracePair]] = []
    gaps: dict[Side, Gap] = {}
    stop = None if up_to_step is None else up_to_step + 1
    for pair in pairs:
        if found and pair.a.trace.process > found[0][1].a.trace.process:
            break
        for step in pair.unequal_pairs(stop=stop):
            _count_gap(gaps, "baseline", step, step.a, step.only_a)
            _count_gap(gaps, "candidate", step, step.b, step.only_b)
            if len(step.differing):
                found.append((_describe(step, int(step.differing[0]), tolerance), pair))
                stop = step.a.number + 1
                break
    first, holder = min(found, key=lambda item: _earliness(item[0]), default=(None, None))
    return Scan(first, holder, tuple(gaps.values()))


def _earliness(found: Divergence) -> tuple[int, bool, int, int]:
    return found.step, found.phase in _EXCHANGED, found.order, found.rank


def _count_gap(gaps: dict[Side, Gap], side: Side, pair: StepPair, step: Step, alone: np.ndarray) -> None:
    if len(alone):
        gap = gaps.get(side) or Gap(side, pair.locate(step.entry(alone[0])), 0)
        gaps[side] = Gap(side, gap.first, gap.sites + len(alone))


def _describe(step: StepPair, pair: int, tolerance: Tolerance | None) -> Divergence:
    a, b = step.entries(pair)
    return Divergence(
        **vars(measure(step, pair, tolerance)),
        order=int(step.left[pair]),
        baseline_digest=a.digest,
        candidate_digest=b.digest,
        inputs_equal=_inputs_equal(step, pair),
        arguments_equal=_arguments_equal(step, pair),
        weights_equal=_weights_equal(step, pair),
        detailed=step.detailed,
    )


def _inputs_equal(step: StepPair, pair: int) -> bool | None:
    inputs = step.in_phase("input")
    if not len(inputs):
        return None
    so_far = inputs[inputs <= pair]
    return not step.unequal[so_far if len(so_far) else inputs[:1]].any()


def _weights_equal(step: StepPair, pair: int) -> bool | None:
    """Of the weights that the step began with."""
    initial = step.in_phase("init")
    if step.unequal[initial].any():
        return False
    if len(initial):
        return True
    return True if step.a.number and any(site.phase == "parameter" for site in step.a.trace.sites) else None


def _arguments_equal(step: StepPair, pair: int) -> bool | None:
    site = step.entries(pair)[0].site
    if site.phase != "forward":
        return None
    if not site.detail:
        return _inputs_equal(step, pair)
    if not all(side.trace.steps["flags"][side.number] & ARGUMENTS for side in (step.a, step.b)):
        return None
    a, b = (_arguments(side, int(index[pair])) for side, index in ((step.a, step.left), (step.b, step.right)))
    # An argument that is not recorded is a tensor that was, and all of those were equal up to here.
    return a == b if len(a) == len(b) else None


def _arguments(step: Step, index: int) -> list[int]:
    name = step.outline.at(index)[0].name
    digests: list[int] = []
    for earlier in range(index - 1, -1, -1):
        site = step.outline.at(earlier)[0]
        if site.name != name or (site.phase != "argument" and (digests or site.phase != "forward")):
            break
        if site.phase == "argument":
            digests.append(int(step.digests[earlier]))
    return digests

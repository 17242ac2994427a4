"""Reads the sites that are evidence and never a divergence: generator states and optimizer options."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from reprotrack.diff.align import TracePair
from reprotrack.diff.steps import StepReader

# The path of a generator's site: its state when recording began, or at the end of a step.
_AT_START, _AT_END = "start", ""


class Generator(NamedTuple):
    """A random generator whose state differs between the runs at the end of some step."""

    name: str
    equal_at_start: bool  # so one run drew more from it than the other
    moved: bool  # something drew from it after recording began


class Rate(NamedTuple):
    """A parameter group's learning rate in each run."""

    group: str
    step: int
    baseline: float
    candidate: float


def differing_generators(traces: TracePair, step: int) -> tuple[Generator, ...]:
    if traces.offset:
        baseline_start = _generator_states(traces.baseline, traces.offset - 1, _AT_END)
    else:
        baseline_start = _generator_states(traces.baseline, 0, _AT_START)
    candidate_start = _generator_states(traces.candidate, 0, _AT_START)
    baseline = _generator_states(traces.baseline, step, _AT_END)
    candidate = _generator_states(traces.candidate, step - traces.offset, _AT_END)

    generators = []
    for name in baseline:
        if _differ(name, baseline, candidate):
            equal_at_start = name in baseline_start and baseline_start[name] == candidate_start.get(name)
            moved = _differ(name, baseline_start, baseline) or _differ(name, candidate_start, candidate)
            generators.append(Generator(name, equal_at_start, moved))
    return tuple(generators)


def _differ(name: str, states: dict[str, int], others: dict[str, int]) -> bool:
    return name in states and name in others and states[name] != others[name]


def _generator_states(reader: StepReader, step: int, when: str) -> dict[str, int]:
    """A trailing step may end without generator states, and then the step before it speaks for it."""
    for number in (step, max(step - 1, 0)):
        digests = reader[number].latest("generator")
        states = {name: digest for (name, path), digest in digests.items() if path == when}
        if states:
            return states
    return {}


def differing_rate(traces: TracePair, step: int) -> Rate | None:
    """The first parameter group whose learning rate differs in this step."""
    for group, baseline, candidate in _differing_hyperparameters(traces, step, "lr"):
        return Rate(group, step, _as_float(baseline), _as_float(candidate))
    return None


def differing_options(traces: TracePair, step: int) -> str | None:
    """The first parameter group in which an option other than the learning rate differs."""
    for group, _, _ in _differing_hyperparameters(traces, step, "options"):
        return group
    return None


def _differing_hyperparameters(traces: TracePair, step: int, wanted: str) -> Iterator[tuple[str, int, int]]:
    """Each such group's name, and its digest in each run."""
    baseline = traces.baseline[step].latest("hyperparameter")
    candidate = traces.candidate[step - traces.offset].latest("hyperparameter")
    for (group, path), digest in baseline.items():
        other = candidate.get((group, path), digest)
        if path == wanted and other != digest:
            yield group, digest, other


def _as_float(bits: int) -> float:
    """A learning rate is stored as itself, in place of a digest."""
    return struct.unpack("<d", struct.pack("<Q", bits))[0]

"""Reads the sites that are evidence and never a divergence: generator states and optimizer options."""

from __future__ import annotations

import struct
from typing import NamedTuple

from reprotrack.diff.align import TracePair
from reprotrack.diff.steps import StepReader


class Generator(NamedTuple):
    """One whose state differs between the runs at the end of some step."""

    name: str
    equal_at_start: bool  # so one run drew more from it than the other
    moved: bool  # something drew from it after recording began


class Rate(NamedTuple):
    group: str
    step: int
    baseline: float
    candidate: float


def _states(reader: StepReader, step: int, path: str) -> dict[str, int]:
    """A trailing step may end without generator states, and then the step before it speaks for it."""
    for number in range(step, max(step - 2, -1), -1):
        found = {name: digest for (name, at), digest in reader[number].latest("generator").items() if at == path}
        if found:
            return found
    return {}


def differing_generators(pair: TracePair, step: int) -> tuple[Generator, ...]:
    starts = [_states(reader, 0, "start") for reader in (pair.a, pair.b)]
    if pair.offset:
        starts[0] = _states(pair.a, pair.offset - 1, "")
    a, b = _states(pair.a, step, ""), _states(pair.b, step - pair.offset, "")
    return tuple(
        Generator(
            name,
            name in starts[0] and starts[0][name] == starts[1].get(name),
            any(start.get(name, now[name]) != now[name] for start, now in zip(starts, (a, b), strict=True)),
        )
        for name in a
        if name in b and a[name] != b[name]
    )


def _differing_hyperparameters(pair: TracePair, step: int, path: str) -> list[tuple[str, int, int]]:
    a, b = pair.a[step].latest("hyperparameter"), pair.b[step - pair.offset].latest("hyperparameter")
    return [(key[0], a[key], b[key]) for key in a if key[1] == path and b.get(key, a[key]) != a[key]]


def differing_rate(pair: TracePair, step: int) -> Rate | None:
    for group, *digests in _differing_hyperparameters(pair, step, "lr"):
        return Rate(group, step, *struct.unpack("<2d", struct.pack("<2Q", *digests)))
    return None


def differing_options(pair: TracePair, step: int) -> str | None:
    """The first parameter group with another option than its learning rate changed."""
    return next((group for group, _, _ in _differing_hyperparameters(pair, step, "options")), None)

"""Cuts a rerun's values into rounds: all that leads up to one update of the weights.

A round is mostly a step. But two optimizers that step one after the other make one round, and a loop that updates its
weights by hand has many rounds in its one step. So scripts that count their steps differently still line up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from reprotrack.observed.trial.probe.log import BY_HAND, Probed
from reprotrack.schema.sites import MAIN_MODEL

STATE_PHASES = ("init", "gradient", "parameter", "buffer")
RETURNED_GRADIENT = "autograd.grad"
_COMPUTING = ("input", "argument", "forward", "loss")


@dataclass
class Round:
    """Of all ranks. Of a weight or its gradient it holds the last value only."""

    values: list[Probed] = field(default_factory=list)  # in the order of computation, rank by rank

    @property
    def updates(self) -> bool:
        return any(value.phase == "parameter" for value in self.values)

    @property
    def is_by_hand(self) -> bool:
        return any(value.path == BY_HAND for value in self.values)

    @property
    def step(self) -> int:
        return self.values[0].step

    @property
    def last_step(self) -> int:
        """That of its update. What is saved after that is in the next step already."""
        updated = [value for value in self.values if value.phase == "parameter"]
        return max(value.step for value in updated or self.values)


def is_state(value: Probed) -> bool:
    """Whether it is a weight, a buffer or a weight's gradient, of which each rank has a copy or a shard."""
    return value.phase in (*STATE_PHASES, "final") and value.name != RETURNED_GRADIENT


def plain_path(value: Probed) -> str:
    return "" if value.path == BY_HAND else value.path


def split_into_rounds(traces: Iterable[list[Probed]]) -> list[Round]:
    rounds: dict[int, Round] = defaultdict(Round)
    for values in traces:
        if any(value.phase == "parameter" and value.path != BY_HAND for value in values):
            values = [value for value in values if value.path != BY_HAND]
        for number, of_round in enumerate(_rounds_of_trace(values)):
            rounds[number].values += _in_order_of_computation(_last_of_each_state(of_round))
    return list(rounds.values())


def _rounds_of_trace(values: list[Probed]) -> Iterator[list[Probed]]:
    current: list[Probed] = []
    weights: dict[str, list[float]] = {}
    was_updated = False
    for phase, same_phase in groupby(values, lambda value: value.phase):
        block = list(same_phase)
        if was_updated and phase in (*_COMPUTING, "init"):
            yield current
            current, was_updated = [], False
        if phase in ("init", "parameter"):
            sketches = {value.name: value.summary.sketch for value in block}
            is_unchanged = all(weights.get(name) == sketch for name, sketch in sketches.items())
            weights |= sketches
            if block[0].path == BY_HAND and is_unchanged:  # between micro-batches
                continue
            was_updated |= phase == "parameter"
        current += block
    if current:
        yield current


def _last_of_each_state(values: list[Probed]) -> list[Probed]:
    def identity(value: Probed) -> object:
        if not is_state(value):
            return id(value)
        # Two models of one class have the same names in their final state, and differ by their call.
        return value.phase, value.name, value.path, value.call if value.phase == "final" else 0

    last = {identity(value): value for value in values}
    return [value for value in values if last[identity(value)] is value]


def _in_order_of_computation(values: list[Probed]) -> list[Probed]:
    """An optimizer lists gradients by its groups. The backward pass reaches first the module that was called last."""
    began: dict[str, int] = {}
    defined: dict[str, int] = {}
    for place, value in enumerate(values):
        if value.phase in _COMPUTING:
            for module in (value.name, *enclosing_names(value.name)):
                began.setdefault(module, place)
        elif value.phase == "parameter":
            defined.setdefault(value.name, place)

    def when_used(gradient: Probed) -> tuple[int, int]:
        owner = next((name for name in enclosing_names(gradient.name) if name in began), None)
        return began[owner] if owner else -1, defined.get(gradient.name, -1)

    places = [place for place, value in enumerate(values) if value.phase == "gradient" and is_state(value)]
    ordered = list(values)
    for place, gradient in zip(places, sorted((values[place] for place in places), key=when_used, reverse=True)):  # noqa: B905
        ordered[place] = gradient
    return ordered


def enclosing_names(name: str) -> Iterator[str]:
    """Of the modules around a module or a weight, the innermost first."""
    while "." in name:
        name = name.rpartition(".")[0]
        yield name
    if name != MAIN_MODEL:
        yield MAIN_MODEL

"""Do the two runs compute the same, once rounding is taken away?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from reprotrack.results.comparison import Side
from reprotrack.text import first_few
from reprotrack.verifier.findings import Excess, PairPosition, place_of
from reprotrack.verifier.pairing import Pair, PairedRound
from reprotrack.verifier.reruns import SIDES, SideLogs
from reprotrack.verifier.rounds import RETURNED_GRADIENT, enclosing_names, is_state
from reprotrack.verifier.values import Value, common_factor, fitted_factor, relative
from reprotrack.verifier.wide_noise import FLOOR, FLOOR_FOR_FLOAT64, JudgedDistance, WideNoise

_WEIGHTS = ("init", "parameter", "buffer")
_OTHER_VALUES = 0.1  # relative distance


class MathematicsCheck:
    """Compares the two wide reruns, in which rounding has shrunk a billionfold and other mathematics has not.

    Not every difference is a fault. A refactoring may move a scale from one module into the next, and a loss may be
    scaled and its gradients scaled back. So only *results* decide: the updated weights and buffers, and the outputs
    that no update follows. Once one differs, the fault is placed at the first difference that nothing has made good.
    """

    def __init__(self, rounds: list[PairedRound], logs: dict[Side, SideLogs], wide: str) -> None:
        self._rounds = rounds
        self._wide = wide
        noise = WideNoise(logs, wide)
        self._judged = [
            [noise.judge(pair, PairPosition(number, place)) for place, pair in enumerate(paired.pairs)]
            for number, paired in enumerate(rounds)
        ]
        self.updates = noise.updates
        self._unlike_at_start = {
            part.name
            for judged in self._all()
            if judged.pair.phase == "init" and judged.differs
            for part in judged.pair.candidate.parts
        }

    # What it found.

    def fault(self) -> Excess | None:
        result = next((judged for judged in self._differing_results() if not judged.is_swamped), None)
        if result is None:
            return None
        earlier = (judged for judged in self._all() if judged.position <= result.position and judged.differs)
        first = next((judged for judged in earlier if not judged.is_swamped and not self._is_made_good(judged)), result)
        return Excess("mathematics", first.position, first.pair.distance.relative, first.limit)

    def doubt(self) -> str | None:
        """Why agreement is not shown, though no fault is."""
        for judged in self._differing_results():
            first = next((other for other in self._all() if other.differs and other.is_swamped), judged)
            if first.pair.phase in ("init", "input") and first.pair.distance.relative > _OTHER_VALUES:
                return f"At {self._place(first)}, each rerun of one and the same run has other values."
            return (
                f"At {self._place(judged)}, the model amplifies rounding so much that even its {self._wide} reruns "
                f"are {judged.pair.distance.relative:.0e} apart."
            )
        for number, paired in enumerate(self._rounds):
            if doubt := self._lack_of_results(number, paired):
                return doubt
        for judged in self._all():
            pair = judged.pair
            is_float64 = {pair.baseline.declared, pair.candidate.declared} == {"float64"}
            if is_float64 and self._is_result(judged) and pair.distance.relative > FLOOR_FOR_FLOAT64:
                return (
                    f"The runs compute in float64, and at {self._place(judged)} they are "
                    f"{pair.distance.relative:.0e} apart. No wider dtype can tell whether rounding grew to that."
                )
        return None

    def harmless_differences(self) -> list[Pair]:
        """For runs whose results agree. Arguments are left out: they differ whenever a module is called another way."""
        return [judged.pair for judged in self._all() if judged.differs and judged.pair.phase != "argument"]

    def smallest_fault(self) -> float:
        """At a typical output, in the round where that is largest."""
        limits = [
            [judged.limit for judged in of_round if judged.pair.phase in ("forward", "loss", "watch", "saved")]
            for of_round in self._judged
        ]
        return max((median(of_round) for of_round in limits if of_round), default=FLOOR)

    def agreeing(self) -> list[Pair]:
        return [judged.pair for judged in self._all() if not judged.differs]

    def _all(self) -> Iterator[JudgedDistance]:
        for of_round in self._judged:
            yield from of_round

    def _place(self, judged: JudgedDistance) -> str:
        return place_of(self._rounds[judged.position.round], judged.pair)

    # Results.

    def _moves_weights(self, number: int) -> bool:
        weights = [judged.pair for judged in self._judged[number] if judged.pair.phase == "parameter"]
        return any(pair not in self.updates or np.any(self.updates[pair]) for pair in weights)

    def _weights_correspond(self, number: int) -> bool:
        """Otherwise the two models may still be one function, such as with a batch norm folded in."""
        alone = self._rounds[number].alone
        if any(value.first.phase == "gradient" and is_state(value.first) for side in SIDES for value in alone[side]):
            return False
        weights = [judged.pair for judged in self._judged[number] if judged.pair.phase == "parameter"]
        return not any(pair.first.name in self._unlike_at_start for pair in weights)

    def _is_result(self, judged: JudgedDistance) -> bool:
        value, number = judged.pair.first, judged.position.round
        if value.phase in ("parameter", "buffer", "final"):
            # A final value's name begins with its model's class.
            name = value.name.partition(".")[2] if value.phase == "final" else value.name
            return name not in self._unlike_at_start
        if value.phase in ("watch", "saved"):
            return True
        if value.phase == "forward" and not value.inner and value.no_grad:
            return True
        is_output = (value.phase == "forward" and not value.inner) or value.name == RETURNED_GRADIENT
        return (is_output or value.phase in ("gradient", "exported")) and not self._moves_weights(number)

    def _differing_results(self) -> Iterator[JudgedDistance]:
        for number, of_round in enumerate(self._judged):
            outputs = _outputs(of_round)
            if not self._weights_correspond(number) and not _show_one_function(outputs):
                yield from (judged for judged in outputs if judged.differs)
            for judged in of_round:
                if judged.differs and self._is_result(judged):
                    yield judged
                elif self._is_out_of_order(judged) and self._is_result(judged):
                    yield replace(judged, pair=replace(judged.pair, in_any_order=False))

    def _is_out_of_order(self, judged: JudgedDistance) -> bool:
        """Whether it has the same values in other places, for no reason in the run's weights or inputs."""
        pair = judged.pair
        if not pair.distance.rearranged or None in (pair.baseline.shape, pair.candidate.shape):
            return False
        if pair.phase in ("saved", "final"):
            rearranged = (other.pair for other in self._all() if other.pair.distance.rearranged)
            return not any(one.phase in _WEIGHTS and one.baseline.count == pair.baseline.count for one in rearranged)
        if is_state(pair.first) or pair.baseline.shape != pair.candidate.shape:
            return False
        of_round = self._judged[judged.position.round]
        return not any(other.pair.phase == "input" and other.pair.distance.rearranged for other in of_round)

    def _lack_of_results(self, number: int, paired: PairedRound) -> str | None:
        of_round = self._judged[number]
        advice = "Pair modules with --map, or mark what corresponds with reprotrack.watch."
        ours, theirs = ({one.label: one.count for one in paired.alone[side] if _is_shipped(one)} for side in SIDES)
        for label in sorted(ours.keys() & theirs.keys()):
            return (
                f"In step {paired.step}, {label} gives {ours[label]:,} values in the baseline and {theirs[label]:,} in "
                "the candidate. Check that both work on the same samples, with the same padding."
            )
        unsaved, only_saved = (
            [one.label for one in paired.alone[side] if one.first.phase == "saved"] for side in SIDES
        )
        if unsaved and not only_saved and any(pair.phase == "saved" for pair in paired.pairs):
            return (
                f"Both runs save tensors in step {paired.step}, but the candidate leaves out {first_few(unsaved, 3)}."
            )
        if not self._weights_correspond(number):
            if len(self._rounds) > 1 and _show_one_function(_outputs(of_round)):
                return None
            return f"In step {paired.step}, neither the weights nor the outputs of the two runs correspond. {advice}"
        if any(judged.pair.phase == "parameter" for judged in of_round) or number > 0:
            return None
        lone_outputs = [
            [value for value in paired.alone[side] if value.first.phase == "forward" and not value.first.inner]
            for side in SIDES
        ]
        if all(lone_outputs):
            names = " and ".join(values[0].label for values in lone_outputs)
            return f"In step {paired.step}, no value corresponds to the outputs {names}. {advice}"
        if not any(map(self._is_result, of_round)):
            return f"In step {paired.step}, the runs have no output or weight that corresponds. {advice}"
        return None

    def _is_made_good(self, judged: JudgedDistance) -> bool:
        """Whether something that depends on it agrees again."""
        value, (number, place) = judged.pair.first, judged.position
        if self._is_result(judged):
            return False
        of_round = self._judged[number]
        gradients = [other for other in of_round if other.pair.phase == "gradient"]
        weights = [other for other in of_round if other.pair.phase == "parameter"]
        if not value.no_grad:
            if gradients and not any(other.differs for other in gradients):
                return True
            if self._moves_weights(number) and not any(other.differs for other in weights):
                return True
        if value.phase == "loss":
            return _is_only_scaled(judged, gradients)
        if value.phase == "gradient":
            return False
        later = of_round[place + 1 :]
        own = [] if value.phase == "forward" else [value.name]
        for module in (*own, *enclosing_names(value.name)):
            outputs = _next_outputs(module, value.no_grad if value.phase != "init" else None, later)
            if outputs and not any(other.differs for other in outputs):
                return True
        return False


def _is_shipped(value: Value) -> bool:
    """Not a number that is watched once for each micro-batch."""
    first = value.first
    is_output = first.phase == "forward" and first.no_grad and not first.inner
    return is_output or first.phase == "saved" or (first.phase == "watch" and value.count > len(value.parts))


def _outputs(of_round: list[JudgedDistance]) -> list[JudgedDistance]:
    return [j for j in of_round if j.pair.phase == "loss" or (j.pair.phase == "forward" and not j.pair.first.inner)]


def _show_one_function(outputs: list[JudgedDistance]) -> bool:
    """All the models' outputs agree, or else the losses do."""
    by_phase = ([judged for judged in outputs if judged.pair.phase == phase] for phase in ("forward", "loss"))
    return any(alike and not any(judged.differs for judged in alike) for alike in by_phase)


def _next_outputs(module: str, no_grad: bool | None, later: list[JudgedDistance]) -> list[JudgedDistance]:
    """Of one call."""
    outputs = [
        judged
        for judged in later
        if (judged.pair.phase, judged.pair.first.name) == ("forward", module)
        and no_grad in (None, judged.pair.first.no_grad)
    ]
    return [judged for judged in outputs if judged.pair.first.call == outputs[0].pair.first.call]


def _is_only_scaled(loss: JudgedDistance, gradients: list[JudgedDistance]) -> bool:
    """Whether some gradient agrees, or the loss is scaled by a power of two that they lack, as by a GradScaler."""
    if any(not judged.differs and judged.pair.baseline.norm for judged in gradients):
        return True
    factor = factor_of(loss.pair)
    if not factor or factor < 0 or abs(math.log2(factor) - round(math.log2(factor))) > FLOOR:
        return False
    factors = [factor_of(judged.pair) for judged in gradients if judged.pair.baseline.norm]
    if common_factor(factors):  # they show it, but were clipped
        return False
    shown = [relative(judged.pair.candidate.norm, judged.pair.baseline.norm) for judged in gradients]
    return bool(shown) and abs(median(shown) - 1) < abs(median(shown) - factor)


def factor_of(pair: Pair) -> float | None:
    ours, theirs = pair.baseline.sketch, pair.candidate.sketch
    return None if ours is None or theirs is None else fitted_factor(ours, theirs)

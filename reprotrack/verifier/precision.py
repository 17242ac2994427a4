"""Does each run, with the kernels that it really used, compute its own mathematics as well as its dtypes allow?"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from reprotrack.observed.trial.probe.log import roundoff
from reprotrack.results.comparison import Side
from reprotrack.verifier.findings import Excess, PairPosition, place_of
from reprotrack.verifier.mathematics import MathematicsCheck
from reprotrack.verifier.pairing import Pair, PairedRound
from reprotrack.verifier.reruns import OTHER, SIDES, LocalError, SideLogs
from reprotrack.verifier.rounds import is_state
from reprotrack.verifier.values import Value

_TIMES = 10  # the other run's error, or the least that is allowed for
_USUAL_TIMES = 4  # where the other run's error is itself that of many roundings, as over a whole compiled model
_FEW = 16  # values
_LUCK = 100  # more for a single number, whose error in the other run can be near 0 by chance
_FULL_PRECISION = roundoff("float32")
_ROUNDINGS_OF_A_SUM = 16  # float32 also adds in float32, where half precision adds in float32 and rounds once
_OF_AN_UPDATE = 1e-5  # Adam's bias correction, 1 - 0.999, loses this much in float32
_NEGLIGIBLE = 1e-6  # of a typical gradient: such a one is 0 in truth, and has no relative error
_BLIND = 0.01  # a relative error beside which no fault would stand out
_BLIND_IN_HALF = 0.1
_OTHER_MASK = 0.02  # the least relative error that other random numbers cause
_BEYOND_FLIPS = 0.5  # the most that flipped choices cause in half precision


@dataclass(frozen=True)
class _JudgedError:
    pair: Pair
    position: PairPosition
    side: Side
    local: LocalError
    allowed: float  # past this it is a fault
    usual: float  # and past this a doubt

    @property
    def exceeds(self) -> bool:
        return self.local.relative > self.allowed

    @property
    def is_half(self) -> bool:
        return roundoff(self.pair.of(self.side).declared) > _FULL_PRECISION

    @property
    def site(self) -> object:
        return self.side, _site_of(self.pair)


def _site_of(pair: Pair) -> object:
    return pair.phase, pair.first.name, pair.first.path


class PrecisionCheck:
    """Judges the local errors that the runs which follow have measured; see observed/trial/probe/follower.py.

    How large a local error may be depends on the module: a long sum or a subtraction of near numbers has a larger one.
    The other run is the yardstick for that, scaled up if this one declares a coarser format. So a fault is an error
    many times the other run's at the same site, and many times one rounding.

    Two things cause such an error without any fault, and give a doubt instead. A kernel may draw other random numbers
    than plain operators do. And rounding may flip a choice between two near values, though only now and then.
    """

    def __init__(self, rounds: list[PairedRound], logs: dict[Side, SideLogs], mathematics: MathematicsCheck) -> None:
        self._rounds = rounds
        self._logs = logs
        self._updates = mathematics.updates
        self._worst: dict[object, float] = defaultdict(
            float
        )  # relative errors, by side and site, and by side and phase
        measured = [item for number in range(len(rounds)) for item in self._measure(number, mathematics)]
        self._judged = [
            _JudgedError(pair, position, side, local, *self._limits(pair, side))
            for pair, position, side, local in measured
        ]

    def fault(self) -> Excess | None:
        doubtful_rounds = set()
        for judged in self._judged:
            if not judged.exceeds or judged.position.round in doubtful_rounds:
                continue
            if self._excuse(judged):
                doubtful_rounds.add(judged.position.round)  # the gradients that follow inherit it
            else:
                return Excess("precision", judged.position, judged.local.relative, judged.allowed, judged.side)
        return None

    def doubt(self) -> str | None:
        for judged in self._judged:
            where = f"At {place_of(self._rounds[judged.position.round], judged.pair)}, the {judged.side}"
            off = f"{where} is {judged.local.relative:.0e} from what its mathematics gives for the same inputs"
            if judged.exceeds:
                return f"{off}. {self._excuse(judged) or 'That may follow from an earlier flipped choice.'}"
            if judged.local.relative > judged.usual:
                return f"{off}. That is several times the other run's error, yet too little to call it a fault."
            blind = _BLIND_IN_HALF if judged.is_half else _BLIND
            if judged.local.relative > blind and judged.pair.phase == "forward":
                cause = "Its kernel draws other random numbers" if judged.local.drew else "The other run is as far off"
                return f"{off}. {cause}, so a wrong kernel would not stand out."
        for number, paired in enumerate(self._rounds):
            if doubt := self._lack_of_errors(number, paired):
                return doubt
        return None

    def smallest_fault(self) -> float:
        """At a typical output of the run with the coarser format."""
        outputs = [judged for judged in self._judged if judged.pair.phase == "forward"] or self._judged
        by_side = ([judged.usual for judged in outputs if judged.side == side] for side in SIDES)
        return max(median(limits) for limits in by_side if limits)

    def _measure(
        self, number: int, mathematics: MathematicsCheck
    ) -> Iterator[tuple[Pair, PairPosition, Side, LocalError]]:
        paired = self._rounds[number]
        negligible = _NEGLIGIBLE * _typical_gradient(paired)
        for place, pair in enumerate(paired.pairs):
            position = PairPosition(number, place)
            errors = {side: self._logs[side].local_error(pair.of(side).parts) for side in SIDES}
            is_zero = pair.phase == "gradient" and pair.baseline.norm <= negligible * math.sqrt(pair.baseline.count)
            if is_zero or pair.phase == "argument" or None in errors.values():
                continue
            for side in reversed(SIDES):
                local = errors[side]
                assert local
                if math.isfinite(local.relative):
                    for key in (side, _site_of(pair)), (side, pair.phase):
                        self._worst[key] = max(self._worst[key], local.relative)
                yield pair, position, side, local

    def _limits(self, pair: Pair, side: Side) -> tuple[float, float]:
        own, others = (roundoff(pair.of(one).declared) for one in (side, OTHER[side]))
        coarser_by = max(1.0, own / others) if others else 1.0
        yardstick = self._worst[OTHER[side], _site_of(pair)] * coarser_by
        least = own / 2 if own > _FULL_PRECISION else _ROUNDINGS_OF_A_SUM * own
        if pair.phase == "parameter" and own <= _FULL_PRECISION:
            update = math.sqrt(np.mean(np.square(self._updates[pair]))) if pair in self._updates else 0.0
            least = own * (2 + _OF_AN_UPDATE / _FULL_PRECISION * min(1.0, update / (pair.baseline.norm or 1.0)))
        luck = _LUCK ** (1 / pair.baseline.count) if pair.baseline.count < _FEW else 1
        allowed = _TIMES * max(least, yardstick)
        return luck * allowed, luck * min(allowed, max(2 * _TIMES * least, _USUAL_TIMES * yardstick))

    def _excuse(self, judged: _JudgedError) -> str | None:
        local = judged.local
        if not math.isfinite(local.relative):
            return None
        if local.drew and local.relative > _OTHER_MASK:
            return "Random numbers are drawn there, and a fused or compiled kernel draws other ones."
        if not local.chose:
            return None
        at_site = [other for other in self._judged if other.site == judged.site and other.position >= judged.position]
        outcomes = Counter(other.exceeds for other in at_site)
        is_steady = outcomes[True] > max(1, outcomes[False])
        if is_steady and not (judged.is_half and local.relative < _BEYOND_FLIPS):
            return None
        return "Rounding may have flipped a choice there, as of a ReLU or a top-k."

    def _lack_of_errors(self, number: int, paired: PairedRound) -> str | None:
        measured = {id(judged.pair) for judged in self._judged if judged.position.round == number}
        for pair in paired.pairs:
            is_needed = pair.phase == "parameter" or (pair.phase == "forward" and not pair.first.inner)
            if is_needed and id(pair) not in measured and pair.how == "name":
                return (
                    f"At {place_of(paired, pair)}, a run takes another path with its own kernels than without "
                    "rounding, so its kernels could not be checked."
                )
        for side in SIDES:
            for value in paired.alone[side]:
                if doubt := self._doubt_of_lone(paired, side, value):
                    return doubt
        return None

    def _doubt_of_lone(self, paired: PairedRound, side: Side, value: Value) -> str | None:
        """A value that the other run lacks has no yardstick but the worst of its phase."""
        local = self._logs[side].local_error(value.parts)
        if local is None or not value.norm or (value.first.phase == "gradient" and not is_state(value.first)):
            return None
        worst = max(self._worst[one, value.first.phase] for one in SIDES)
        if local.relative <= _TIMES * max(worst, _ROUNDINGS_OF_A_SUM * roundoff(value.declared)):
            return None
        return (
            f"At step {paired.step}, {value.first.phase}, {value.label}, the {side} is {local.relative:.0e} from what "
            f"its mathematics gives, and the {OTHER[side]} has no such value to measure that against."
        )


def _typical_gradient(paired: PairedRound) -> float:
    """The root mean square of all its elements."""
    gradients = [pair.baseline for pair in paired.pairs if pair.phase == "gradient"]
    return math.sqrt(sum(value.norm**2 for value in gradients) / max(1, sum(value.count for value in gradients)))

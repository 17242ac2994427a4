"""What each of the three checks can find."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from reprotrack.results.comparison import Side
from reprotrack.results.verification import FaultKind
from reprotrack.verifier.pairing import Pair, PairedRound


class PairPosition(NamedTuple):
    round: int  # among those that were checked
    place: int  # among that round's pairs


@dataclass(frozen=True)
class Excess:
    """A pair with more of an error than rounding explains. Both errors are relative."""

    kind: FaultKind
    position: PairPosition
    error: float
    allowed: float
    side: Side | None = None

    def pair_in(self, rounds: list[PairedRound]) -> Pair:
        return rounds[self.position.round].pairs[self.position.place]


class Undecided(Exception):
    """Its message is the reason, as a sentence."""

    def __init__(self, reason: str, *advice: str) -> None:
        super().__init__(reason)
        self.advice = advice


def place_of(paired: PairedRound, pair: Pair) -> str:
    label = pair.candidate.label
    return f"step {paired.step}, {pair.phase}" + ("" if label == pair.phase else f", {label}")

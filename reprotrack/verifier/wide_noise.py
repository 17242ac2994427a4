"""How far apart two wide reruns may be at a site, though their mathematics is the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from reprotrack.observed.trial.probe.log import roundoff
from reprotrack.results.comparison import Side
from reprotrack.verifier.findings import PairPosition
from reprotrack.verifier.pairing import Pair
from reprotrack.verifier.reruns import SIDES, SideLogs
from reprotrack.verifier.rounds import is_state
from reprotrack.verifier.values import Value, relative

# A constant that went through float32 outside torch moves a value by less than this. Such a change is rounding,
# though no rerun can take it away.
FLOOR = 1e-7
FLOOR_FOR_FLOAT64 = 1e-11
# What a run is given has been through more of that: another processor's random numbers, or numpy's arithmetic.
_FLOOR_OF_GIVEN = {"input": 1e-6, "init": 1e-5}
_MARGIN = 1000  # over the noise that is expected
_MOST_GAPS = 10  # but no more than this many times the runs' own noise
_SWAMPED = 0.3  # a relative noise at which it has stopped growing with its source


@dataclass(frozen=True)
class JudgedDistance:
    pair: Pair
    position: PairPosition
    limit: float  # relative; up to here the pair agrees
    is_swamped: bool  # a distance past the limit may be noise all the same

    @property
    def differs(self) -> bool:
        return self.pair.distance.relative > self.limit


class WideNoise:
    """Show it every pair, in the order of computation.

    A site's *gap* is the distance between a run as it ran and its wide rerun. The wide rerun amplifies its own
    rounding just as much, so its noise is the gap times the *leak*: the size of its rounding over that of the run's.
    The leak grows once some narrow rounding has got in, such as that of a Triton kernel or of the data.
    """

    def __init__(self, logs: dict[Side, SideLogs], wide: str) -> None:
        self.updates: dict[Pair, tuple[np.ndarray, np.ndarray]] = {}  # the sketches of each side's change of a weight
        self._logs = logs
        self._wide = wide
        self._leak = 0.0
        self._given = 0.0  # the largest relative distance that was let pass in an input or an initial weight
        self._last_gap = 0.0
        self._weights: dict[tuple[Side, str, str], np.ndarray] = {}  # the latest sketch, by side, trace and name

    def judge(self, pair: Pair, position: PairPosition) -> JudgedDistance:
        size = pair.distance.relative
        own_rounding = max(roundoff(pair.of(side).declared) for side in SIDES) or roundoff("float32")
        gap = max(self._gap(pair), own_rounding / 2)
        unwidened = [part.unwidened for side in SIDES for part in pair.of(side).parts]
        leak = max(self._leak, max(map(roundoff, [self._wide, *unwidened])) / own_rounding)
        noise = max(min(gap, 1) * min(_MOST_GAPS, _MARGIN * leak), 2 * self._given)
        floor = max(self._floor(pair), _FLOOR_OF_GIVEN.get(pair.phase, 0.0))
        is_swamped = (gap > _SWAMPED and size < _MOST_GAPS * gap) or size < _MOST_GAPS**2 * self._given
        if size <= floor and (pair.phase == "init" or not is_state(pair.first)):
            self._leak = max(self._leak, size / gap)
            if pair.phase in _FLOOR_OF_GIVEN and size > FLOOR:
                self._given = max(self._given, size)
        return JudgedDistance(pair, position, max(floor, noise), is_swamped)

    def _gap(self, pair: Pair) -> float:
        """Where no native run shows the site, as inside compiled code, the last one that it showed stands in."""
        gaps = [gap for side in SIDES if (gap := self._logs[side].gap(pair.of(side).parts)) is not None]
        if gaps and not is_state(pair.first):
            self._last_gap = max(gaps)
        return max(gaps, default=self._last_gap)

    def _floor(self, pair: Pair) -> float:
        """A weight is judged by its update, which is much smaller."""
        if pair.phase not in ("init", "parameter"):
            return FLOOR
        ours, theirs = (self._update(side, pair.of(side)) for side in SIDES)
        if ours is None or theirs is None or pair.phase == "init":
            return FLOOR
        self.updates[pair] = ours, theirs
        size = math.sqrt(max(np.mean(ours**2), np.mean(theirs**2)))
        share = min(1.0, relative(size, pair.baseline.norm or pair.candidate.norm))
        return max(FLOOR * share, FLOOR_FOR_FLOAT64)

    def _update(self, side: Side, value: Value) -> np.ndarray | None:
        changes = []
        for part in value.parts:
            key, sketch = (side, part.trace, part.name), np.array(part.summary.sketch)
            changes.append(sketch - self._weights[key] if key in self._weights else None)
            self._weights[key] = sketch
        known = [change for change in changes if change is not None]
        return np.sum(known, 0) if len(known) == len(changes) else None

"""The evidence that a script disagrees with itself."""

from __future__ import annotations

from dataclasses import dataclass

from reprotrack.explainer.positions import Position
from reprotrack.explainer.search import Knobs
from reprotrack.explainer.timeline import Timeline
from reprotrack.observed.trial.entropy import Sighting
from reprotrack.results.comparison import Divergence, Side
from reprotrack.schema.record import Record


@dataclass(frozen=True)
class Disagreement:
    """Between two trials that differ in their draw alone."""

    set_back: Knobs  # in both trials
    at: Divergence
    draws: tuple[int, int]
    first: Record
    second: Record
    sightings: tuple[Sighting, ...]  # where the second trial took chance from

    @property
    def side(self) -> Side:
        return "baseline" if self.set_back else "candidate"

    def position_in(self, timeline: Timeline) -> Position:
        return timeline.locate(self.at, self.first)


def changed_seeds(first: Record, second: Record) -> list[str]:
    """Without the seed of Python's hashes, which the draw itself sets."""
    seeds = [name for name in first.facts if name.startswith("seed.") and name != "seed.hash"]
    return [name for name in seeds if name in second.facts and second.facts[name].value != first.facts[name].value]

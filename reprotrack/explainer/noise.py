"""The evidence that a script disagrees with itself."""

from __future__ import annotations

from dataclasses import dataclass

from reprotrack.explainer.positions import Position
from reprotrack.explainer.search import Knobs
from reprotrack.explainer.timeline import Timeline
from reprotrack.observed.trial.sightings import Sighting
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
    sightings: tuple[tuple[Sighting, ...], tuple[Sighting, ...]]  # where each took chance from

    @property
    def side(self) -> Side:
        return "baseline" if self.set_back else "candidate"

    @property
    def changing_seeds(self) -> tuple[str, ...]:
        """The lines that gave one seed in each trial, and not the same. A constant must not replace several seeds."""
        first, second = map(_seeds_by_line, self.sightings)
        return tuple(
            line
            for line, seeds in first.items()
            if len(seeds) == len(second.get(line, ())) == 1 and seeds != second[line]
        )

    def position_in(self, timeline: Timeline) -> Position:
        return timeline.locate(self.at, self.first)


def _seeds_by_line(sightings: tuple[Sighting, ...]) -> dict[str, set[str]]:
    seeds: dict[str, set[str]] = {}
    for sighting in sightings:
        if sighting.source == "fixed-seeds":
            seeds.setdefault(sighting.place, set()).add(sighting.value)
    return seeds


def changed_seeds(first: Record, second: Record) -> list[str]:
    """Without the seed of Python's hashes, which the draw itself sets."""
    seeds = [name for name in first.facts if name.startswith("seed.") and name != "seed.hash"]
    return [name for name in seeds if name in second.facts and second.facts[name].value != first.facts[name].value]

"""The search for the fewest remedies that make reruns agree, and the checks that their agreement means something."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reprotrack.explainer.noise import Disagreement
from reprotrack.explainer.positions import NOWHERE, Position, Reach
from reprotrack.explainer.remedies import other_remedies, remedied
from reprotrack.explainer.search import Knobs, Search, SearchLog, SearchResult, Tier
from reprotrack.explainer.timeline import Timeline
from reprotrack.schema.record import Record
from reprotrack.trials.launcher import Rerun
from reprotrack.trials.recipe import Recipe
from reprotrack.trials.runner import TrialRequest, TrialRunner

_FILL = "backend.deterministic_fill_memory"


class RemedyOracle:
    """The Oracle of the search for remedies. Its knobs are remedies, and each of its trials is a pair of reruns.

    The pair has the two draws that disagreed, and reaches as far as its two reruns agree with each other. Agreement can
    also come from luck or from NaN, so what the search finds has to be checked.
    """

    def __init__(
        self,
        runner: TrialRunner,
        recipe: Recipe,
        noise: Disagreement,
        likely: Sequence[str],
        timeline: Timeline,
        horizon: Position,
    ) -> None:
        """`recipe` is that of the trials that disagreed. The `likely` remedies are tried first."""
        self._runner = runner
        self._recipe = recipe
        self._noise = noise
        self._likely = likely
        self._timeline = timeline
        self._numbering = timeline.numbering
        self._firsts: dict[Knobs, Record] = {}  # of each pair
        self.horizon = horizon

    def search(self) -> SearchResult:
        return Search(self, SearchLog.diverging_at(self._noise.position_in(self._timeline))).run()

    def tiers(self, found: Knobs) -> list[Tier]:
        return [Tier(self._likely), Tier(other_remedies(self._noise, self._likely), likely=False)]

    def trial(self, knobs: Knobs, goal: Position) -> Reach:
        """Always to the horizon, since a pair that stopped sooner would have to be run again."""
        one_draw, other_draw = self._noise.draws
        recipe = self._recipe_with(knobs, one_draw)
        first = self._runner.run(recipe, self._request(recipe, self.horizon)).record
        if first is None or not self._numbering.got_to(first, self._noise.at):
            return NOWHERE
        self._firsts[knobs] = first
        second = self._rerun(first, replace(recipe, draw=other_draw), self.horizon)
        if second is None:
            return NOWHERE
        if at := self._numbering.divergence(first, second):
            return Reach(self._timeline.locate(at, first), "diverged")
        if self._numbering.have_same_sites(first, second):
            return Reach(Position.start_of(self.horizon.step + 1), "stopped")
        return NOWHERE

    def parts_of(self, knob: str) -> list[str]:
        return []

    def doubt(self, knobs: Knobs, position: Position) -> None:
        """A divergence within a pair is noise already, so there is nothing to rule out."""

    def rests_on_filled_memory(self, knobs: Knobs) -> bool:
        """Deterministic algorithms also fill new memory with NaN. If the numbers change without that, they read it."""
        recipe = self._recipe_with(knobs, self._noise.draws[0])
        if "backend.deterministic_algorithms" not in recipe.settings:
            return False
        unfilled = replace(recipe, remedies=(*recipe.remedies, "unfilled-memory"))
        return self._agrees(knobs, unfilled.with_settings({_FILL: ((0, "False"),)})) is False

    def spoils_the_loss(self, knobs: Knobs) -> bool:
        """Whether a loss that was finite without the remedies is not with them."""
        trial, plain = self._firsts[knobs], self._noise.first
        for key in trial.traces.keys() & plain.traces.keys():
            steps = min(trial.traces[key].whole_steps, plain.traces[key].whole_steps)
            ours, theirs = (np.isfinite(record.traces[key].losses(0, steps).sums) for record in (trial, plain))
            if (theirs & ~ours).any():
                return True
        return False

    def holds_in_repeats(self, knobs: Knobs, repeats: int) -> bool:
        """Where noise has few outcomes, one of the many pairs of a search may have agreed by luck."""
        after = max(self._noise.draws) + 1
        draws = range(after, after + repeats)
        return all(self._agrees(knobs, self._recipe_with(knobs, draw)) for draw in draws)

    def _agrees(self, knobs: Knobs, recipe: Recipe) -> bool | None:
        """With the pair that had these remedies, up to where the noise began. None if it did not get there."""
        first, start = self._firsts[knobs], self._noise.position_in(self._timeline)
        second = self._rerun(first, recipe, start)
        at = self._numbering.divergence(first, second)
        if at and self._timeline.locate(at, first) <= start:
            return False
        if not self._numbering.got_to(second, self._noise.at):
            return None
        return True

    def _recipe_with(self, knobs: Knobs, draw: int) -> Recipe:
        return replace(remedied(self._recipe, knobs, self._noise), draw=draw)

    def _request(self, recipe: Recipe, goal: Position) -> TrialRequest:
        stop_after = self._timeline.stop_after(goal, self._numbering.start_of(self._noise.first))
        return TrialRequest("remedy", self._noise.side, recipe.remedies, stop_after)

    def _rerun(self, first: Record, recipe: Recipe, goal: Position) -> Record | None:
        def describe(second: Rerun) -> str:
            if at := self._numbering.divergence(first, second.record):
                return f"differs from its own rerun at step {at.step}"
            return second.error or "matches its own rerun"

        until = self._numbering.parts_from(first)
        return self._runner.run(recipe, self._request(recipe, goal), describe=describe, until=until).record

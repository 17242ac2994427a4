"""Turns the search's questions into trials, toward the baseline or back toward the candidate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from reprotrack.diff.divergence import first_divergence
from reprotrack.explainer.noise import Disagreement
from reprotrack.explainer.search import Knobs, Position, Reach, Tier
from reprotrack.explainer.timeline import Timeline, just_before
from reprotrack.results.explanation import Purpose, Trial
from reprotrack.trials.knob_set import KnobSet
from reprotrack.trials.runner import Rerun, TrialRunner


def reach_text(reach: Reach, rerun: Rerun, toward: str) -> str:
    step = reach.position[0]
    if reach.end == "crashed":
        return f"ended in step {step}: {rerun.error or 'the script stopped before the recorded run did'}"
    if reach.end == "diverged":
        return f"differs from {toward} at step {step}"
    return f"matches {toward} through step {step - 1}"


class Direction:
    """The Oracle of one search.

    Toward the baseline, a knob that is turned has the baseline's value. In the other direction `everything` is set
    back to begin with, and a knob that is turned has the candidate's value again.
    """

    def __init__(
        self,
        bench: TrialRunner,
        panel: KnobSet,
        timeline: Timeline,
        horizon: Position,
        tiers: Callable[[Knobs], Iterable[Tier]],
        everything: Knobs | None = None,
    ) -> None:
        self._bench, self._panel, self._tiers, self._everything = bench, panel, tiers, everything
        self.timeline, self.horizon = timeline, horizon
        self.reruns: dict[Knobs, Rerun] = {}  # the last of each set, all with the first draw
        self.noise: Disagreement | None = None  # the earliest seen
        self._repeats: dict[tuple[Knobs, int], Position] = {}

    def tiers(self, found: Knobs) -> Iterator[Tier]:
        yield from self._tiers(found)

    def set_back(self, knobs: Knobs) -> Knobs:
        return knobs if self._everything is None else self._everything - knobs

    def trial(self, knobs: Knobs, goal: Position, purpose: Purpose | None = None) -> Reach:
        forward = self._everything is None
        reaches = []

        def judge(rerun: Rerun) -> str:
            reaches.append(self.timeline.reach(rerun.record, goal))
            return reach_text(reaches[0], rerun, "the baseline" if forward else "the candidate")

        entry = self.entry(purpose or ("search" if forward else "reverse"), knobs, goal)
        recipe = self._panel.recipe(self.set_back(knobs))
        self.reruns[knobs] = self._bench.run(recipe, entry, judge, follow=self.timeline.reference)
        return reaches[0]

    def doubt(self, knobs: Knobs, position: Position) -> None:
        self.repeat(knobs, position, draws=1)

    def repeat(self, knobs: Knobs, goal: Position, *, draws: int) -> Disagreement | None:
        """Reruns a trial with other draws, until one disagrees with it by `goal`."""
        first = self.reruns.get(knobs)
        if not (first and first.record and self._covers(first, goal)):
            entry = self.entry("control", knobs, goal)
            first = self._bench.run(self._panel.recipe(self.set_back(knobs)), entry, lambda run: run.error or "ran")
        for draw in range(2, 2 + draws):
            if first.record is None or self._repeats.get((knobs, draw), (-1, 0))[0] >= goal[0]:
                continue
            self._repeats[knobs, draw] = goal
            if found := self._disagreement(knobs, first, draw, goal):
                return found
        return None

    def entry(self, purpose: Purpose, knobs: Knobs, goal: Position) -> Trial:
        """With nothing set back, a trial is the candidate, whichever way it was arrived at."""
        unchanged = self._everything is None or (purpose != "reverse" and not self.set_back(knobs))
        changes = self.set_back(knobs) if unchanged else knobs
        names = tuple(name for name in self._panel.knobs if name in changes)
        return Trial(0, purpose, "candidate" if unchanged else "baseline", names, self.timeline.stop_after(goal), "")

    def _covers(self, rerun: Rerun, goal: Position) -> bool:
        assert rerun.record
        stopped = any(note.slug == "stopped-early" for note in rerun.record.notes)
        return not stopped or rerun.record.steps > goal[0]

    def _disagreement(self, knobs: Knobs, first: Rerun, draw: int, goal: Position) -> Disagreement | None:
        record, back = first.record, self.set_back(knobs)
        assert record

        def judge(rerun: Rerun) -> str:
            at = rerun.record and first_divergence(record, rerun.record)
            return f"differs from its own rerun at step {at.step}" if at else rerun.error or "matches its own rerun"

        recipe = replace(self._panel.recipe(back), draw=draw)
        second = self._bench.run(recipe, self.entry("control", knobs, goal), judge, follow=record)
        at = second.record and first_divergence(record, second.record)
        if not at:
            return None
        found = Disagreement(back, "baseline" if back else "candidate", at, (1, draw), record, second)
        position = self.timeline.locate(at, record)
        if position <= self.horizon:
            self.horizon, self.noise = just_before(position), found
        return found

"""The order of the trials: the control, the search, the other direction, and the operator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reprotrack.diff.compare import compare_records
from reprotrack.diff.divergence import first_divergence
from reprotrack.explainer.direction import Direction
from reprotrack.explainer.noise import Disagreement, changed_seeds, remedied, remedy_search
from reprotrack.explainer.operators import Replay, Traced, find_operator
from reprotrack.explainer.search import Finding, Knobs, Position, Reach, Search, Tier
from reprotrack.explainer.timeline import STEP_END, Timeline, just_before
from reprotrack.results.comparison import Comparison, Divergence, Suspect
from reprotrack.results.explanation import Outcome, Side, Trial
from reprotrack.schema.record import Record
from reprotrack.trials.knob import Depth
from reprotrack.trials.knob_set import KnobSet
from reprotrack.trials.runner import Rerun, TrialRunner

NOTHING: Knobs = frozenset()
_CHEAP_SECONDS = 15.0  # of further steps: less than a few more processes take to start
_REPAIRS = 3


@dataclass
class Findings:
    """Filled in as the trials go, so that what is known can be told at any moment."""

    outcome: Outcome | None = None
    forward: Finding | None = None
    reverse: Finding | None = None
    noise: Disagreement | None = None
    remedies: Knobs | None = None  # None until they were searched
    drift: list[Suspect] = field(default_factory=list)  # between the candidate's record and its rerun
    changed_seeds: list[str] = field(default_factory=list)
    untaken: list[str] = field(default_factory=list)  # needed for the match, yet not in the trial's record
    traced: Traced | None = None
    notes: list[str] = field(default_factory=list)


class Explainer:
    def __init__(
        self,
        baseline: Record,
        candidate: Record,
        comparison: Comparison,
        panel: KnobSet,
        bench: TrialRunner,
        steps: int | None,
    ) -> None:
        self.baseline, self.candidate, self.comparison = baseline, candidate, comparison
        self.panel, self.bench, self.findings = panel, bench, Findings()
        toward, self._back = Timeline(baseline, candidate), Timeline(candidate, baseline)
        self.end = min(toward.end, (steps - 1, STEP_END)) if steps else toward.end
        self._first_step: Position = (toward.first[0], STEP_END)
        # Half the time must be left for all the other trials.
        self.affordable = 2 * toward.seconds(self.end) < bench.seconds_left
        self.forward = Direction(bench, panel, toward, self.end if self.affordable else self._first_step, self._tiers)
        self.control = Direction(bench, panel, self._back, self.end, lambda _: (), NOTHING)
        self.search = Search(self.forward, {NOTHING: Reach(toward.first, "diverged")})
        self.control_reach: Reach | None = None

    def run(self, *, operators: bool) -> None:
        found = self.findings
        operators = operators and any(name.partition("@")[0] == "package.torch" for name in self.candidate.facts)
        if self._reproduce_candidate():
            found.outcome = self._explain(operators)
        if found.outcome == "nondeterministic" and found.noise:
            self._remedy(found.noise)
            if operators and found.noise.noise(self.panel.base, found.remedies or ()).kind in ("kernel", "unknown"):
                self._trace_noise(found.noise)

    @property
    def widest(self) -> Knobs:
        """Of the trials that ran, the one with most set back."""
        ran = (knobs for knobs, reach in self.search.known.items() if reach.end != "crashed")
        return max(ran, key=len)

    def rerun_of(self, knobs: Knobs) -> Rerun | None:
        return (self.forward if knobs else self.control).reruns.get(knobs)

    @property
    def untestable(self) -> list[str]:
        """The suspects that no trial can clear."""
        return [s.id for s in self.comparison.suspects if s.id in self.panel.fixed or s.id in self.search.breaking]

    def _cheaply_beyond(self, position: Position, limit: Position) -> Position:
        """`limit` if getting there takes little longer, else the end of the step."""
        extra = self._back.seconds(limit) - self._back.seconds(position)
        return limit if extra <= _CHEAP_SECONDS else min(limit, (position[0], STEP_END))

    def _reproduce_candidate(self) -> bool:
        found, repairs = self.findings, 0
        while True:
            self.control_reach = reach = self.control.trial(NOTHING, self._first_step, "control")
            rerun = self.control.reruns[NOTHING]
            if reach.position > self._back.first:
                return True
            if repairs < _REPAIRS and self.panel.repair(rerun.record, rerun.error):
                repairs += 1
            elif not (reach.end == "crashed" and _may_be_the_shield(rerun.error) and self.bench.change_shield()):
                break
        found.outcome = "not_reproduced"
        if reach.end == "crashed" or rerun.record is None:
            return False
        found.drift = self._drift(rerun.record)
        found.outcome = None
        goal = self._cheaply_beyond(reach.position, self.end)
        noise = self.control.repeat(NOTHING, (reach.position[0], STEP_END), draws=1)
        if not (noise or found.drift):  # rare noise takes more steps or more draws to show
            noise = self.control.repeat(NOTHING, goal, draws=5)
        if noise and not (found.drift and self._back.locate(noise.at, noise.first) > reach.position):
            found.noise = noise
        elif not found.drift:
            seeded = [name for name, fact in self.candidate.facts.items() if fact.value != "unseeded"]
            found.changed_seeds = [name for name in changed_seeds(self.candidate, rerun.record) if name in seeded]
        found.outcome = "nondeterministic" if found.noise or found.changed_seeds else "not_reproduced"
        return False

    def _drift(self, control: Record) -> list[Suspect]:
        """What is another here and now. A trial that stopped early lacks facts, so only those on both sides count."""
        return [
            suspect
            for suspect in compare_records(self.candidate, control).suspects
            if None not in (suspect.baseline, suspect.candidate)
            and suspect.id.startswith(("file.", "code.", "lib.", "package.", "python.", "gpu.", "cpu."))
        ]

    def _explain(self, operators: bool) -> Outcome:
        found = self.findings
        found.forward = forward = self._settled(self.search, self.forward, NOTHING)
        found.noise = self.forward.noise
        if not forward.complete:
            return "unexplained"
        if not forward.knobs:
            return "nondeterministic"
        confirming = self.forward.reruns[forward.knobs].record
        assert confirming
        found.untaken = [name for name in forward.knobs - forward.companions if not self.panel.took(name, confirming)]
        if found.untaken:
            return "unexplained"
        if outcome := self._reverse(forward.knobs, confirming) or self._challenge(forward.knobs):
            return outcome
        found.outcome = "confirmed" if self.affordable else "out_of_budget"  # the operator is not needed for it
        if operators:
            self._trace(forward.knobs)
        return found.outcome

    def _settled(self, search: Search, direction: Direction, start: Knobs) -> Finding:
        """Runs a search. A divergence that no knob removes may yet be noise that the first draws did not show."""
        finding = search.run(start)
        if finding.complete or search.known[finding.knobs].end == "crashed":
            return finding
        position = search.known[finding.knobs].position
        knobs = self.widest if direction is self.forward else finding.knobs
        if not knobs and direction is self.forward:
            direction.reruns[NOTHING] = self.control.reruns[NOTHING]
        goal = self._cheaply_beyond(position, direction.horizon)
        noise = direction.repeat(knobs, goal, draws=1 if self.untestable else 5)
        if noise and not self.untestable:
            direction.noise = direction.noise or noise
            direction.horizon = min(direction.horizon, just_before(position))
        return search.run(start) if direction.horizon < position else finding

    def _tiers(self, found: Knobs) -> Iterator[Tier]:
        """Past the roots, only what the roots did not already set back."""
        knobs = self.panel.knobs
        leader = next((suspect.id for suspect in self.comparison.suspects), "")
        likely = knobs[leader].depth if leader in knobs else Depth.PRESENCE if leader.startswith("module.") else None
        for depth in Depth:
            names = [name for name, knob in knobs.items() if knob.depth == depth]
            if depth != Depth.ROOT:
                rerun = self.rerun_of(self.widest)
                record = rerun and rerun.record
                crashed = depth == Depth.PRESENCE and any(r.end == "crashed" for r in self.search.known.values())
                names = [name for name in names if crashed or not (record and self.panel.took(name, record))]
            yield Tier(names, likely=depth == likely or (depth == Depth.ROOT and bool(found)))

    def _reverse(self, causes: Knobs, confirming: Record) -> Outcome | None:
        """The baseline with the causes as the candidate has them must give the candidate.

        Where it takes more, those act only together with the causes. Forced knobs stay out: they would mask a root.
        """
        others = [
            name
            for name, knob in self.panel.knobs.items()
            if name not in self.search.breaking
            and (knob.depth == Depth.ROOT or (knob.depth == Depth.PRESENCE and not self.panel.took(name, confirming)))
        ]
        assert self.findings.forward
        latest = max(reach.position for reach in self.findings.forward.without.values())
        horizon = self._cheaply_beyond(latest, self.end if self.affordable else self._first_step)
        if noise := self.forward.noise:
            horizon = max(self._back.first, min(horizon, just_before(self._back.locate(noise.at, noise.first))))
        direction = Direction(
            self.bench, self.panel, self._back, horizon, lambda _: [Tier(others)], causes.union(others)
        )
        search = Search(direction)
        finding = self._settled(search, direction, causes)
        if direction.horizon < self._back.first:
            self.findings.noise = direction.noise
            return "nondeterministic"
        self.findings.noise = self.findings.noise or direction.noise
        if finding.complete:
            self.findings.reverse = finding
        elif (reach := search.known[causes]).position > self._back.first:
            self.findings.notes.append(f"From step {reach.position[0]} on, no rerun reproduces the candidate's record.")
        else:
            return "unexplained"
        return None

    def _challenge(self, causes: Knobs) -> Outcome | None:
        """A surprise has to hold in repeats too: a cause that looked harmless, or one that needs another."""
        reverse = self.findings.reverse
        alone = reverse is None or reverse.knobs - reverse.companions == causes
        if alone and causes.isdisjoint(suspect.id for suspect in self.comparison.folded):
            return None
        return self._repeat(self.forward, causes, draws=2)

    def _repeat(self, direction: Direction, knobs: Knobs, draws: int) -> Outcome | None:
        noise = direction.repeat(knobs, self._first_step, draws=draws)
        if noise and direction.timeline.locate(noise.at, noise.first) <= direction.timeline.first:
            self.findings.noise = noise
            return "nondeterministic"
        return None

    def _remedy(self, noise: Disagreement) -> None:
        start = self._back.locate(noise.at, noise.first)
        goal = max(self._cheaply_beyond(start, self.end), (start[0], STEP_END))
        recipe = self.panel.recipe(noise.knobs)

        def pair(names: Knobs) -> Reach:
            entry = Trial(0, "remedy", noise.side, tuple(sorted(names)), self._back.stop_after(goal), "")
            one, other = (replace(remedied(recipe, names), draw=draw) for draw in noise.draws)
            first = self.bench.run(one, entry, lambda rerun: rerun.error or "ran")
            record = first.record
            if record is None or record.steps <= noise.at.step:
                return Reach((0, 0), "crashed")
            reaches = []

            def judge(rerun: Rerun) -> str:
                if rerun.record and (at := first_divergence(record, rerun.record)):
                    reaches.append(Reach(self._back.locate(at, record), "diverged"))
                    return f"differs from its own rerun at step {at.step}"
                agrees = rerun.record is not None and rerun.record.hash == record.hash
                reaches.append(Reach((goal[0] + 1, 0), "stopped") if agrees else Reach((0, 0), "crashed"))
                return "matches its own rerun" if agrees else rerun.error or "recorded other sites than its own rerun"

            self.bench.run(other, entry, judge, follow=record)
            return reaches[0]

        finding = remedy_search(noise.tiers(recipe), start, goal, pair).run()
        self.findings.remedies = finding.knobs
        if finding.knobs and not finding.complete:
            self.findings.notes.append("With these remedies reruns agree for longer, but not to the end.")

    def _trace(self, causes: Knobs) -> None:
        at = first_divergence(self.baseline, self.candidate)
        assert at
        unfaithful: list[Side] = []

        def replay(side: Side, options: dict[str, Any]) -> tuple[Path, bool]:
            direction, knobs = (self.forward, causes) if side == "baseline" else (self.control, NOTHING)
            timeline = direction.timeline

            def judge(rerun: Rerun) -> str:
                if timeline.reach(rerun.record, timeline.first).position > timeline.first:
                    return f"matches the {side} where the runs part"
                if not rerun.error:
                    unfaithful.append(side)
                return rerun.error or f"differs from the {side} when traced"

            entry = direction.entry("operator", knobs, self._first_step)
            rerun = self.bench.run(replace(self.panel.recipe(knobs), trace=options), entry, judge)
            return rerun.folder, side not in unfaithful

        self.findings.traced = self._find_operator(at, replay)
        if unfaithful:  # it may have been noise, and not the tracing
            direction, knobs = (self.control, NOTHING) if "candidate" in unfaithful else (self.forward, causes)
            if outcome := self._repeat(direction, knobs, draws=1):
                self.findings.outcome, self.findings.traced = outcome, None

    def _trace_noise(self, noise: Disagreement) -> None:
        def replay(side: Side, options: dict[str, Any]) -> tuple[Path, bool]:
            recipe = replace(self.panel.recipe(noise.knobs), trace=options, draw=noise.draws[side == "candidate"])
            stop = self._back.stop_after((noise.at.step, STEP_END))
            entry = Trial(0, "operator", noise.side, (), stop, "")
            return self.bench.run(recipe, entry, lambda rerun: rerun.error or "traced").folder, True

        traced = self._find_operator(noise.at, replay)
        silent = (
            "No operator is named: the traced reruns agree. Tracing waits for each operator, which can hide a race.",
        )
        self.findings.traced = traced if traced.operator else Traced(None, silent)

    def _find_operator(self, at: Divergence, replay: Replay) -> Traced:
        return find_operator(at, replay, self.panel.base.cwd, may_start_early=len(self.candidate.traces) == 1)


def _may_be_the_shield(error: str) -> bool:
    signs = (
        "shield",
        "Read-only file system",
        "cross-device",
        "too large for defined",
        "Connection refused",
        "Permission",
    )
    return any(sign in error for sign in signs)

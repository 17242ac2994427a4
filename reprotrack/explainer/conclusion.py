"""Turns what the trials showed, finished or not, into an Explanation."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace

from reprotrack.diff.divergence import first_divergence
from reprotrack.explainer.advice import how_to_test, pins
from reprotrack.explainer.explainer import NOTHING, Explainer
from reprotrack.explainer.search import Finding, Knobs
from reprotrack.explainer.timeline import STEP_END
from reprotrack.facts.table import describe
from reprotrack.results.comparison import Suspect
from reprotrack.results.explanation import Cause, Change, Explanation, Noise, Outcome, Untested
from reprotrack.trials.files import is_file_fact


def change_of(suspect: Suspect) -> Change:
    return Change(suspect.id, suspect.category, suspect.baseline, suspect.candidate)


def untested(suspect: Suspect, why: str) -> Untested:
    return Untested(**vars(change_of(suspect)), reason=why)


def _steps(last: int) -> str:
    return "step 0" if last == 0 else f"steps 0 to {last:,}"


class Conclusion:
    def __init__(self, inquiry: Explainer, stopped: str | None) -> None:
        """`stopped` says why the trials ended before the inquiry did."""
        self._inquiry, self._found, self._panel, self._stopped = inquiry, inquiry.findings, inquiry.panel, stopped
        self._suspects = inquiry.comparison.suspects
        self._differences = {item.id: item for item in (*self._suspects, *inquiry.comparison.folded)}
        self._folders = shlex.join((str(inquiry.baseline.folder), str(inquiry.candidate.folder)))

    def explanation(self) -> Explanation:
        found = self._found
        writers = {
            "confirmed": self._confirmed,
            "nondeterministic": self._nondeterministic,
            "unexplained": self._unexplained,
            "not_reproduced": self._not_reproduced,
            "out_of_budget": self._out_of_budget,
        }
        answer = writers[found.outcome or "out_of_budget"]()
        notes = [*answer.notes, *found.notes, *(found.traced.notes if found.traced else ())]
        if self._stopped and answer.answered:
            notes.append(f"The trials ended early, after the outcome was settled: {self._stopped}.")
        if resume := self._inquiry.comparison.resume:
            notes.append(f"The candidate restarted at step {resume.step:,}; trials count both runs' steps from 0.")
            if lost := ", ".join(dict.fromkeys(item.state for item in resume.unrestored)):
                answer = replace(answer, fix=(*answer.fix, f"to resume exactly, save and restore: {lost}"))
        operator = found.traced.operator if found.traced else None
        log = tuple(self._inquiry.bench.trials)
        return replace(answer, trials=len(log), trial_log=log, operator=operator, notes=tuple(notes))

    def _answer(self, outcome: Outcome, summary: str) -> Explanation:
        return Explanation(outcome, summary, self._inquiry.baseline.info.name, self._inquiry.candidate.info.name)

    def _ordered(self, knobs: Knobs) -> list[str]:
        return [name for name in self._differences if name in knobs]

    def _shows_baseline(self, knobs: Knobs, fact_id: str) -> bool:
        rerun = self._inquiry.rerun_of(knobs)
        return bool(rerun and rerun.record and self._panel.took(fact_id, rerun.record))

    def _confirmed(self) -> Explanation:
        forward, reverse = self._found.forward, self._found.reverse
        assert forward
        # Where each crashes the script without the other, they cannot be told apart.
        proven = forward.knobs - forward.companions - self._read_because_of_others(forward) or forward.knobs
        together = reverse.knobs - reverse.companions - forward.knobs if reverse else NOTHING
        steps = {name: forward.without[name].position[0] for name in forward.knobs - forward.companions}
        steps.update({name: reverse.without[name].position[0] for name in together if reverse})
        effects = self._effects(forward.knobs, proven, together)
        causes = tuple(
            Cause(
                **vars(change_of(self._differences[name])), effects=tuple(effects.get(name, ())), step=steps.get(name)
            )
            for name in self._ordered(proven | together)
        )
        named = {*proven, *together, *(effect.id for cause in causes for effect in cause.effects)}
        cleared = tuple(change_of(item) for name, item in self._differences.items() if name not in named)

        names = " and ".join(self._ordered(proven))
        summary = f"With {names} set back, the candidate matches the baseline bit for bit {self._extent()}."
        notes = []
        if together:
            also = " and ".join(self._ordered(together))
            summary += f" To bring the divergence about takes {also} as well: they act only together."
        if forward.companions == forward.knobs:
            notes.append("The script crashes with only some of these set back, so they were tested as one change.")
        fix = [self._panel.knobs[name].fix for name in self._ordered(forward.knobs)]
        fix += pins(effect for cause in causes for effect in cause.effects)
        noise = self._found.noise
        if noise:
            fix.append("for the noise: record the candidate twice, and explain those two runs")
        return replace(
            self._answer("confirmed", summary),
            causes=causes,
            cleared=cleared,
            noise=noise.noise(self._panel.base) if noise else None,
            fix=tuple(fix),
            notes=tuple(notes),
        )

    def _read_because_of_others(self, finding: Finding) -> Knobs:
        """Files of the baseline alone that the script, when they were there, read only with another knob turned."""
        return frozenset(
            name
            for name in finding.knobs - self._inquiry.candidate.facts.keys()
            for other in finding.knobs - {name}
            if is_file_fact(name)
            and finding.without[name].position == finding.without[other].position
            and not self._shows_baseline(finding.knobs - {other}, name)
        )

    def _extent(self) -> str:
        inquiry = self._inquiry
        step, order = inquiry.forward.horizon
        if inquiry.forward.horizon < inquiry.end and inquiry.forward.noise:
            return f"until noise starts in step {step + (order == STEP_END):,}; nothing later could be checked"
        if inquiry.end < inquiry.forward.timeline.end:
            return f"in {_steps(step)}; later steps were not rerun"
        return f"in {_steps(step)}"

    def _effects(self, turned: Knobs, causes: Knobs, together: Knobs) -> dict[str, list[Change]]:
        """The facts that went back with the causes, each under the cause without which it did not."""
        inquiry, effects = self._inquiry, dict[str, list[Change]]()
        for name, item in self._differences.items():
            kind = describe(name, inquiry.baseline.facts.get(name), inquiry.candidate.facts.get(name))
            if name in causes | together or not (name in turned or self._shows_baseline(turned, name)):
                continue
            # An early stop can keep a trial from reading a file, so only other facts are checked against the control.
            already = not is_file_fact(name) and self._shows_baseline(NOTHING, name)
            if name in turned or not (kind.harmless or already):
                owners = [cause for cause in self._ordered(causes) if not self._shows_baseline(turned - {cause}, name)]
                effects.setdefault((owners or self._ordered(causes))[0], []).append(change_of(item))
        return effects

    def _nondeterministic(self) -> Explanation:
        found, recipe = self._found, self._panel.base
        hidden = tuple(untested(item, "it cannot be tested until the noise is gone") for item in self._suspects)
        again = "then record both runs again"
        if found.noise is None:
            at = self._inquiry.comparison.first_divergence
            assert at
            seeds = ", ".join(found.changed_seeds)
            source = f"{seeds} is another one in a rerun, as a seed taken from the date or the host would be"
            return replace(
                self._answer("nondeterministic", "Reruns of the candidate get another seed than it had."),
                noise=Noise("candidate", at.step, at.phase, at.label, "generator", source),
                remaining=hidden,
                fix=("use a constant seed", again),
            )
        noise = found.noise.noise(recipe, found.remedies or ())
        who = "The candidate" if noise.side == "candidate" else "With the baseline's values, the script"
        summary = f"{who} disagrees with its own rerun, from step {noise.step:,} on."
        fix = found.noise.fixes(recipe, found.remedies or ())
        if found.remedies == NOTHING:
            summary += " No known remedy makes two reruns agree."
        if not fix:
            fix = [
                f"look for threads, workers, the network or a custom kernel before {noise.site} in step {noise.step}"
            ]
        return replace(self._answer("nondeterministic", summary), noise=noise, remaining=hidden, fix=(*fix, again))

    def _standing(self) -> tuple[tuple[Change, ...], tuple[Untested, ...]]:
        """What an unfinished search has cleared, and why each of the other suspects remains."""
        inquiry, search = self._inquiry, self._inquiry.search
        found, widest = search.found, inquiry.widest
        with_more, without = inquiry.rerun_of(widest), inquiry.rerun_of(found)
        inert = bool(
            with_more
            and without
            and with_more.record
            and without.record
            and search.known[widest].position == search.known[found].position
            and not first_divergence(without.record, with_more.record, up_to_step=search.known[found].position[0])
        )
        cleared, remaining = [], []
        for name, item in self._differences.items():
            tried = name in widest - found
            if name in self._found.untaken or (tried and not self._shows_baseline(widest, name)):
                why = "a trial set it back, but the trial's record does not show the baseline's value"
            elif name in found:
                why = f"with it set back the runs match {self._matched(found)}"
            elif tried and inert:
                cleared.append(change_of(item))
                continue
            elif name in search.breaking:
                why = "the script crashes here with the baseline's value"
            elif tried:
                why = "setting it back with the others changes the bits, but not to the baseline's"
            elif inert and self._shows_baseline(widest, name) and not self._shows_baseline(NOTHING, name):
                cleared.append(change_of(item))
                continue
            else:
                why = self._panel.fixed.get(
                    name, "not tried" if name in self._panel.knobs else "it follows other facts"
                )
            if item in self._suspects or name in found or name in search.breaking:
                remaining.append(untested(item, why))
        return tuple(cleared), tuple(remaining)

    def _matched(self, knobs: Knobs) -> str:
        reach = self._inquiry.search.known[knobs]
        return f"in {_steps(reach.position[0] - 1)}" if reach.position[0] else "further into step 0"

    def _unexplained(self) -> Explanation:
        inquiry, forward = self._inquiry, self._found.forward
        assert forward
        names = " and ".join(self._ordered(forward.knobs))
        if self._found.untaken:
            summary = f"A trial with {names} set back matched, but its record does not show that the change took."
        elif forward.complete:
            summary = f"With {names} set back the runs match, but the other direction does not give the candidate."
        elif forward.knobs:
            step = inquiry.search.known[forward.knobs].position[0]
            summary = f"{names} explains the first divergence. Nothing that can be set here explains step {step:,}."
        else:
            summary = "The candidate repeats itself, and nothing that can be set here makes it match the baseline."
        cleared, remaining = self._standing()
        fix = [self._panel.knobs[name].fix for name in self._ordered(forward.knobs)]
        fix += how_to_test(
            inquiry.baseline, inquiry.candidate, [self._differences[name] for name in inquiry.untestable]
        )
        noise = self._found.noise.noise(self._panel.base) if self._found.noise else None
        answer = self._answer("unexplained", summary)
        return replace(answer, cleared=cleared, remaining=remaining, noise=noise, fix=tuple(fix))

    def _not_reproduced(self) -> Explanation:
        inquiry, reach, files = self._inquiry, self._inquiry.control_reach, self._panel.files
        assert reach
        error = inquiry.control.reruns[NOTHING].error
        if reach.end == "crashed":
            summary = f"A rerun of the candidate ends in step {reach.position[0]:,}: {error or 'it stops too soon'}"
        else:
            summary = f"Reruns of the candidate do not give its record from step {reach.position[0]:,} on."
        notes = [
            f"{item.id} was {item.baseline} for the candidate and is {item.candidate} here."
            for item in self._found.drift
        ]
        notes += [f"{name} has changed since the candidate ran, and no copy is here." for name in files.lost]
        if self._panel.base.cwd != inquiry.candidate.info.cwd:
            notes.append(
                f"The candidate's folder {inquiry.candidate.info.cwd} is not here; trials ran in {os.getcwd()}."
            )
        fix = [f"export {name}=... (a secret that records do not hold)" for name in self._panel.missing_secrets]
        fix += pins(map(change_of, self._found.drift))
        fix.append(f"run explain where the candidate ran ({inquiry.candidate.info.host}), or record it again here")
        remaining = tuple(untested(item, "not tried") for item in self._suspects)
        return replace(
            self._answer("not_reproduced", summary), remaining=remaining, notes=tuple(notes[:10]), fix=tuple(fix)
        )

    def _out_of_budget(self) -> Explanation:
        inquiry, found = self._inquiry, self._inquiry.search.found
        names = " and ".join(self._ordered(found))
        lead = f" So far, with {names} set back the runs match {self._matched(found)}." if found else ""
        command = f"reprotrack explain {self._folders}"
        if self._stopped:
            summary = f"No answer yet: {self._stopped}.{lead}"
            trials, seconds = len(inquiry.bench.trials), sum(trial.seconds for trial in inquiry.bench.trials)
            fix = [f"{command} --max-trials {max(40, 2 * trials)} --max-seconds {max(3600, 4 * seconds):.0f}"]
        else:
            whole = inquiry.forward.timeline.seconds(inquiry.end)
            summary = f"A whole rerun takes about {whole:,.0f} s, which the budget does not allow.{lead}"
            fix = [
                *(self._panel.knobs[name].fix for name in self._ordered(found)),
                f"to confirm it for the first steps: {command} --steps {inquiry.forward.horizon[0] + 1}",
                f"to confirm it for all: {command} --max-seconds {3 * whole + 600:.0f}",
            ]
        cleared, remaining = self._standing()
        return replace(self._answer("out_of_budget", summary), cleared=cleared, remaining=remaining, fix=tuple(fix))

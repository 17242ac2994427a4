"""The way in: answers at once where no trial would help, and otherwise gets consent and has the trials run."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace

from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.explainer.advice import unjudged_file_notes
from reprotrack.explainer.attribution import change_of, untested
from reprotrack.explainer.conclusion import Conclusion
from reprotrack.explainer.restarts import in_order_of_trial
from reprotrack.explainer.stages import Explainer
from reprotrack.launch.recorded_command import unobserved
from reprotrack.report.wording import rerun_commands, run_refs
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import Explanation
from reprotrack.results.trial import DEFAULT_BUDGET, Budget, Proposal, Trial
from reprotrack.schema.record import Record, in_common_format
from reprotrack.trials.consent import propose
from reprotrack.trials.knob_set import KnobSet
from reprotrack.trials.launcher import TrialLauncher, patience_for
from reprotrack.trials.runner import TrialRunner
from reprotrack.trials.scratch import scratch_folder
from reprotrack.trials.shield.choice import unshielded, usable_shields


def explain_records(
    baseline: Record,
    candidate: Record,
    *,
    confirm: Callable[[Proposal], bool],
    progress: Callable[[Trial], None] | None = None,
    budget: Budget = DEFAULT_BUDGET,
    operators: bool = True,
    environ: Mapping[str, str] | None = None,
    comparison: Comparison | None = None,
) -> Explanation:
    """Nothing of either record runs before `confirm` has returned True.

    `progress` gets each trial as it starts and as it ends. `environ` supplies the secrets, and the variables whose
    values the records do not hold. `comparison` saves comparing again. Ctrl-C gives what is known so far.
    """
    comparison = comparison or compare_records(baseline, candidate)
    if answer := _without_trials(baseline, candidate, comparison, budget):
        return answer
    baseline, candidate = in_common_format(baseline, candidate)
    environ = unobserved(os.environ if environ is None else environ)
    with scratch_folder() as scratch:
        knob_set = KnobSet(baseline, candidate, in_order_of_trial(comparison), scratch, environ)
        shields = usable_shields(knob_set.base.cwd, scratch, environ)
        if not confirm(propose(knob_set, environ, unshielded(shields), budget)):
            raise ReprotrackError("nothing was run, since the reruns were not accepted.", "not-confirmed")
        patience = budget.trial_seconds or patience_for(baseline.info, candidate.info)
        runner = TrialRunner(TrialLauncher(scratch, candidate, shields, environ, patience), budget, progress)
        findings = Explainer(comparison, knob_set, runner, budget.steps).run(operators=operators)
        explanation = Conclusion(findings, comparison, knob_set).explanation()
    return replace(explanation, verify=_verify_command(explanation, comparison))


def _verify_command(explanation: Explanation, comparison: Comparison) -> str | None:
    """Not where the runs drew other random numbers, which is no rounding."""
    drew = explanation.operator and explanation.operator.kind == "random"
    if drew or (explanation.noise and explanation.noise.kind in ("generator", "memory")):
        return None
    return rerun_commands(comparison, run_refs(comparison)).get("verify")


def _without_trials(baseline: Record, candidate: Record, comparison: Comparison, budget: Budget) -> Explanation | None:
    names = baseline.info.name, candidate.info.name
    if comparison.verdict == "identical":
        summary = "Every digest is equal, so there is nothing to explain."
        cleared, notes = tuple(map(change_of, comparison.folded)), tuple(unjudged_file_notes(comparison))
        return Explanation("identical", summary, *names, cleared=cleared, notes=notes)
    if comparison.resume and not comparison.first_divergence:
        summary = (
            f"The candidate restarted from a checkpoint, and there is no divergence to explain: {comparison.reason}."
        )
        folders = shlex.join((str(baseline.folder), str(candidate.folder)))
        return Explanation("unexplained", summary, *names, fix=(f"reprotrack compare {folders} --resumed",))
    first = comparison.first_divergence
    if first is None:
        summary = f"There is no divergence to explain, yet the runs are not identical: {comparison.reason}."
        return Explanation("unexplained", summary, *names, fix=("record both runs to their end, at one level",))
    if not candidate.info.command:
        return Explanation(
            "unexplained",
            "The candidate was recorded in a notebook or at a prompt, so no command repeats it.",
            *names,
            remaining=tuple(untested(suspect, "not tried") for suspect in comparison.suspects),
            fix=("move the code into a script, and record it: reprotrack run -- python script.py",),
        )
    if budget.steps is not None and budget.steps <= first.step:
        raise ReprotrackError(
            f"the runs first differ in step {first.step}, which {budget.steps} steps do not reach. "
            f"Give at least {first.step + 1}.",
            "too-few-steps",
        )
    return None

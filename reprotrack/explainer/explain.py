"""Proves the cause of a divergence by rerunning the candidate."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from reprotrack.diff.compare import compare_records
from reprotrack.diff.divergence import first_divergence
from reprotrack.errors import ReprotrackError
from reprotrack.explainer.conclusion import Conclusion, change_of, untested
from reprotrack.explainer.explainer import Explainer
from reprotrack.launch.recorded_command import unobserved
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import DEFAULT_BUDGET, Budget, Explanation, Proposal, Trial
from reprotrack.schema.record import Record
from reprotrack.trials.consent import propose
from reprotrack.trials.knob_set import KnobSet
from reprotrack.trials.runner import OutOfBudget, TrialRunner
from reprotrack.trials.shield.choice import remove_tree, unshielded, usable_shields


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
    environ = unobserved(os.environ if environ is None else environ)
    scratch = Path(os.path.realpath(tempfile.mkdtemp(prefix="reprotrack-")))
    try:
        panel = KnobSet(baseline, candidate, (*comparison.suspects, *comparison.folded), scratch, environ)
        shields = usable_shields(panel.base.cwd, scratch, environ)
        if not confirm(propose(panel, environ, unshielded(shields), budget)):
            raise ReprotrackError("nothing was run, since the reruns were not accepted.", "not-confirmed")
        bench = TrialRunner(scratch, (baseline.info, candidate.info), shields, budget, environ, progress)
        inquiry = Explainer(baseline, candidate, comparison, panel, bench, budget.steps)
        try:
            inquiry.run(operators=operators)
        except OutOfBudget as limit:
            return Conclusion(inquiry, str(limit)).explanation()
        except KeyboardInterrupt:
            return replace(Conclusion(inquiry, "it was interrupted").explanation(), interrupted=True)
        return Conclusion(inquiry, None).explanation()
    finally:
        remove_tree(scratch)


def _without_trials(baseline: Record, candidate: Record, comparison: Comparison, budget: Budget) -> Explanation | None:
    names = baseline.info.name, candidate.info.name
    first = first_divergence(baseline, candidate)
    if comparison.verdict == "identical":
        cleared = tuple(map(change_of, comparison.folded))
        return Explanation(
            "identical", "Every digest is equal, so there is nothing to explain.", *names, cleared=cleared
        )
    if comparison.resume and not comparison.first_divergence:  # `first` sets steps of different numbers side by side
        summary = (
            f"The candidate restarted from a checkpoint, and there is no divergence to explain: {comparison.reason}."
        )
        folders = shlex.join((str(baseline.folder), str(candidate.folder)))
        return Explanation("unexplained", summary, *names, fix=(f"reprotrack compare {folders} --resumed",))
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

"""reprotrack explain"""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

import click

from reprotrack.api.comparing import checked_selection
from reprotrack.cli.output import (
    INCONCLUSIVE,
    PASSED,
    answer,
    answer_json,
    ignore_option,
    json_option,
    result_option,
    tell,
)
from reprotrack.errors import ReprotrackError
from reprotrack.launch.signals import termination_as_interrupt
from reprotrack.publish.explaining import explain_and_store
from reprotrack.report.explanation import explanation_text, proposal_text, trial_text
from reprotrack.report.html import comparison_page
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import Explanation
from reprotrack.results.trial import DEFAULT_BUDGET, Budget, Proposal, Trial
from reprotrack.store.links import link_lines
from reprotrack.store.refs import resolve


def _check_seconds(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise click.BadParameter(f"{value} is not a finite number above 0.")
    return value


@click.command("explain")
@click.argument("baseline")
@click.argument("candidate")
@click.option("--yes", "-y", is_flag=True, help="Rerun the recorded command without asking.")
@click.option("--max-trials", type=click.IntRange(min=1), default=DEFAULT_BUDGET.trials, show_default=True, metavar="N")
@click.option("--max-seconds", default=DEFAULT_BUDGET.seconds, callback=_check_seconds, show_default=True, metavar="S")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Only the first N steps have to match.")
@click.option("--no-operator", is_flag=True, help="Skip the two replays that name the operator.")
@result_option
@ignore_option
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write a report.")
@json_option
def command(
    baseline: str,
    candidate: str,
    yes: bool,
    max_trials: int,
    max_seconds: float,
    steps: int | None,
    no_operator: bool,
    results: tuple[str, ...],
    ignored: tuple[str, ...],
    html: Path | None,
    as_json: bool,
) -> int:
    """Prove the cause of a divergence by rerunning the candidate with differences undone.

    Exits 0 with an answer (confirmed, nondeterministic, or nothing to explain) and 3 without one.
    """
    selection = checked_selection(results, ignored)
    old = resolve(baseline, tell=tell).judged_by(selection)
    new = resolve(candidate, tell=tell).judged_by(selection)
    if html:
        _check_writable(html)

    def show(comparison: Comparison, explanation: Explanation) -> None:
        if as_json:
            answer_json(explanation)
        else:
            answer(explanation_text(explanation))
        if html:
            html.write_text(comparison_page(comparison, explanation), encoding="utf-8", errors="backslashreplace")
            tell(f"Wrote     {html}")

    with termination_as_interrupt():  # so that the running trial and the scratch folder go too
        explanation = explain_and_store(
            old,
            new,
            confirm=lambda proposal: _confirm(proposal, yes),
            warn=tell,
            show=show,
            progress=_show_trial,
            budget=Budget(max_trials, max_seconds, steps=steps),
            operators=not no_operator,
        )
    if not explanation.interrupted and old.info.id != new.info.id:
        for line in link_lines(new.folder, old.folder):
            tell(line)
    return PASSED if explanation.answered else INCONCLUSIVE


def _check_writable(path: Path) -> None:
    """Before the trials, which can take an hour."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise _unwritable(path, "Permission denied")


def _unwritable(path: Path, problem: str | None) -> ReprotrackError:
    return ReprotrackError(f"cannot write {path}: {problem}. Give another path.", "unwritable-report")


def _confirm(proposal: Proposal, yes: bool) -> bool:
    if yes:
        tell(f"Trials write to a scratch folder. Not shielded: {proposal.unshielded}.")
        return True
    tell(proposal_text(proposal))
    if not (sys.stdin and sys.stdin.isatty()):
        raise ReprotrackError(
            "explain would run the command above, and there is no terminal to ask in. "
            "Add --yes if you trust both records.",
            "not-confirmed",
        )
    return click.confirm("Run it?", default=False, err=True)


def _show_trial(trial: Trial) -> None:
    if trial.result:
        tell(f"  {trial.result}  ({trial.seconds:.1f} s)")
    else:
        tell(trial_text(trial))

"""reprotrack explain"""

from __future__ import annotations

import math
import os
import signal
import sys
from pathlib import Path

import click

from reprotrack.cli.output import INCONCLUSIVE, PASSED, answer, answer_json, json_option, tell
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.replay.explain import explain_records
from reprotrack.replay.result import DEFAULT_BUDGET, Budget, Proposal, Trial, explanation_json
from reprotrack.report.explanation import explanation_text, proposal_text, trial_text
from reprotrack.store.links import link_lines
from reprotrack.store.refs import resolve


def _seconds(context: click.Context, parameter: click.Parameter, value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise click.BadParameter(f"{value} is not a finite number above 0.")
    return value


@click.command("explain")
@click.argument("baseline")
@click.argument("candidate")
@click.option("--yes", "-y", is_flag=True, help="Rerun the recorded command without asking.")
@click.option("--max-trials", type=click.IntRange(min=1), default=DEFAULT_BUDGET.trials, show_default=True, metavar="N")
@click.option("--max-seconds", default=DEFAULT_BUDGET.seconds, callback=_seconds, show_default=True, metavar="S")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Only the first N steps have to match.")
@click.option("--no-operator", is_flag=True, help="Skip the two replays that name the operator.")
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
    html: Path | None,
    as_json: bool,
) -> int:
    """Prove the cause of a divergence by rerunning the candidate with differences undone.

    Exits 0 with an answer (confirmed, nondeterministic, or nothing to explain) and 3 without one.
    """
    old, new = resolve(baseline, tell=tell), resolve(candidate, tell=tell)
    comparison = compare_records(old, new)
    if html:
        _check_writable(html)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the running trial and the scratch folder go too
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    explanation = explain_records(
        old,
        new,
        confirm=lambda proposal: _confirm(proposal, yes),
        progress=_show_trial,
        budget=Budget(max_trials, max_seconds, steps=steps),
        operators=not no_operator,
        comparison=comparison,
    )
    body = explanation_json(explanation)
    text = explanation_text(body)
    if as_json:
        answer_json(body)
    else:
        answer(text)
    if html:
        from reprotrack.report.html import comparison_page

        html.write_text(comparison_page(comparison, body), encoding="utf-8", errors="backslashreplace")
        tell(f"Wrote     {html}")
    if not explanation.interrupted and old.info.id != new.info.id:
        from reprotrack.publish.results import log_explanation

        causes = [cause.id for cause in explanation.causes]
        warnings = log_explanation(new, explanation.outcome, causes, body, text, comparison=comparison)
        for line in (*warnings, *link_lines(new.folder, old.folder)):
            tell(line)
    return PASSED if explanation.answered else INCONCLUSIVE


def _check_writable(path: Path) -> None:
    """Before the trials, which can take an hour."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(path if path.exists() else path.parent, os.W_OK) else "Permission denied"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise ReprotrackError(f"cannot write {path}: {problem}. Give another path.", "unwritable-report")


def _confirm(proposal: Proposal, yes: bool) -> bool:
    if yes:
        tell(f"Trials write to a scratch folder. Not shielded: {proposal.unshielded}.")
        return True
    p = proposal
    tell(
        proposal_text(
            p.cwd, p.commands, p.variables, p.files, p.settings, p.unshielded, p.budget.trials, p.budget.seconds
        )
    )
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
        tell(trial_text(trial.number, trial.purpose, trial.changes, trial.stop_after))

"""What the commands doctor, soak and ops share: their options, and how they hand over a result."""

from __future__ import annotations

import click

from reprotrack.cli.output import FAILED, INCONCLUSIVE, PASSED, answer, answer_json, tell
from reprotrack.errors import ReprotrackError, swallowed
from reprotrack.results.checks import CheckResult

mlflow_option = click.option("--mlflow", is_flag=True, help="Log the result and this machine's facts to MLflow.")

_EXIT_CODES = {"passed": PASSED, "failed": FAILED, "inconclusive": INCONCLUSIVE}


def listed(values: tuple[str, ...]) -> list[str]:
    """The items of an option that may be repeated, or given once with commas."""
    items = ",".join(values).split(",")
    return [item.strip() for item in items if item.strip()]


def hand_over(check: str, result: CheckResult, text: str, *, as_json: bool, mlflow: bool) -> int:
    """Returns the exit code."""
    if as_json:
        answer_json(result)
    else:
        answer(text)
    if mlflow:
        _log_to_mlflow(check, result, text)
    return _EXIT_CODES[result.verdict]


def _log_to_mlflow(check: str, result: CheckResult, text: str) -> None:
    from reprotrack.checks.machine_facts import facts_with_torch
    from reprotrack.publish.results import log_check

    passed = {"passed": True, "failed": False, "inconclusive": None}[result.verdict]
    try:
        tell(f"MLflow    {log_check(check, passed, result, text, facts_with_torch())}")
    except ReprotrackError as error:  # the exit code stays the check's own
        swallowed(error)
        tell(f"warning: the result was not stored in MLflow: {error.message} [not-stored]")

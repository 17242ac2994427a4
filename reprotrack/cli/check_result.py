"""How doctor, soak and ops hand over their result."""

from __future__ import annotations

from typing import Any

import click

from reprotrack.cli.output import FAILED, INCONCLUSIVE, PASSED, answer, answer_json, tell
from reprotrack.errors import ReprotrackError

mlflow_option = click.option("--mlflow", is_flag=True, help="Log the result and this machine's facts to MLflow.")


def _log(name: str, body: dict[str, Any], text: str) -> None:
    from reprotrack.checks.fingerprint import fingerprint
    from reprotrack.publish.results import log_check

    passed = {"passed": True, "failed": False, "inconclusive": None}[body["verdict"]]
    try:
        tell(f"MLflow    {log_check(name, passed, body, text, fingerprint())}")
    except ReprotrackError as error:  # the exit code stays the check's own
        tell(f"warning: the result was not stored in MLflow: {error.message} [not-stored]")


def hand_over(name: str, body: dict[str, Any], text: str, *, as_json: bool, mlflow: bool) -> int:
    if as_json:
        answer_json(body)
    else:
        answer(text)
    if mlflow:
        _log(name, body, text)
    return {"passed": PASSED, "failed": FAILED, "inconclusive": INCONCLUSIVE}[body["verdict"]]


def listed(values: tuple[str, ...]) -> list[str]:
    """The items of an option that may be repeated, or given once with commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]

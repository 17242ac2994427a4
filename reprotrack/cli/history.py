"""reprotrack history"""

from __future__ import annotations

import click

from reprotrack.audit.history import DEFAULT_BOUNDARIES, read_history
from reprotrack.cli.output import PASSED, answer, answer_json, json_option
from reprotrack.report.history import history_text


@click.command("history")
@click.argument("job", required=False)
@click.option("--suite", metavar="FILE|NAME", help="Only this suite.")
@click.option("--platform", metavar="NAME", help="Only this platform.")
@click.option("--all", "everything", is_flag=True, help="Compare at every boundary, not only the last 10 of each job.")
@json_option
def command(job: str | None, suite: str | None, platform: str | None, everything: bool, as_json: bool) -> int:
    """Show a job's audited runs as spans of identical bits, with what changed between them.

    Without JOB, show every job. Times are UTC.
    """
    boundaries = None if everything else DEFAULT_BOUNDARIES
    history = read_history(job, suite=suite, platform=platform, boundaries=boundaries)
    if as_json:
        answer_json(history)
    else:
        answer(history_text(history, boundaries))
    return PASSED

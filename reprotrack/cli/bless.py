"""reprotrack bless"""

from __future__ import annotations

import click

from reprotrack.audit.bless import bless_run
from reprotrack.cli.output import PASSED, answer, answer_json, json_option, tell
from reprotrack.report.audit import blessing_text


@click.command("bless")
@click.argument("ref")
@click.option("-m", "--reason", metavar="TEXT", help="Why these numbers are right. Kept with the baseline.")
@click.option("--suite", metavar="FILE|NAME", help="The suite, for a run that no audit made.")
@click.option("--job", metavar="NAME", help="The job, for a run that no audit made.")
@click.option("--platform", metavar="NAME", help="In place of the run's own platform.")
@json_option
def command(
    ref: str, reason: str | None, suite: str | None, job: str | None, platform: str | None, as_json: bool
) -> int:
    """Make the run REF the baseline of its job, on its platform.

    Earlier baselines stay in the job's history, and blessing one of them again goes back to it.
    """
    blessing = bless_run(ref, suite=suite, job=job, platform=platform, reason=reason, tell=tell)
    if as_json:
        answer_json(blessing)
    else:
        answer(blessing_text(blessing))
    return PASSED

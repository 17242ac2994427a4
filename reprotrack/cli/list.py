"""reprotrack list"""

from __future__ import annotations

import click

from reprotrack.api.inspecting import newest_runs
from reprotrack.cli.output import PASSED, answer, answer_json, json_option, tell
from reprotrack.report.runs import runs_text

_SHOWN = 30


@click.command("list")
@click.option("-n", "--limit", type=click.IntRange(min=0), metavar="N", help=f"The newest N; 0 for all. [{_SHOWN}]")
@click.option("--local", is_flag=True, help="Only the runs on this machine, without asking MLflow.")
@click.option("--experiment", metavar="NAME", help="Only the runs of this MLflow experiment.")
@click.option("--filter", "query", metavar="FILTER", help="Only the runs that this MLflow filter finds.")
@json_option
def command(limit: int | None, local: bool, experiment: str | None, query: str | None, as_json: bool) -> int:
    """List the runs on this machine and in MLflow, newest last. --json lists all unless given --limit."""
    if local and (experiment is not None or query is not None):
        raise click.UsageError("--experiment and --filter ask MLflow, so they cannot go with --local.")
    if limit is None and not as_json:
        limit = _SHOWN
    listing = newest_runs(limit or None, local=local, experiment=experiment, query=query, tell=tell)
    if as_json:
        answer_json(listing)
    else:
        answer(runs_text(listing))
    return PASSED

"""reprotrack list"""

from __future__ import annotations

import click

from reprotrack.cli.output import PASSED, answer, answer_json, json_option, tell
from reprotrack.report.runs import runs_json, runs_text
from reprotrack.store.refs import list_runs
from reprotrack.store.search import search_runs

_SHOWN = 30


@click.command("list")
@click.option("-n", "--limit", type=click.IntRange(min=0), metavar="N", help=f"The newest N; 0 for all. [{_SHOWN}]")
@click.option("--local", is_flag=True, help="Only the runs on this machine, without asking MLflow.")
@click.option("--experiment", metavar="NAME", help="Only the runs of this MLflow experiment.")
@click.option("--filter", "query", metavar="FILTER", help="Only the runs that this MLflow filter finds.")
@json_option
def command(limit: int | None, local: bool, experiment: str | None, query: str | None, as_json: bool) -> int:
    """List the runs on this machine and in MLflow, newest last. --json lists all unless given --limit."""
    wanted = limit or None if limit is not None or as_json else _SHOWN
    fetched = wanted and wanted + 1  # to tell whether there are more
    if experiment is None and query is None:
        runs = list_runs(tell=tell, ask_store=not local, limit=fetched)
    elif local:
        raise click.UsageError("--experiment and --filter ask MLflow, so they cannot go with --local.")
    else:
        runs = search_runs(experiment=experiment, filter=query, limit=fetched)
    shown = runs[-wanted:] if wanted else runs
    if as_json:
        answer_json(runs_json(shown))
    else:
        answer(runs_text(shown, more=len(shown) < len(runs)))
    return PASSED

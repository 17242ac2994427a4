"""reprotrack show"""

from __future__ import annotations

import click

from reprotrack.api.inspecting import shown_run
from reprotrack.cli.output import PASSED, answer, answer_json, json_option, tell
from reprotrack.report.runs import run_text
from reprotrack.store.links import link_lines
from reprotrack.store.refs import resolve


@click.command("show")
@click.argument("ref", metavar="RUN")
@click.option("--all", "everything", is_flag=True, help="Show every fact.")
@json_option
def command(ref: str, everything: bool, as_json: bool) -> int:
    """Show one run: how it ran and ended, what was recorded, and whether its replicas agree."""
    run = shown_run(resolve(ref, tell=tell))
    if as_json:
        answer_json(run)
    else:
        answer("\n".join([run_text(run, everything=everything), *link_lines(run.path)]))
    return PASSED

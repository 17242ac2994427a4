"""reprotrack show"""

from __future__ import annotations

import click

from reprotrack.cli.output import PASSED, answer, answer_json, json_option, tell
from reprotrack.diff.replicas import replica_mismatch
from reprotrack.report.runs import run_json, run_text
from reprotrack.store.links import link_lines
from reprotrack.store.refs import resolve


@click.command("show")
@click.argument("ref", metavar="RUN")
@click.option("--all", "everything", is_flag=True, help="Show every fact.")
@json_option
def command(ref: str, everything: bool, as_json: bool) -> int:
    """Show one run: how it ran and ended, what was recorded, and whether its replicas agree."""
    record = resolve(ref, tell=tell)
    mismatch = replica_mismatch(record)
    if as_json:
        answer_json(run_json(record, mismatch))
    else:
        answer("\n".join([run_text(record, mismatch, everything=everything), *link_lines(record.folder)]))
    return PASSED

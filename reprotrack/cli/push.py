"""`reprotrack push`."""

from __future__ import annotations

from pathlib import Path

import click

from reprotrack.cli.output import BAD_INPUT, PASSED, answer, tell
from reprotrack.errors import ReprotrackError


@click.command("push")
@click.argument("refs", nargs=-1, metavar="[RUN]...")
@click.option("--to", "uri", metavar="URI", help="Upload to this store, whatever the run was meant for.")
@click.option("--data", is_flag=True, help="Upload the kept data files too.")
def command(refs: tuple[str, ...], uri: str | None, data: bool) -> int:
    """Upload runs of this machine to MLflow, or complete their upload. Nothing is added twice.

    A RUN is a run folder, a name or an id. Without any, every upload that began here and did not end is completed.
    """
    from reprotrack.publish.push import push, unfinished_uploads
    from reprotrack.store.links import link_lines
    from reprotrack.store.receipt import read_receipt
    from reprotrack.store.refs import resolve

    runs: list[str | Path] = [*refs] or [run.folder for run in unfinished_uploads() if run.folder]
    if not runs:
        answer("No upload is unfinished. To upload a run that was recorded with --no-mlflow: reprotrack push RUN")
    code = PASSED
    for run in runs:
        try:
            record = resolve(run, tell=tell, ask_store=False)
            run_id = push(record.folder, uri=uri, data=data, tell=tell)
        except ReprotrackError as error:
            tell(f"error: {error}")
            code = BAD_INPUT
            continue
        receipt = read_receipt(record.folder)
        answer(f"Uploaded  {record.info.name} as run {run_id}" + (f" to {receipt.uri}" if receipt else ""))
        for line in link_lines(record.folder):
            answer(line)
    return code

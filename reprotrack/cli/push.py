"""`reprotrack push`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from reprotrack.cli.output import BAD_INPUT, PASSED, answer, tell
from reprotrack.errors import ReprotrackError
from reprotrack.store.location import public_uri


@click.command("push")
@click.argument("refs", nargs=-1, metavar="[RUN]...")
@click.option("--to", "uri", metavar="URI", help="Upload to this store, whatever the run was meant for.")
@click.option("--data", is_flag=True, help="Upload the kept data files too.")
def command(refs: tuple[str, ...], uri: str | None, data: bool) -> int:
    """Upload runs of this machine to MLflow, or complete their upload. Nothing is added twice.

    A RUN is a run folder, a name or an id. Without any, every upload that began here and did not end is completed.
    """
    from reprotrack.audit.postponed import complete_audit, postponed_audits
    from reprotrack.publish.push import destination, push, unfinished_uploads
    from reprotrack.store.links import link_lines
    from reprotrack.store.receipt import read_receipt
    from reprotrack.store.refs import resolve

    runs: list[str | Path] = [*refs] or [run.folder for run in unfinished_uploads() if run.folder]
    audits = [] if refs or uri else postponed_audits()
    if not runs and not audits:
        answer("No upload is unfinished. To upload a run that was recorded with --no-mlflow: reprotrack push RUN")
    attempts = _Attempts()
    for run in runs:
        try:
            record = resolve(run, tell=tell, ask_store=False)
            store = uri or destination(record)
        except ReprotrackError as error:
            attempts.fail(str(error))
            continue
        upload = partial(push, record.folder, uri=store, data=data, tell=tell)
        if run_id := attempts.make(f'"{record.info.name}"', store, upload):
            receipt = read_receipt(record.folder)
            answer(f"Uploaded  {record.info.name} as run {run_id}" + (f" to {receipt.uri}" if receipt else ""))
            for line in link_lines(record.folder):
                answer(line)
    for folder, store in audits:
        if run_id := attempts.make(f"the audit {folder.name}", store, partial(complete_audit, folder, store)):
            answer(f"Uploaded  the audit {folder.name} as run {run_id}")
    return attempts.code


class _Attempts:
    """Asks a store that does not answer only once, since each try can take a whole time-out."""

    def __init__(self) -> None:
        self.code = PASSED
        self._unreachable: set[str] = set()

    def fail(self, problem: str) -> None:
        tell(f"error: {problem}")
        self.code = BAD_INPUT

    def make(self, what: str, store: str, upload: Callable[[], str]) -> str | None:
        """The MLflow run id, or None after telling why not."""
        if store in self._unreachable:
            self.fail(f"{what} is not uploaded: its store, {public_uri(store)}, cannot be reached.")
            return None
        try:
            return upload()
        except ReprotrackError as error:
            if error.slug == "store-unreachable":
                self._unreachable.add(store)
            self.fail(f"{what} is not uploaded: {error}")
            return None

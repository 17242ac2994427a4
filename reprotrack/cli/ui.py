"""`reprotrack ui`."""

from __future__ import annotations

import contextlib
import os
import sys
import webbrowser

import click

from reprotrack.cli.output import PASSED, answer, tell
from reprotrack.errors import ReprotrackError
from reprotrack.launch.signals import termination_as_interrupt
from reprotrack.store import location
from reprotrack.store.links import Links
from reprotrack.store.receipt import Receipt, read_receipt


@click.command("ui")
@click.argument("refs", nargs=-1, metavar="[RUN]...")
@click.option("--port", type=click.IntRange(1, 65535), help="By default the first free one from 5000 on.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
def command(refs: tuple[str, ...], port: int | None, no_browser: bool) -> int:
    """Open the MLflow UI on the store in use: on its runs, on one RUN, or on the comparison of several.

    A store that is not a server is served on localhost until Ctrl-C.
    """
    from reprotrack.store import server, tracking

    receipts = [_receipt(ref) for ref in refs]
    uri = location.tracking_uri()
    if receipts and receipts[0].uri != location.public_uri(uri):
        uri = receipts[0].uri
    if any(receipt.uri != receipts[0].uri for receipt in receipts):
        raise ReprotrackError(
            f"these runs are in different stores. Copy them to one: reprotrack push --to {receipts[0].uri} RUN",
            "not-uploaded",
        )
    if not tracking.exists(uri):
        raise ReprotrackError(
            f"there is no store at {uri} yet. Record a run here first, or set MLFLOW_TRACKING_URI.", "no-store"
        )
    if not location.is_server(uri):
        port = server.free_port(port)
    with tracking.connect(uri) as store:
        experiment = receipts[0].experiment_id if receipts else store.landing_experiment()
    if location.is_server(uri) or not port:
        _open(Links(store.uri), experiment, receipts, no_browser)
        return PASSED

    tell(f"Starting the MLflow UI on {store.uri}. Ctrl-C ends it.")
    with contextlib.suppress(KeyboardInterrupt), termination_as_interrupt(), server.serving(uri, port) as process:
        _open(Links(f"http://{server.HOST}:{port}"), experiment, receipts, no_browser)
        code = process.wait()
        raise ReprotrackError(f"the MLflow server ended with code {code}. Start it again.", "ui-failed")
    return PASSED


def _receipt(ref: str) -> Receipt:
    from reprotrack.store.receipt import usable_uri
    from reprotrack.store.refs import resolve

    folder = resolve(ref, tell=tell).folder
    receipt = read_receipt(folder)
    if receipt is None or not receipt.run_id or not usable_uri(receipt.uri, receipt.origin, folder):
        raise ReprotrackError(f'"{ref}" is not in MLflow. Upload it with `reprotrack push {ref}`.', "not-uploaded")
    return receipt


def _open(links: Links, experiment: str, receipts: list[Receipt], no_browser: bool) -> None:
    run_ids = [receipt.run_id for receipt in receipts]
    if len(run_ids) > 1:
        link = links.compare([receipt.experiment_id for receipt in receipts], run_ids)
    else:
        link = links.run(experiment, run_ids[0]) if run_ids else links.runs(experiment)
    answer(link)
    # Without a screen, Python would start a text browser in this terminal.
    has_screen = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if has_screen and not no_browser:
        webbrowser.open(link)

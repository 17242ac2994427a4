"""reprotrack soak"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from reprotrack.checks.soak.plan import Sizes, SoakPlan
from reprotrack.cli.check_result import hand_over, listed, mlflow_option
from reprotrack.cli.output import json_option, tell
from reprotrack.errors import ReprotrackError
from reprotrack.report.soak import progress_text, soak_text
from reprotrack.results.soak import SoakProgress

_LOG_SECONDS = 30  # between progress lines, where they cannot be redrawn
_MAX_WORKERS = 64


def _parse_devices(values: tuple[str, ...]) -> tuple[int, ...]:
    """Empty for every GPU."""
    items = listed(values)
    if [item.lower() for item in items] == ["all"]:
        return ()
    if not 0 < len(items) <= _MAX_WORKERS or not all(re.fullmatch(r"-1|[0-9]{1,3}", item) for item in items):
        raise ReprotrackError(
            f'-i "{",".join(values)}" names no devices. Give a GPU index, several as 0,1, all, or -1 for the CPU.',
            "bad-option",
        )
    return tuple(map(int, items))


@contextlib.contextmanager
def _redrawn_progress() -> Iterator[Callable[[SoakProgress], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield lambda progress: live.update(Text(progress_text(progress)), refresh=True)


@contextlib.contextmanager
def _logged_progress() -> Iterator[Callable[[SoakProgress], None]]:
    due = 1.0

    def log(progress: SoakProgress) -> None:
        nonlocal due
        if progress.seconds >= due:
            due += _LOG_SECONDS
            tell(progress_text(progress))

    yield log


@click.command(context_settings={"show_default": True})
@click.option(
    "-i",
    "--device",
    "devices",
    multiple=True,
    default=["0"],
    metavar="N",
    help="GPU index; 0,1 or all for several; -1 for the CPU.",
)
@click.option("-t", "--minutes", type=float, default=SoakPlan.minutes, help="0 or less runs until Ctrl-C.")
@click.option("-bs", "--batch-size", type=int, default=Sizes.batch_size)
@click.option("--blocks", type=int, default=Sizes.blocks)
@click.option("--channels", type=int, default=Sizes.channels)
@click.option("--size", type=int, default=Sizes.size, help="Height and width.")
@click.option("--seed", type=int, default=SoakPlan.seed)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where a fault's tensors are kept.  [default: .reprotrack/soak]",
)
@click.option("--self-test", is_flag=True, help="Flip one bit, and pass only if it is caught.")
@click.option("--replay", type=click.Path(path_type=Path), metavar="FOLDER", help="Run a kept fault's tensors again.")
@json_option
@mlflow_option
def command(
    devices: tuple[str, ...],
    minutes: float,
    seed: int,
    out: Path | None,
    self_test: bool,
    replay: Path | None,
    as_json: bool,
    mlflow: bool,
    **sizes: int,
) -> int:
    """Stress a device with a reversible network, and demand the same bits from every repeat."""
    from reprotrack.checks.soak import modes
    from reprotrack.launch.signals import termination_as_interrupt
    from reprotrack.schema.run import home

    if self_test and replay:
        raise ReprotrackError("--self-test and --replay exclude each other. Give one.", "bad-option")
    plan = SoakPlan(_parse_devices(devices), minutes, Sizes(**sizes), seed)
    display = _redrawn_progress() if sys.stderr.isatty() else _logged_progress()
    with termination_as_interrupt(), display as show_progress:  # a scheduler's time limit gets the summary too
        if self_test:
            result = modes.self_test(plan, show_progress)
        elif replay:
            result = modes.replay(plan, replay, show_progress)
        else:
            result = modes.soak(plan, out or home() / "soak", show_progress)
    return hand_over("soak", result, soak_text(result), as_json=as_json, mlflow=mlflow)

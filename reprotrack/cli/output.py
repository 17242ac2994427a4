"""What every command shares: exit codes, and which stream gets what."""

from __future__ import annotations

import click

from reprotrack.text import printable

PASSED, FAILED, BAD_INPUT, INCONCLUSIVE = 0, 1, 2, 3

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, to stdout.")


def answer(text: str) -> None:
    """The result, on stdout."""
    click.echo(printable(text))


def answer_json(result: object) -> None:
    from reprotrack.report.plain import strict_json  # `--help` should not wait for msgspec

    click.echo(strict_json(result))


def tell(text: str) -> None:
    """Progress, warnings and errors, on stderr."""
    click.echo(printable(text), err=True)


result_option = click.option(
    "--result", "results", multiple=True, metavar="PATTERN", help="Written files that match count for the verdict."
)
ignore_option = click.option(
    "--ignore", "ignored", multiple=True, metavar="PATTERN", help="Leave out a saved value or a result known to vary."
)

"""reprotrack doctor"""

from __future__ import annotations

import os
import sys

import click

from reprotrack.cli.check_result import hand_over, listed, mlflow_option
from reprotrack.cli.output import json_option, tell


@click.command()
@click.option("--modules", multiple=True, metavar="A,B", help="Import these and torch in every order.  [default: cupy]")
@json_option
@mlflow_option
def command(modules: tuple[str, ...], as_json: bool, mlflow: bool) -> int:
    """Check devices, CUDA libraries, packages and import order.

    Exits 1 if something is broken. Having no GPU is not.
    """
    # `python -m` puts the working folder first, where the very files that we look for would hide our own imports.
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    from reprotrack.checks.doctor.examine import examine
    from reprotrack.report.doctor import doctor_text

    result = examine(listed(modules), lambda stage: tell(f"checking {stage}"))
    return hand_over("doctor", result, doctor_text(result), as_json=as_json, mlflow=mlflow)

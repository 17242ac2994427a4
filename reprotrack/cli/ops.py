"""reprotrack ops"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection

import click

from reprotrack.checks.ops.catalogue import BACKENDS, FLOATS, FRAMEWORKS, OPERATIONS
from reprotrack.cli.check_result import hand_over, listed, mlflow_option
from reprotrack.cli.output import json_option, tell
from reprotrack.errors import ReprotrackError
from reprotrack.text import did_you_mean


def _bad_option(message: str) -> ReprotrackError:
    return ReprotrackError(message, "bad-option")


def _known(option: str, name: str, known: Collection[str]) -> str:
    if name.lower() not in known:
        hint = did_you_mean(name, known)
        raise _bad_option(f'{option} "{name}" is not known.{hint} Use {", ".join(known)}.')
    return name.lower()


def _parse_choices(option: str, values: tuple[str, ...], known: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_known(option, name, known) for name in listed(values)))


def _parse_interpreters(values: tuple[str, ...]) -> dict[str, str]:
    interpreters = {}
    for value in values:
        framework, _, path = value.partition("=")
        program = shutil.which(os.path.expanduser(path))
        if program is None:
            raise _bad_option(f'--python "{value}" names no program. Write it as jittor=/path/to/bin/python.')
        interpreters[_known("--python", framework, FRAMEWORKS)] = program
    return interpreters


def _parse_axis(text: str) -> int | None:
    """None flattens."""
    if text.lower() in ("all", "none"):
        return None
    if not re.fullmatch(r"-?[0-9]{1,3}", text):
        raise _bad_option(f'--axis "{text}" is not an axis. Give one number, or all.')
    return int(text)


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"[0-9]{1,12}", size) for size in sizes):
        raise _bad_option(f'--shape "{text}" is not a shape. Write it as 512,256,64.')
    return tuple(map(int, sizes))


@click.command()
@click.argument("file", required=False)
@click.option("--op", "operations", multiple=True, metavar="A,B", help=f"Of {', '.join(OPERATIONS)}.  [default: all]")
@click.option(
    "--axis", default="-1", metavar="N", show_default=True, help="Of reductions, cumsum and softmax; all flattens."
)
@click.option("--keepdim", is_flag=True, help="Keep the reduced axis.")
@click.option(
    "--array", "arrays", multiple=True, metavar="NAME", help="An array of FILE; may be repeated.  [default: all]"
)
@click.option("--dtype", type=click.Choice(FLOATS, case_sensitive=False), help="Convert the input first.")
@click.option("--shape", metavar="A,B", help="Of generated input.  [default: 32,48,64]")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Of generated input.")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="A,B",
    help=f"Of {', '.join(BACKENDS)}.  [default: all but the last]",
)
@click.option(
    "--python",
    "interpreters",
    multiple=True,
    metavar="NAME=PATH",
    help="The interpreter that has a framework, such as jittor.",
)
@click.option("--tf32", is_flag=True, help="Let GPUs use TF32 in matmul, and allow for it.")
@click.option("--all", "everything", is_flag=True, help="Show every backend and pair of every operation.")
@json_option
@mlflow_option
def command(
    file: str | None,
    operations: tuple[str, ...],
    axis: str,
    keepdim: bool,
    arrays: tuple[str, ...],
    dtype: str | None,
    shape: str | None,
    seed: int,
    backends: tuple[str, ...],
    interpreters: tuple[str, ...],
    tf32: bool,
    everything: bool,
    as_json: bool,
    mlflow: bool,
) -> int:
    """Run operations on each framework, and say whether their differences are rounding or a bug.

    FILE is a .npz, .npy or .safetensors file. Without it, the input is generated.
    """
    from reprotrack.checks.ops.cases import OpsPlan
    from reprotrack.checks.ops.survey import survey
    from reprotrack.report.ops import ops_text

    if file is not None and shape is not None:
        raise _bad_option(f"--shape is for generated input, but {file} was given. Leave one of them out.")
    if file is None and arrays:
        raise _bad_option(f'--array "{arrays[0]}" needs a file. Give one, or leave --array out.')
    plan = OpsPlan(
        file=file,
        arrays=tuple(dict.fromkeys(arrays)),
        operations=_parse_choices("--op", operations, OPERATIONS),
        axis=_parse_axis(axis),
        keepdim=keepdim,
        dtype=dtype,
        shape=OpsPlan.shape if shape is None else _parse_shape(shape),
        seed=seed,
        tf32=tf32,
    )
    result = survey(plan, _parse_choices("--backend", backends, BACKENDS), _parse_interpreters(interpreters), tell)
    return hand_over("ops", result, ops_text(result, everything=everything), as_json=as_json, mlflow=mlflow)

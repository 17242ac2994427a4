"""Writes a suite's overrides and matrices in Hydra's grammar.

A value is quoted only where Hydra would misread it, since quotes would turn `1e-3` and `true` into text.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from hydra.core.override_parser.types import Quote, QuotedString

from reprotrack.audit import suite_values
from reprotrack.audit.suite_yaml import SuiteEntry, SuiteMistake

# Plain characters, an interpolation, or a backslash that escapes nothing.
_NEEDS_NO_QUOTES = re.compile(r"(?:\$\{[^}]+\}|[-\w/:+.$%*@?| ]|\\(?=[-\w/+.$%*@?|]))++", re.ASCII)
_IN_HYDRAS_GRAMMAR_ALREADY = re.compile(r"""'.*'|".*"|\[.*\]|\{.*\}""", re.DOTALL)
_UNQUOTED_IN_A_NAME = re.compile(r"[-\w/:+.\\$%*@?| ]*|['\"\[{].*|.*\$\{.*", re.ASCII | re.DOTALL)


class MatrixValue(NamedTuple):
    label: str  # its part of the job's name
    override: str


def hydra_quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _for_hydra(text: str) -> str:
    is_bare = text == text.strip() and _NEEDS_NO_QUOTES.fullmatch(text)
    if is_bare or _IN_HYDRAS_GRAMMAR_ALREADY.fullmatch(text.strip()):
        return text
    return hydra_quoted(text)


def _for_a_name(text: str) -> str:
    """Baselines are kept under their jobs' names, so this spelling must never change, whatever Hydra makes of it."""
    if _UNQUOTED_IN_A_NAME.fullmatch(text):
        return text
    return "'" + text.replace("'", "\\'") + "'"


def override(key: str, value: SuiteEntry, spell: Callable[[str], str] = _for_hydra) -> str:
    """`key=value`. A key such as `--lr` is a plain option, which Hydra never sees."""
    if key.startswith("-"):
        return f"{key}={suite_values.word(value, may_be_empty=True)}"
    if value.is_text and not value.written:
        return f"{key}="
    return f"{key}={_spelt(value, spell)}"


def _spelt(value: SuiteEntry, spell: Callable[[str], str]) -> str:
    if value.is_null:
        return "null"
    if value.is_list:
        return "[" + ",".join(_spelt(item, spell) for item in value.as_list()) + "]"
    if value.is_mapping:
        return "{" + ",".join(f"{key}:{_spelt(item, spell)}" for key, item in value.as_mapping().items()) + "}"
    return spell(suite_values.text(value, may_be_empty=True))


def read_overrides(entry: SuiteEntry) -> tuple[str, ...]:
    """From a mapping, a line of words, or a list of words and mappings. Words are passed on as they are."""
    if entry.is_mapping:
        return tuple(override(key, value) for key, value in entry.as_mapping().items())
    if entry.is_list:
        overrides: list[str] = []
        for item in entry.as_list():
            overrides += read_overrides(item) if item.is_mapping else [suite_values.text(item)]
        return tuple(overrides)
    if entry.is_null:
        return ()
    try:
        return tuple(shlex.split(suite_values.text(entry, may_be_empty=True)))
    except ValueError:
        raise entry.wrong("a list such as [model=mlp, steps=20]; here a quote is not closed") from None


def read_matrix(entry: SuiteEntry) -> list[list[MatrixValue]]:
    """For each key, its values. Sorted by key, so that reordering the file renames no job."""
    if entry.is_null:
        return []
    axes = []
    for key, values in sorted(entry.as_mapping().items()):
        if values.is_null or not values.as_list():
            raise SuiteMistake(values.line, f'the matrix has no value for "{key}". List at least one.')
        if "," in values.written:
            raise values.wrong(f"a list: write [{values.written[:80]}]")
        axes.append([MatrixValue(override(key, one, _for_a_name), override(key, one)) for one in values.as_list()])
    return axes

"""Writes a suite's overrides and matrices in Hydra's grammar.

A value is quoted only where Hydra would misread it. Quotes would turn `1e-3` and `true` into text, and a matrix's
values are part of its jobs' names, under which baselines are kept.
"""

from __future__ import annotations

import re
import shlex

from hydra.core.override_parser.types import Quote, QuotedString

from reprotrack.audit import suite_values
from reprotrack.audit.suite_yaml import SuiteEntry, SuiteMistake

# Plain characters, an interpolation, or a backslash that escapes nothing.
_NEEDS_NO_QUOTES = re.compile(r"(?:\$\{[^}]+\}|[-\w/:+.$%*@?| ]|\\(?=[-\w/+.$%*@?|]))++", re.ASCII)
_IN_HYDRAS_GRAMMAR_ALREADY = re.compile(r"""'.*'|".*"|\[.*\]|\{.*\}""", re.DOTALL)


def hydra_quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def override(key: str, value: SuiteEntry) -> str:
    """`key=value`. A key such as `--lr` is a plain option, which Hydra never sees."""
    if key.startswith("-"):
        return f"{key}={suite_values.word(value, may_be_empty=True)}"
    if value.is_text and not value.written:
        return f"{key}="
    return f"{key}={_hydra_value(value)}"


def _hydra_value(value: SuiteEntry) -> str:
    if value.is_null:
        return "null"
    if value.is_list:
        return "[" + ",".join(map(_hydra_value, value.as_list())) + "]"
    if value.is_mapping:
        return "{" + ",".join(f"{key}:{_hydra_value(item)}" for key, item in value.as_mapping().items()) + "}"
    text = suite_values.text(value, may_be_empty=True)
    is_bare = text == text.strip() and _NEEDS_NO_QUOTES.fullmatch(text)
    if is_bare or _IN_HYDRAS_GRAMMAR_ALREADY.fullmatch(text):
        return text
    return hydra_quoted(text)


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


def read_matrix(entry: SuiteEntry) -> list[list[str]]:
    """For each key, its overrides. Sorted by key, so that reordering the file renames no job."""
    if entry.is_null:
        return []
    axes = []
    for key, values in sorted(entry.as_mapping().items()):
        if values.is_null or not values.as_list():
            raise SuiteMistake(values.line, f'the matrix has no value for "{key}". List at least one.')
        if "," in values.written:
            raise values.wrong(f"a list: write [{values.written[:80]}]")
        axes.append([override(key, value) for value in values.as_list()])
    return axes

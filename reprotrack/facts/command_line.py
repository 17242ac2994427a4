"""Splits a command line into its options, with or without the parser's declarations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ASSIGNMENT = re.compile(r"(?:\+{0,2}|~)([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)

# Values of argparse's `nargs`, and one of our own for an option that no parser declared.
_REMAINDER = "..."
_SUBCOMMAND = "A..."
_OPEN_ENDED = ("*", "+", _REMAINDER)
_UNDECLARED = "undeclared"


class Parameter(NamedTuple):
    """What a parser declared."""

    name: str
    flags: tuple[str, ...]  # none for a positional
    nargs: int | str  # as in argparse


@dataclass(frozen=True)
class TypedValue:
    """The words from `start` to `end` give `name` its value."""

    name: str
    start: int
    end: int
    value: str
    positional: bool = False


def is_assignment(word: str) -> bool:
    """`lr=0.1`, also with Hydra's `+`, `++` or `~` in front."""
    return bool(_ASSIGNMENT.fullmatch(word))


def split_words(words: Sequence[str], parameters: Sequence[Parameter] = ()) -> list[TypedValue]:
    by_flag = {flag: parameter for parameter in parameters for flag in parameter.flags}
    positionals = [parameter for parameter in parameters if not parameter.flags]
    options: list[TypedValue] = []
    loose: list[int] = []  # the words that belong to no option
    index = 0
    while index < len(words):
        if words[index] == "--":
            loose += range(index + 1, len(words))
            break
        if _is_option(words[index]):
            options.append(_option_at(index, words, by_flag, has_positionals=bool(positionals)))
            index = options[-1].end
        else:
            loose.append(index)
            index += 1
    return sorted(options + _positionals(words, loose, positionals), key=lambda typed: typed.start)


def _is_option(word: str) -> bool:
    if len(word) < 2 or not word.startswith("-"):
        return False
    return not _NEGATIVE_NUMBER.fullmatch(word) and " " not in word.partition("=")[0]


def _declared(flag: str, by_flag: Mapping[str, Parameter]) -> Parameter | None:
    """Like argparse, it accepts an abbreviation that fits one parameter alone."""
    if flag in by_flag:
        return by_flag[flag]
    fitting = {(found.name, found.nargs): found for whole, found in by_flag.items() if whole.startswith(flag)}
    return fitting.popitem()[1] if len(fitting) == 1 else None


def _option_at(
    start: int, words: Sequence[str], by_flag: Mapping[str, Parameter], *, has_positionals: bool
) -> TypedValue:
    flag, equals, attached = words[start].partition("=")
    parameter = _declared(flag, by_flag)
    if parameter is None:
        if not flag.startswith("--") and flag[:2] in by_flag:  # -j4, or -vv
            return TypedValue(by_flag[flag[:2]].name, start, start + 1, words[start][2:])
        parameter = Parameter(flag.lstrip("-").replace("-", "_"), (flag,), _UNDECLARED)
    if equals:
        return TypedValue(parameter.name, start, start + 1, attached)
    values = _values_among(words[start + 1 :], parameter.nargs, has_positionals=has_positionals)
    return TypedValue(parameter.name, start, start + 1 + len(values), " ".join(values or ["True"]))


def _values_among(following: Sequence[str], nargs: int | str, *, has_positionals: bool) -> Sequence[str]:
    """The words after an option that are its values."""
    if isinstance(nargs, int):
        return following[:nargs]
    if nargs == _REMAINDER:
        return following
    if nargs == "?" or (nargs == _UNDECLARED and has_positionals):
        following = following[:1]
    for count, word in enumerate(following):
        if _is_option(word) or (nargs == _UNDECLARED and count > 0 and is_assignment(word)):
            return following[:count]
    return following


def _positionals(words: Sequence[str], loose: list[int], declared: list[Parameter]) -> list[TypedValue]:
    """Deals the loose words out to the declared positionals. Those left over are named by their number."""
    found = []
    for place, parameter in enumerate(declared):
        needed_later = sum(_fewest_words(later.nargs) for later in declared[place + 1 :])
        count = _words_taken(parameter.nargs, spare=max(len(loose) - needed_later, 0))
        for index in loose[:count]:
            # A list of KEY=VALUE words, as in `--config a.yaml lr=0.1 wd=0`, holds one option each.
            if parameter.nargs in _OPEN_ENDED and is_assignment(words[index]):
                found.append(_assignment_at(index, words))
            else:
                found.append(TypedValue(parameter.name, index, index + 1, words[index], positional=True))
        loose = loose[count:]
    number = 0
    for index in loose:
        if is_assignment(words[index]):
            found.append(_assignment_at(index, words))
        else:
            number += 1
            found.append(TypedValue(str(number), index, index + 1, words[index], positional=True))
    return found


def _assignment_at(index: int, words: Sequence[str]) -> TypedValue:
    key, _, value = words[index].lstrip("+~").partition("=")
    return TypedValue(key, index, index + 1, value)


def _fewest_words(nargs: int | str) -> int:
    if isinstance(nargs, int):
        return nargs
    return 1 if nargs in ("+", _SUBCOMMAND) else 0


def _words_taken(nargs: int | str, spare: int) -> int:
    """`spare` words are not needed by the positionals that follow."""
    if nargs in _OPEN_ENDED:
        return spare
    if nargs == "?":
        return min(spare, 1)
    return _fewest_words(nargs)

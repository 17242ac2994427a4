"""Splitting a command line into its options, with or without the parser's declarations."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

Parameter = tuple[str, tuple[str, ...], int | str]  # name, option strings, argparse's nargs

_NEGATIVE = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ASSIGNMENT = re.compile(r"(?:\+{0,2}|~)([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
_OPEN_ENDED = ("*", "+", "...")


@dataclass(frozen=True)
class Piece:
    """The words from `start` to `end` give `name` its value."""

    name: str
    start: int
    end: int
    value: str
    positional: bool = False


def is_option(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and not _NEGATIVE.fullmatch(word) and " " not in word.partition("=")[0]


def is_assignment(word: str) -> bool:
    return bool(_ASSIGNMENT.fullmatch(word))


def split_words(words: Sequence[str], parameters: Sequence[Parameter] = ()) -> list[Piece]:
    options = {option: (name, count) for name, strings, count in parameters for option in strings}
    positionals = [(name, count) for name, strings, count in parameters if not strings]
    pieces: list[Piece] = []
    loose: list[int] = []
    index = 0
    while index < len(words):
        if words[index] == "--":
            loose += range(index + 1, len(words))
            break
        if is_option(words[index]):
            pieces.append(_option(words, index, options, greedy=not positionals))
            index = pieces[-1].end
        else:
            loose.append(index)
            index += 1
    return sorted(pieces + _positionals(words, loose, positionals), key=lambda piece: piece.start)


def _option(words: Sequence[str], start: int, options: dict[str, tuple[str, int | str]], *, greedy: bool) -> Piece:
    flag, equals, attached = words[start].partition("=")
    abbreviated = {options[option] for option in options if option.startswith(flag)} if flag not in options else set()
    if flag in options or len(abbreviated) == 1:
        name, count = options.get(flag) or abbreviated.pop()
    elif flag[1] != "-" and flag[:2] in options:  # -j4, or -vv
        return Piece(options[flag[:2]][0], start, start + 1, words[start][2:])
    else:
        name, count = flag.lstrip("-").replace("-", "_"), "unknown"
    if equals:
        return Piece(name, start, start + 1, attached)
    most = count if isinstance(count, int) else 1 if count == "?" or (count == "unknown" and not greedy) else len(words)
    end = start + 1
    while end < len(words) and end - start <= most:
        if count != "..." and not isinstance(count, int) and is_option(words[end]):
            break
        if count == "unknown" and end > start + 1 and is_assignment(words[end]):
            break
        end += 1
    return Piece(name, start, end, " ".join(words[start + 1 : end]) if end > start + 1 else "True")


def _positionals(words: Sequence[str], loose: list[int], declared: list[tuple[str, int | str]]) -> list[Piece]:
    pieces = []
    for place, (name, count) in enumerate(declared):
        needed_later = sum(
            later if isinstance(later, int) else later in ("+", "A...") for _, later in declared[place + 1 :]
        )
        spare = max(len(loose) - needed_later, 0)
        taken = (
            count
            if isinstance(count, int)
            else 1
            if count == "A..."
            else spare
            if count in _OPEN_ENDED
            else min(spare, 1)
        )
        for index in loose[:taken]:
            # A list of KEY=VALUE words, as in `--config a.yaml lr=0.1 wd=0`, holds one option each.
            assignment = _ASSIGNMENT.fullmatch(words[index]) if count in _OPEN_ENDED else None
            key, value = assignment.groups() if assignment else (name, words[index])
            pieces.append(Piece(key, index, index + 1, value, positional=not assignment))
        loose = loose[taken:]
    number = 0
    for index in loose:
        if assignment := _ASSIGNMENT.fullmatch(words[index]):
            pieces.append(Piece(assignment[1], index, index + 1, assignment[2]))
        else:
            number += 1
            pieces.append(Piece(str(number), index, index + 1, words[index], positional=True))
    return pieces

"""The way back from a fact to a command: spells one option as another run did. Only trials need it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from reprotrack.facts.command_line import is_assignment
from reprotrack.facts.details import Spelling, Words
from reprotrack.schema.facts import Fact


def with_argument(command: Sequence[str], present: Fact | None, wanted: Fact | None) -> list[str] | None:
    """`command`, whose run had the fact `present`, with that one option spelt as in the run that had `wanted`.

    It takes arguments, launcher options and Hydra keys, and a command with its placeholders still in it. None means
    that the command cannot set it: both runs typed the same, or the words came from inside a wrapper script.
    """
    old = Spelling.of(present)
    new = Spelling.of(wanted)
    if old is None or new is None:
        return None
    if old.typed != new.typed:
        return _respelt(list(command), old, new, new.words)
    if new.override is not None:
        return _respelt(list(command), old, new, [new.override])
    return None


def _respelt(command: list[str], old: Spelling, new: Spelling, words: list[str]) -> list[str] | None:
    script = old.script or new.script
    first = command.index(script) + 1 if script in command else 1  # where the arguments begin
    distances = old.at or [0] * len(old.typed)
    position = None
    # From the right, so that a removal does not move the groups that are still to be found.
    for group, distance in reversed(list(zip(old.typed, distances, strict=True))):
        position = _find(group, command, first, near=first + distance)
        if position is None:
            return None
        del command[position : position + len(group)]
    if position is None:
        position = _place_for(words, new, command, first)
    if position is None:
        return None
    return command[:position] + words + command[position:]


def _find(group: Words, command: list[str], first: int, near: int) -> int | None:
    """The same words may stand twice, and other options may have been set already, so the nearest match counts."""
    starts = [start for start in range(first, len(command)) if tuple(command[start : start + len(group)]) == group]
    return min(starts, key=lambda start: abs(start - near), default=None)


def _place_for(words: list[str], spelling: Spelling, command: list[str], first: int) -> int | None:
    """Where an option goes that the command lacks."""
    if spelling.first:
        pythons = [index for index, word in enumerate(command) if os.path.basename(word).startswith("python")]
        return pythons[0] + 1 if pythons else None
    if spelling.before in command[first:]:
        return command.index(spelling.before, first)
    if spelling.before is not None:
        return first
    # Hydra wants its overrides side by side.
    overrides = [index for index in range(first, len(command)) if is_assignment(command[index])]
    if overrides and (is_assignment(words[0]) or words[0].startswith("~")):
        return overrides[-1] + 1
    return len(command)

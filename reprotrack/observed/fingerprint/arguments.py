"""One fact for each option of the script and of its launcher, and the way back from a fact to a command.

A fact's detail holds, as JSON, `typed`: the groups of words that set it, and `at`: their distances from `script`, the
word that the script's arguments follow. `before` is a word that it has to precede, such as a subcommand.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reprotrack.facts.redact import known_secrets, redact_command, redact_value
from reprotrack.observed.fingerprint.command_line import Parameter, Piece, is_assignment, split_words
from reprotrack.schema.facts import Fact

_HYDRA_OPTIONS = [
    ("config_name", ("--config-name", "-cn"), 1),
    ("config_path", ("--config-path", "-cp"), 1),
    ("config_dir", ("--config-dir", "-cd"), 1),
]


@dataclass(frozen=True)
class Invocation:
    """The command line of a Python process, secrets replaced."""

    python_options: tuple[str, ...]
    script: str  # a file, a module, or the code after -c
    arguments: tuple[str, ...]


def read_invocation(original: Sequence[str], argv: Sequence[str]) -> Invocation:
    """From sys.orig_argv and sys.argv."""
    words = redact_command(original)
    index = 1
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-", "-m", "-c"):
        index += 2 if words[index] in ("-W", "-X", "--check-hash-based-pycs") else 1
    options = words[1:index]
    index += index < len(words) and words[index] in ("-m", "-c")
    script = words[index] if index < len(words) else ""
    return Invocation(options, script, redact_command(argv[1:]))


def _facts(
    family: str, words: Sequence[str], pieces: list[Piece], values: Mapping[str, str], place: dict[str, str]
) -> list[Fact]:
    by_name: dict[str, list[Piece]] = {name: [] for name in values}
    for piece in pieces:
        by_name.setdefault(piece.name, []).append(piece)
    anchors = sorted(
        [piece.start for piece in pieces if piece.positional] + [i for i, w in enumerate(words) if w == "--"]
    )
    known = known_secrets()
    facts = []
    for name, own in by_name.items():
        value = values[name] if name in values else " ".join(piece.value for piece in own)
        detail = {"typed": json.dumps([words[piece.start : piece.end] for piece in own])}
        if own:
            detail |= {**place, "at": json.dumps([piece.start for piece in own])}
            following = next((anchor for anchor in anchors if anchor >= own[-1].end), None)
            if following is not None:
                detail["before"] = words[following]
        facts.append(Fact(f"{family}.{name}", "config", redact_value(name, value, known=known), detail=detail))
    return facts


def argument_facts(
    invocation: Invocation, parameters: Sequence[Parameter], values: Mapping[str, str], *, hydra: bool
) -> list[Fact]:
    """With `hydra`, the overrides are left to the config's facts."""
    words, place = invocation.arguments, {"script": invocation.script}
    if hydra:
        names = [name for name, _, _ in _HYDRA_OPTIONS]
        return _facts("arg", words, [p for p in split_words(words, _HYDRA_OPTIONS) if p.name in names], {}, place)
    return _facts("arg", words, split_words(words, parameters), values, place)


def launcher_words(invocation: Invocation, command: Sequence[str]) -> list[str]:
    """What the recorded command holds besides its program, the interpreter's options, the script and its arguments."""
    own = list(invocation.arguments)
    words = list(command[1:])
    if own and words[-len(own) :] == own:
        del words[-len(own) :]
    if invocation.script in words[-1:]:
        words.pop()
    if words[-1:] in (["-m"], ["-c"]):
        words.pop()
    options = list(invocation.python_options)
    return words[: -len(options)] if options and words[-len(options) :] == options else words


def launcher_facts(invocation: Invocation, command: Sequence[str], cwd: str) -> list[Fact]:
    """`command` is the one given to `reprotrack run`, or empty."""
    script = invocation.script
    shown = os.path.relpath(script, cwd) if script.startswith(cwd + os.sep) else script
    facts = [Fact("launcher.script", "config", shown, detail={"typed": json.dumps([[script]])})]
    if invocation.python_options:
        options = invocation.python_options
        detail = {"typed": json.dumps([options]), "first": "yes"}
        facts.append(Fact("launcher.python_options", "config", " ".join(options), detail=detail))
    words = launcher_words(invocation, command)
    pieces = split_words(words, [("module", ("-m",), 1), ("standalone", ("--standalone",), 0)])
    place = {"before": script} if script in command else {}
    taken = {fact.id for fact in facts}
    return facts + [fact for fact in _facts("launcher", words, pieces, {}, place) if fact.id not in taken]


def with_argument(command: Sequence[str], present: Fact | None, wanted: Fact | None) -> list[str] | None:
    """`command`, whose run had the fact `present`, with that one option spelt as in the run that had `wanted`.

    It takes arguments, launcher options and Hydra keys, and a command with its placeholders still in it. None means
    that the command cannot set it: both runs typed the same, or the words came from inside a wrapper script.
    """
    try:
        return _rewritten(list(command), present.detail if present else {}, wanted.detail if wanted else {})
    except (ValueError, TypeError, IndexError, RecursionError):  # a detail that we did not write
        return None


def _groups(detail: Mapping[str, str]) -> list[list[str]]:
    groups = json.loads(detail.get("typed", "[]"))
    if not all(isinstance(group, list) and group and all(isinstance(word, str) for word in group) for group in groups):
        raise ValueError(groups)
    return groups


def _rewritten(command: list[str], present: Mapping[str, str], wanted: Mapping[str, str]) -> list[str] | None:
    old, new = _groups(present), _groups(wanted)
    if old == new:
        if "override" not in wanted:
            return None
        new = [[wanted["override"]]]
    script = present.get("script") or wanted.get("script")
    first = command.index(script) + 1 if script in command else 1
    distances = json.loads(present.get("at", "[]")) or [0] * len(old)
    position = None
    for group, distance in reversed(list(zip(old, distances, strict=True))):
        starts = [start for start in range(first, len(command)) if command[start : start + len(group)] == group]
        if not starts:
            return None
        position = min(starts, key=lambda start: abs(start - first - distance))
        del command[position : position + len(group)]
    words = [word for group in new for word in group]
    if position is None:
        position = _place_for(command, first, words, wanted)
    return command[:position] + words + command[position:]


def _place_for(command: list[str], first: int, words: list[str], wanted: Mapping[str, str]) -> int:
    if "first" in wanted:
        pythons = [index for index, word in enumerate(command) if os.path.basename(word).startswith("python")]
        return pythons[0] + 1
    if "before" in wanted:
        return command.index(wanted["before"], first) if wanted["before"] in command[first:] else first
    # Hydra wants its overrides side by side.
    assignments = [index for index in range(first, len(command)) if is_assignment(command[index])]
    if assignments and not words[0].startswith("-") and (is_assignment(words[0]) or words[0].startswith("~")):
        return assignments[-1] + 1
    return len(command)

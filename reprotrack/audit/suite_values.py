"""What each kind of value in a suite may look like. Each reader returns the value, or raises a SuiteMistake."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from reprotrack.audit.suite_yaml import SuiteEntry, SuiteMistake, given_twice
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from reprotrack.observed.plan import parse_size
from reprotrack.text import did_you_mean

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = r"\+?(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TIME_WITH_UNIT = re.compile(rf"({_NUMBER}) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d)(?![a-z]) *")
_SECONDS_BY_INITIAL = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_SECONDS = 20 * 86400
# Words from other tools' files, which no spelling distance would find.
_SYNONYMS = {
    "cmd": "command",
    "run": "command",
    "script": "command",
    "args": "overrides",
    "environment": "env",
    "workdir": "cwd",
    "working-directory": "cwd",
    "outputs": "results",
    "artifacts": "results",
    "exclude": "ignore",
    "tol": "tolerance",
    "max_ulp": "ulp",
    "abs": "atol",
    "rel": "rtol",
}


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence to append to a message. Empty if nothing is close."""
    if _SYNONYMS.get(name) in known:
        name = _SYNONYMS[name]
    return did_you_mean(name, known)


def fields(entry: SuiteEntry, known: Collection[str]) -> dict[str, SuiteEntry]:
    """A mapping with fixed keys, in any letter case. Keys that start with `x-` only hold anchors."""
    found: dict[str, SuiteEntry] = {}
    for written, field in entry.as_mapping().items():
        key = written.strip().lower()
        if key.startswith("x-"):
            continue
        if key not in known:
            hint = suggestion(key, known) or f" Its keys are {', '.join(known)}."
            raise SuiteMistake(field.line, f'{entry.name} has no key "{written[:80]}".{hint}', "unknown-suite-key")
        if key in found:
            raise given_twice(key, found[key], field)
        found[key] = field.called(key)
    return found


def text(entry: SuiteEntry, *, may_be_empty: bool = False) -> str:
    if not entry.is_text or not (may_be_empty or entry.written.strip()):
        raise entry.wrong("text")
    if re.search("[\0\ud800-\udfff]", entry.written):
        problem = f"{entry.name} holds a character that no command can take. Remove the escape sequence."
        raise SuiteMistake(entry.line, problem)
    return entry.written


def word(entry: SuiteEntry, *, may_be_empty: bool = False) -> str:
    """Text, where even `null` and `~` can only be meant as written."""
    if entry.is_null and entry.written:
        return entry.written
    return text(entry, may_be_empty=may_be_empty)


def switch(entry: SuiteEntry) -> bool:
    if entry.written.lower() not in _SWITCHES:
        raise entry.wrong("true or false")
    return _SWITCHES[entry.written.lower()]


def choice(entry: SuiteEntry, options: Collection[str]) -> str:
    if entry.written.lower() not in options:
        raise entry.wrong(f"one of {', '.join(options)}")
    return entry.written.lower()


def _number_or_nan(written: str) -> float:
    """NaN for anything but a plain number, since NaN fails every range check."""
    if not re.fullmatch(_NUMBER, written.strip()):
        return math.nan
    return float(written.replace("_", ""))


def number(entry: SuiteEntry) -> float:
    value = _number_or_nan(entry.written)
    if not 0 <= value < math.inf:
        raise entry.wrong("a number, 0 or more, such as 0.001 or 1e-3")
    return value


def whole_number(entry: SuiteEntry, least: int, most: int) -> int:
    value = _number_or_nan(entry.written)
    if not least <= value <= most or not value.is_integer():
        raise entry.wrong(f"a whole number from {least:,} to {most:,}")
    return int(value)


def duration(entry: SuiteEntry) -> float | None:
    """Seconds, or None for no limit."""
    written = entry.written.strip().lower()
    if written == "none":
        return None
    seconds = _seconds_or_nan(written)
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise entry.wrong('seconds, or a time up to 20d such as 90s, 10m or 1h30m, or "none"')
    return seconds


def _seconds_or_nan(written: str) -> float:
    """A number needs its unit unless it stands alone: "1h30" and "1 000" are not guessed at."""
    if not _TIME_WITH_UNIT.match(written):
        return _number_or_nan(written)
    seconds = 0.0
    while part := _TIME_WITH_UNIT.match(written):
        amount, unit = part.groups()
        seconds += _number_or_nan(amount) * _SECONDS_BY_INITIAL[unit[0]]
        written = written[part.end() :]
    return math.nan if written else seconds


def size(entry: SuiteEntry) -> int:
    try:
        return parse_size(text(entry))
    except (ReprotrackError, ValueError, OverflowError):
        raise entry.wrong("a size such as 64MB or 2GB") from None


def tolerance(entry: SuiteEntry) -> Tolerance | None:
    if entry.is_null:
        return None
    if not entry.is_mapping:
        raise entry.wrong("a mapping that names the measure, such as {ulp: 4}, {atol: 1e-6} or {rtol: 1e-3}")
    given = fields(entry, ("ulp", "atol", "rtol"))
    if not given:
        return None
    ulp = whole_number(given.pop("ulp"), 0, 2**53) if "ulp" in given else None
    return Tolerance(ulp, **{measure: number(limit) for measure, limit in given.items()})


def command(entry: SuiteEntry) -> str | tuple[str, ...]:
    if entry.is_text:
        return text(entry).strip()
    if not entry.is_list or not entry.as_list():
        raise entry.wrong("a command line, or a list of its words")
    program, *arguments = entry.called("a word of command").as_list()
    return (word(program), *(word(argument, may_be_empty=True) for argument in arguments))


def patterns(entry: SuiteEntry) -> tuple[str, ...]:
    """One, or a list."""
    if entry.is_null:
        return ()
    return tuple(map(text, entry.called(f"a pattern of {entry.name}").as_list() if entry.is_list else [entry]))


def variables(entry: SuiteEntry) -> dict[str, str | None]:
    """None unsets."""
    if entry.is_null:
        return {}
    found: dict[str, str | None] = {}
    for name, value in entry.as_mapping().items():
        if not re.fullmatch(r"[^=\s\0]+", name):
            raise SuiteMistake(value.line, f'"{name[:80]}" is not the name of a variable. Write NAME: value.')
        found[name] = None if value.is_null else text(value, may_be_empty=True)
    return found

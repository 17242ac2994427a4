"""Environment variables as facts. The less we know of a variable, the less of its value is stored."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from reprotrack.facts.file_secrets import CREDENTIAL_CHARACTERS, searchable
from reprotrack.facts.placeholders import Secrets, variable_placeholder
from reprotrack.facts.redact import known_secrets, learn_secret, redact_text
from reprotrack.facts.secret_shapes import is_secret, looks_random
from reprotrack.facts.table import is_listed_variable
from reprotrack.schema.facts import Fact

# Ours, and those that a shell changes from one command to the next.
IGNORED = re.compile(r"_?REPROTRACK_.*|_|OLDPWD|SHLVL|PYTEST_CURRENT_TEST")

_SWITCH_OR_NUMBER = re.compile(r"(?i)|true|false|yes|no|on|off|-?\d{1,4}|-?\d{0,4}\.\d{1,8}|\d(\.\d{1,4})?e-?\d{1,2}")
_SHORT_WORD = re.compile(r"[a-z]{1,12}\d{0,2}")
# environ["X"], environ.get("X") or getenv("X"), but not environ["X"] = ...
_READ_IN_SOURCE = re.compile(rb"""(?:environ(?:\.get\(|\[)|getenv\()\s{0,40}["'](\w{1,100})["'](?!\] ?=[^=])""")
_ENV_FILE_LINE = re.compile(r"""(?m)^(?:export )?(\w+) ?= ?["']?([\w.-]+)["']?\r?$""")


def variable_facts(at_start: Mapping[str, str], now: Mapping[str, str], readers: Mapping[str, str]) -> list[Fact]:
    """`readers` says of a variable whether the "script" or a "library" reads it. Otherwise "nobody" does."""
    known = known_secrets()
    facts = []
    for name in at_start.keys() | now.keys():
        if IGNORED.fullmatch(name):
            continue
        reader = readers.get(name, "nobody")
        if name in at_start:
            facts.append(_fact_at_start(name, at_start[name], reader, known))
        was_changed = now.get(name) != at_start.get(name)
        if was_changed and (is_listed_variable(name) or reader == "script"):
            value = _stored(name, now[name], "script", known) if name in now else "unset"
            facts.append(Fact(f"observed.env.{name}", "environment", value))
    return facts


def _fact_at_start(name: str, value: str, reader: str, known: Secrets) -> Fact:
    detail = {}
    if reader == "script" or not is_listed_variable(name):  # native code reads the listed ones, unseen
        detail["read_by"] = reader
    stored = _stored(name, value, reader, known)
    unknown = "not stored" if stored is None else None
    return Fact(f"env.{name}", "environment", stored, unknown, detail=detail)


def _stored(name: str, value: str, reader: str, known: Secrets) -> str | None:
    """None where only the name is stored."""
    if value in known:
        return variable_placeholder(name)
    if is_listed_variable(name) and not is_secret(name, value, variable=True):
        return redact_text(value, known=known)
    if reader == "script":
        return hide_if_secret(name, value)
    # A made-up value tells whether the name alone is a secret's: a PIN is as short as a switch.
    if is_secret(name, "some-long-value", variable=True):
        return None
    if _SWITCH_OR_NUMBER.fullmatch(value) or (reader == "library" and _SHORT_WORD.fullmatch(value)):
        return value
    return None


def hide_if_secret(name: str, value: str) -> str:
    """The value of a variable that the script reads, whose name need not tell what it is."""
    is_path = os.sep in value and os.path.exists(os.path.dirname(value))
    looks_secret = (looks_random(value) and "://" not in value) or re.search(r"(?i)secret|passw", value)
    if not is_path and (looks_secret or is_secret(name, value, variable=True)):
        learn_secret(value, variable_placeholder(name))
        return variable_placeholder(name)
    return redact_text(value)


def names_in_source(source: bytes) -> set[str]:
    """Finds the reads that no hook sees: those before recording began, and those in other processes."""
    return {name.decode() for name in _READ_IN_SOURCE.findall(source)}


def settings_in_env_file(content: bytes) -> str:
    """The switches and numbers of a .env file, which is never kept."""
    pairs = _ENV_FILE_LINE.findall(searchable(content)[:CREDENTIAL_CHARACTERS])
    return ", ".join(f"{name}={value}" for name, value in pairs if _stored(name, value, "nobody", {}) == value)

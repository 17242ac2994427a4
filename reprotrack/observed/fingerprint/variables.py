"""Environment variables as facts. The less we know of a variable, the less of its value is stored."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from reprotrack.facts.redact import known_secrets, learn_secret, redact_text, variable_placeholder
from reprotrack.facts.secret_shapes import is_secret, looks_random
from reprotrack.facts.table import is_listed_variable
from reprotrack.schema.facts import Fact

_SWITCH = re.compile(r"(?i)|true|false|yes|no|on|off|-?\d{1,4}|-?\d{0,4}\.\d{1,8}|\d(\.\d{1,4})?e-?\d{1,2}")
_WORD = re.compile(r"[a-z]{1,12}\d{0,2}")
_NAMED_IN_SOURCE = re.compile(rb"""(?:environ(?:\.get\(|\[)|getenv\()\s{0,40}["'](\w{1,100})["'](?!\] ?=[^=])""")
# Ours, and those that a shell changes from one command to the next.
IGNORED = re.compile(r"_?REPROTRACK_.*|_|OLDPWD|SHLVL|PYTEST_CURRENT_TEST")


def names_in_source(source: bytes) -> set[str]:
    """Finds the reads that no hook sees: those before recording began, and those in other processes."""
    return {name.decode() for name in _NAMED_IN_SOURCE.findall(source)}


def settings_in_env_file(content: bytes) -> str:
    """The switches and numbers of a .env file, which is never kept."""
    text = content[: 1 << 16].decode("utf-8-sig", "replace")
    pairs = re.findall(r"""(?m)^(?:export )?(\w+) ?= ?["']?([\w.-]+)["']?\r?$""", text)
    return ", ".join(f"{name}={value}" for name, value in pairs if _stored(name, value, "nobody", {}) == value)


def hide_if_secret(name: str, value: str) -> str:
    """The value of a variable that the script reads, whose name need not tell what it is."""
    is_path = os.sep in value and os.path.exists(os.path.dirname(value))
    if not is_path and (
        is_secret(name, value, variable=True)
        or (looks_random(value) and "://" not in value)
        or re.search(r"(?i)secret|passw", value)
    ):
        learn_secret(value, variable_placeholder(name))
        return variable_placeholder(name)
    return redact_text(value)


def _stored(name: str, value: str, reader: str, known: Mapping[str, str]) -> str | None:
    if value in known:
        return variable_placeholder(name)
    if is_listed_variable(name) and not is_secret(name, value, variable=True):
        return redact_text(value, known=known)
    if reader == "script":
        return hide_if_secret(name, value)
    # A made-up value tells whether the name alone is a secret's: a PIN is as short as a switch.
    if is_secret(name, "some-long-value", variable=True):
        return None
    return value if _SWITCH.fullmatch(value) or (reader == "library" and _WORD.fullmatch(value)) else None


def variable_facts(at_start: Mapping[str, str], now: Mapping[str, str], readers: Mapping[str, str]) -> list[Fact]:
    known = known_secrets()
    facts = []
    for name in at_start.keys() | now.keys():
        if IGNORED.fullmatch(name):
            continue
        reader, listed = readers.get(name, "nobody"), is_listed_variable(name)
        if name in at_start:
            value = _stored(name, at_start[name], reader, known)
            detail = {} if listed and reader != "script" else {"read_by": reader}
            facts.append(
                Fact(f"env.{name}", "environment", value, None if value is not None else "not stored", (), detail)
            )
        if now.get(name) != at_start.get(name) and (listed or reader == "script"):
            value = _stored(name, now[name], "script", known) if name in now else "unset"
            facts.append(Fact(f"observed.env.{name}", "environment", value))
    return facts

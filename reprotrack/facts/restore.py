"""Fills placeholders again. Only trials need it. A placeholder that cannot be filled stays."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from reprotrack.facts.placeholders import (
    PLACEHOLDER,
    SUPPLY_PREFIX,
    placeholder_spans,
    typed_placeholder,
    with_placeholders,
)
from reprotrack.facts.secret_shapes import is_code

_LONGEST_TAIL = 200  # of the words after a placeholder, by which its line is recognised


def restore_text(text: str, environ: Mapping[str, str]) -> str:
    """Fills the placeholders that `environ` can. `missing_secrets` names the others."""
    text = _with_whole_values(text, environ)
    return PLACEHOLDER.sub(lambda placeholder: environ.get(_variable_for(placeholder), placeholder[0]), text)


def restore_command(argv: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    return [restore_text(word, environ) for word in argv]


def missing_secrets(texts: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """The variables that the user must export to fill the placeholders in `texts`."""
    needed: set[str] = set()
    for text in texts:
        needed.update(map(_variable_for, PLACEHOLDER.finditer(_with_whole_values(text, environ))))
    return sorted(name for name in needed if name not in environ)


def restore_file(kept: bytes, present: bytes | None, path: str, environ: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """Fills a kept copy from the file as it is now, then from `environ`. Also returns its `missing_secrets`."""
    # With surrogateescape, every byte that is not part of a placeholder comes back as it was.
    source = _PresentFile((present or b"").decode(errors="surrogateescape"), path)
    text = PLACEHOLDER.sub(source.secret_for, kept.decode(errors="surrogateescape"))
    text = restore_text(text, environ)
    return text.encode(errors="surrogateescape"), missing_secrets([text], environ)


def _variable_for(placeholder: re.Match[str]) -> str:
    if placeholder["variable"]:
        return placeholder["name"]
    return SUPPLY_PREFIX + placeholder["name"]


def _with_whole_values(text: str, environ: Mapping[str, str]) -> str:
    """Puts back each variable's value that holds a secret among other text, as a database's URL does."""
    if not PLACEHOLDER.search(text):
        return text
    for value in environ.values():
        redacted = with_placeholders(value, {})
        if redacted == value or PLACEHOLDER.fullmatch(redacted):
            continue
        # "Bearer __secret_TOKEN__" within a text may stand for another token. A URL names its own host.
        if redacted == text or "://" in redacted:
            text = text.replace(redacted, value)
    return text


class _PresentFile:
    """A file as it is now, which usually still holds the secrets that its kept copy lacks."""

    def __init__(self, text: str, path: str) -> None:
        self._lines = text.splitlines()
        self._secrets: dict[str, list[str]] = {}  # placeholder: the values that would get it, in the file's order
        for span in placeholder_spans(text, {}, code=is_code(path)):
            self._secrets.setdefault(span.name, []).append(text[span.start : span.end])

    def secret_for(self, placeholder: re.Match[str]) -> str:
        """Call it for a kept copy's placeholders in their order."""
        for look in (self._by_same_name, self._by_same_line, self._by_shorter_name):
            secret = look(placeholder)
            if secret is not None:
                return secret
        return placeholder[0]

    def _by_same_name(self, placeholder: re.Match[str]) -> str | None:
        """Secrets of one name are dealt out in order, and the last serves for all that remain."""
        values = self._secrets.get(placeholder[0])
        if not values:
            return None
        return values.pop(0) if len(values) > 1 else values[0]

    def _by_same_line(self, placeholder: re.Match[str]) -> str | None:
        """For a secret that was known by its value alone: what stands between the same words today."""
        kept = placeholder.string
        start, end = placeholder.span()
        head = kept[kept.rfind("\n", 0, start) + 1 : start]
        tail = kept[end : end + _LONGEST_TAIL].partition("\n")[0].rstrip("\r")
        alike = [line for line in self._lines if line.startswith(head) and line.endswith(tail)]
        if not head.strip() or len(alike) != 1:
            return None
        return alike[0][len(head) : len(alike[0]) - len(tail)]

    def _by_shorter_name(self, placeholder: re.Match[str]) -> str | None:
        """A secret that was first met as the config key `db.password` stands in the file as `password`."""
        if placeholder["variable"]:
            return None
        words = placeholder["name"].split("_")
        for dropped in range(1, len(words)):
            values = self._secrets.get(typed_placeholder("_".join(words[dropped:])))
            if values:
                return values[0] if len(values) == 1 else None
        return None

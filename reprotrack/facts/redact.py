"""Replacing secrets with placeholders, and filling those again for a rerun.

`__secret_env_NAME__` stands for the value of the variable NAME, and `__secret_NAME__` for a secret that was typed out.
Both are valid unquoted in YAML, URLs, shells and Hydra overrides, so a rerun that needs no secret works without it.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from reprotrack.facts.secret_shapes import Span, is_secret, listed_spans, secret_spans

SUPPLY_PREFIX = "REPROTRACK_SECRET_"
PLACEHOLDER = re.compile(r"__secret_(env_)?([A-Za-z0-9]+(?:_[A-Za-z0-9]+){0,30})__")

# A shorter value would be found in innocent text too. It is still hidden where its name stands beside it.
_SHORTEST_SEARCHED = 6
_CODE_SUFFIXES = (".py", ".pyi", ".pyx", ".ipynb", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh")

_SEVERAL = re.compile(r"-.*(?:key|token|password|secret)s")  # an option that takes a list

_learned: dict[str, str] = {}  # value: placeholder, for secrets that this process met under a telling name


def _slug(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)[-8:]) or "VALUE"


def _typed_placeholder(name: str) -> str:
    return f"__secret_{_slug(name).upper()}__"


def variable_placeholder(name: str) -> str:
    return f"__secret_env_{_slug(name)}__"


def learn_secret(value: str, placeholder: str) -> None:
    """From now on this process hides `value` wherever it turns up."""
    if len(value) >= _SHORTEST_SEARCHED and not PLACEHOLDER.search(value):
        _learned.setdefault(value, placeholder)


_known_for: tuple[dict[str, str], dict[str, str]] = ({}, {})  # the environment last seen, and its secrets


def known_secrets() -> dict[str, str]:
    """Value: placeholder."""
    global _known_for
    # Not through os.environ's own methods, which are watched, slow, and unsafe while another thread sets a variable.
    raw = dict(getattr(os.environ, "_data", os.environ))
    if raw != _known_for[0]:
        found = {}
        for name, value in sorted((os.fsdecode(name), os.fsdecode(value)) for name, value in raw.items()):
            if len(value) < _SHORTEST_SEARCHED:
                continue
            if name.startswith(SUPPLY_PREFIX):
                found[value] = _typed_placeholder(name.removeprefix(SUPPLY_PREFIX))
            elif is_secret(name, value, variable=True) and not (os.path.isabs(value) and os.path.exists(value)):
                found.setdefault(value, variable_placeholder(name))
            elif "://" in value:
                for span in secret_spans(value, code=False):
                    learn_secret(value[span.start : span.end], _typed_placeholder(span.name))
        _known_for = (raw, found)
    return {**_learned, **_known_for[1]}


def _spans(text: str, code: bool, known: Mapping[str, str]) -> list[Span]:
    """Disjoint and in order, each named by its placeholder."""
    found = []
    for value, placeholder in known.items():
        start = text.find(value)
        while start >= 0:
            found.append(Span(start, start + len(value), placeholder))
            start = text.find(value, start + len(value))
    for span in secret_spans(text, code=code):
        if not PLACEHOLDER.search(text, span.start, span.end):
            found.append(span._replace(name=_typed_placeholder(span.name)))
    merged: list[Span] = []
    for span in sorted(found, key=lambda span: (span.start, -span.end)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    return merged


def redact_text(text: str, *, code: bool = False, known: Mapping[str, str] | None = None) -> str:
    """`known` is `known_secrets()`, for callers with many texts."""
    pieces, position = [], 0
    for span in _spans(text, code, known_secrets() if known is None else known):
        pieces += [text[position : span.start], span.name]
        position = span.end
    return "".join(pieces) + text[position:]


def redact_value(name: str, value: str, *, known: Mapping[str, str] | None = None) -> str:
    """The value of an option or a config key."""
    known = known_secrets() if known is None else known
    if is_secret(name, value) and not PLACEHOLDER.search(value):
        placeholder = known.get(value) or _typed_placeholder(name)
        learn_secret(value, placeholder)
        return placeholder
    for span in reversed([*listed_spans(name, value)]):
        item = redact_value(span.name, value[span.start : span.end], known=known)
        value = value[: span.start] + item + value[span.end :]
    return redact_text(value, known=known)


def redact_command(argv: Iterable[str]) -> tuple[str, ...]:
    words = list(argv)
    _redact_words(words)  # learns the secrets, which may also stand before the word that names them
    return _redact_words(words)


def _redact_words(words: list[str]) -> tuple[str, ...]:
    known = known_secrets()
    redacted = []
    option, number = "", 0
    for previous, word in zip(["", *words], words, strict=False):
        option, number = (word, 0) if word.startswith("-") else (option, number + 1)
        previous = f"{option}-{number}" if number and _SEVERAL.fullmatch(option) else previous
        name, equals, value = word.partition("=")
        if previous.startswith("-") and "=" not in previous and not word.startswith("-") and is_secret(previous, word):
            redacted.append(redact_value(previous, word, known=known))
        elif equals and re.fullmatch(r"[-+~]{0,2}[\w.@/-]+", name):
            quote = value[0] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else ""
            value = value[1:-1] if quote else value
            redacted.append(f"{redact_text(name, known=known)}={quote}{redact_value(name, value, known=known)}{quote}")
        else:
            redacted.append(redact_text(word, code=previous == "-c" and "python" in words[0], known=known))
    return tuple(redacted)


def _supplier(placeholder: re.Match[str]) -> str:
    return placeholder[2] if placeholder[1] else SUPPLY_PREFIX + placeholder[2]


def _with_whole_values(text: str, environ: Mapping[str, str]) -> str:
    """Puts back each variable's value that holds a secret among other text, as a database's URL does."""
    for value in environ.values() if PLACEHOLDER.search(text) else ():
        hidden = redact_text(value, known={})
        # "Bearer __secret_TOKEN__" within a text may stand for another token. A URL names its own host.
        if hidden != value and not PLACEHOLDER.fullmatch(hidden) and (hidden == text or "://" in hidden):
            text = text.replace(hidden, value)
    return text


def restore_text(text: str, environ: Mapping[str, str]) -> str:
    """Fills the placeholders that `environ` can. The others stay; `missing_secrets` names them."""
    return PLACEHOLDER.sub(lambda match: environ.get(_supplier(match), match[0]), _with_whole_values(text, environ))


def restore_command(argv: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    return [restore_text(word, environ) for word in argv]


def missing_secrets(texts: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """The variables that the user must export to fill the placeholders in `texts`."""
    names = {_supplier(match) for text in texts for match in PLACEHOLDER.finditer(_with_whole_values(text, environ))}
    return sorted(name for name in names if name not in environ)


def _codec(content: bytes) -> tuple[str, str]:
    """An encoding and error handler that give the same bytes back."""
    if len(content) % 2 == 0 and content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16-le" if content.startswith(codecs.BOM_UTF16_LE) else "utf-16-be", "surrogatepass"
    return "utf-8", "surrogateescape"


def is_code(path: str) -> bool:
    return path.lower().endswith(_CODE_SUFFIXES)


def redact_file(content: bytes, path: str, *, by_name: bool = True) -> bytes:
    """Without `by_name`, a value beside a telling name is a secret only if it is quoted, as in code."""
    codec = _codec(content)
    return redact_text(content.decode(*codec), code=is_code(path) or not by_name).encode(*codec)


def secret_lines(content: bytes, path: str) -> dict[str, str]:
    """Value: placeholder, for each line of each secret in a file. An excerpt may lack the name that tells one."""
    text = content.decode(*_codec(content))
    return {
        line.strip(): span.name
        for span in _spans(text, is_code(path), {})
        for line in text[span.start : span.end].splitlines()
        if len(line.strip()) >= _SHORTEST_SEARCHED
    }


def learn_secrets_in(content: bytes, path: str) -> None:
    """From a credential file: the values that it names as secrets, or all of it if it is one word."""
    text = content[: 1 << 16].decode(_codec(content)[0], "replace").lstrip("\ufeff")
    if len(text.split()) == 1 and "=" not in text.rstrip("=\r\n"):
        learn_secret(text.strip(), _typed_placeholder(os.path.basename(path)))
    for span in secret_spans(text, code=False):
        learn_secret(text[span.start : span.end], _typed_placeholder(span.name))


def restore_file(kept: bytes, present: bytes | None, path: str, environ: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """Fills a kept copy from the file as it is now, then from `environ`. Also returns its `missing_secrets`."""
    codec = _codec(kept)
    text = kept.decode(*codec)
    now = (present or b"").decode(*_codec(present or b""))
    values: dict[str, list[str]] = {}
    for span in _spans(now, is_code(path), {}):
        values.setdefault(span.name, []).append(now[span.start : span.end])
    lines_now = now.splitlines()

    def fill(match: re.Match[str]) -> str:
        if found := values.get(match[0]):
            return found.pop(0) if len(found) > 1 else found[0]
        # A secret that was known by its value alone: take what stands between the same words today.
        head = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
        tail = text[match.end() : match.end() + 200].partition("\n")[0].rstrip("\r")
        twins = [line for line in lines_now if head.strip() and line.startswith(head) and line.endswith(tail)]
        if len(twins) == 1:
            return twins[0][len(head) : len(twins[0]) - len(tail)]
        # A secret that was first met as the config key `db.password` stands in the file as `password`.
        words = match[2].split("_")
        names = [_typed_placeholder("_".join(words[n:])) for n in range(1, len(words)) if not match[1]]
        found = next((values[name] for name in names if name in values), [])
        return found[0] if len(found) == 1 else match[0]

    text = restore_text(PLACEHOLDER.sub(fill, text), environ)
    return text.encode(*codec), missing_secrets([text], environ)

"""What a secret looks like: its name, its shape, and where one stands in a text.

Every pattern starts at a literal and has bounded or non-overlapping repeats, so a search is linear in the text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    name: str


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = ("password", "passwd", "passphrase", "secret", "apikey", "accesskey", "secretkey", "privatekey", "authtoken")
_WHEN_LAST = {"token", "credential", "credentials", "auth", "authorization", "cookie", "webhook", "secrets", "pat"}
_ABOUT_A_SECRET = {"file", "path", "dir", "name", "env", "var", "length", "len", "type", "sock", "prompt", "field"}
_BEFORE_KEY = re.compile(
    r"api|access|private|licen[cs]e|auth|signing|encryption|account|app|client|ssh|master|subscription|service|"
    r"session|storage|deploy|wandb|openai|anthropic|comet|neptune|kaggle|aws|azure|hf"
)
_BEFORE_SEVERAL = re.compile(r"api|access|auth|private|signing|bearer|refresh")
_BEFORE_PASS = re.compile(r"db|database|smtp|mail|ftp|user|admin|root|redis|mysql|pg|proxy|ssh|tracking")
_BEFORE_MODEL_TOKEN = re.compile(
    r"pad|padding|eos|bos|eot|eod|sos|unk|unknown|sep|cls|class|mask|start|end|stop|special|per|next|last|first|max|"
    r"min|num|blank|oov|image|video|audio|text|word|prefix|suffix|placeholder|delimiter|register|to|input|output"
)
# Switches, small numbers, references to a value kept elsewhere, a tokenizer's <pad> or [CLS], our own placeholders.
_PLAIN = re.compile(
    r"(?i)|true|false|yes|no|on|off|none|null|~|\?\?\?|[|>][+-]?|[-+]?\d{1,4}|[-+]?\d*\.\d+(e[-+]?\d+)?|\de[-+]?\d+|"
    r"\$\{.*|\$[A-Z_]+|\$\(.*|\{.*|\[.*|<[^ ]*>|(\w+ )?(__secret_\w+__|\{\w*\}|%s)|(bearer|basic|token) ?"
)
_TOKENS = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|[sr]k_live_|[sr]k_test_|xox[abeprs]-|xapp-|pypi-|npm_|dapi|AIza|"
    r"wandb_v1_|ya29\.)[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]*)",
    re.ASCII,
)
_URL_USER = re.compile(
    r"://([^\s/:@'\"]{0,256})(?::([^\s/'\"]{1,512}|[^\s@'\"\d][^\s@'\"]{0,511}(?:@[^\s/'\"]{1,64})?))?@"
)
# A password that stands after a user's name: curl -u me:word, auth=("me", "word").
_AFTER_USER = (
    re.compile(r"""curl\b[^\n]{0,300}? (?:-u ?|--user[ =])["']?[^\s:"']{0,100}:([^\s"']{1,512})"""),
    re.compile(r"""(?i)auth ?=? ?\(\s{0,40}(?:"[^"\n]{0,100}"|'[^'\n]{0,100}'|[\w.]{1,100}),\s{0,40}["']([^"'\n]+)"""),
)
_IN_CONTEXT = re.compile(
    r"(?:Bearer |Basic |hooks\.slack\.com/services/|discord\.com/api/webhooks/|[?&](?:sig|Signature|X-Amz-Signature|"
    r"X-Goog-Signature)=)([\w.~+/=%-]{12,})",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----((?:[^-]|-(?!----))*)")
_KEYWORD = re.compile(r"(?i)(?:pass|secret|token|key|auth|credential|cookie|pwd|webhook|_pat\b)[\w-]{0,40}")
_NAME_BEFORE = re.compile(r"[\w.-]*")
_ASSIGNS = re.compile(
    r"""\\?["']?\]?(?:: ?(?:str|Optional\[str\]|str \| None))?[ \t]{0,40}(?::=|=(?!=)|:)[ \t]{0,40}"""
)
_DEFAULTS = re.compile(r"""["']?,(?:[^()]{0,200}?\bdefault ?= ?|[ \t]?(?!["']-))""")
_TAKES_DEFAULT = re.compile(r"""(?:(?:get|getenv|setdefault|add_argument|option)\(\s*(?:["']-\w["'], ?)?["']|env:)$""")
_QUOTED = re.compile(r"""[rbf]?(?:"((?:[^"\\\n]|\\.){0,4096})"|'((?:[^'\\\n]|\\.){0,4096})')""")
_TRIPLE_QUOTED = re.compile(r"""[rbf]?("{3}|'{3})\s{0,40}((?s:.){1,8192}?)\s{0,40}\1""")
_BLOCK = re.compile(r"[|>][+-]?\r?\n([ \t]{1,200})([^\r\n]{1,4096}(?:(?:\r?\n){1,4}\1[^\r\n]{1,4096}){0,200})")
_NEXT_LINE = re.compile(r"\r?\n[ \t]{1,200}")
_ONE_WORD = re.compile(r"""[^\s:=#"'-][^\s:=]{0,4096}={0,2}(?=[ \t]{0,40}(?:\r?\n|\Z))""")
# The name is itself a value, as in the `env` lists of containers and pipelines.
_NAMED_BY = re.compile(r"""(?i)name["']?: ?["']?$""")
_ITS_VALUE = re.compile(r"""(?i)["']?,?\s{0,200}["']?value["']?: ?""")
_INNOCENT_ITEMS = 8  # after these a list is read no further, which keeps the search linear
_LIST_START = re.compile(r"\s{0,200}[\[(]")
_LIST_ITEM = re.compile(
    r"""\s{0,200}(?:"([^"\n]{0,4096})"|'([^'\n]{0,4096})'|([^\s"',:\[\](){}]{1,4096}))\s{0,200}(?:,|(?=[\])]))"""
)
_DASHED_ITEM = re.compile(
    r"""(?:[ \t]{0,40}(?:#[^\r\n]{0,400})?\r?\n){1,8}[ \t]{0,200}- {1,8}"""
    r"""(?:"([^"\n]{0,4096})"|'([^'\n]{0,4096})'|(\S{1,4096})(?<!:)(?!\S))"""
)
_REST_OF_LINE = re.compile(r"(?:[^\s]|[ \t](?![ \t#])){1,4096}")
_UNTIL_SPACE = re.compile(r"\S{1,4096}")
_BARE = re.compile(r"""[^\s"'&,;)}<]{1,4096}""")

_CREDENTIAL_FOLDERS = {".aws", ".ssh", ".gnupg", ".kube", ".docker", ".azure", "gcloud", ".kaggle", "secrets"}
_CREDENTIAL_FILE = re.compile(
    r"(?i)\.env(\..*|rc)?|.*\.(env|pem|key|p12|pfx|jks|keytab|token|secret)|[._]netrc|\.(pgpass|pypirc|npmrc|boto|s3cfg)"
    r"|\.databrickscfg|\.git-credentials|id_(rsa|dsa|ecdsa|ed25519).*|kaggle\.json|stored_tokens|service.?account.*\.json"
    r"|(.*[._-])?(credentials?|secrets?|passwords?|token|api.?key)(\.(txt|json|ya?ml|toml|ini|cfg))?"
)


def is_credential_file(path: str) -> bool:
    *folders, name = path.replace(os.sep, "/").split("/")
    return bool(_CREDENTIAL_FILE.fullmatch(name)) or not _CREDENTIAL_FOLDERS.isdisjoint(folders)


def is_plain(value: str) -> bool:
    return bool(_PLAIN.fullmatch(value))


def looks_random(value: str) -> bool:
    """Whether the value holds a long run of mixed letters and digits, as generated keys do and words do not."""
    for run in re.findall(r"[A-Za-z0-9]{16,}", value):
        if len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]{2}", run)) >= 4:
            return True
    return bool(re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", value))


def is_secret(name: str, value: str, *, variable: bool = False) -> bool:
    """Whether `name` says that `value` is a secret. Any `*_KEY` variable is one, whereas `sort_key=` is not."""
    words = [word.lower() for word in _WORD.findall(name[-200:])]
    if not words or words[-1] in _ABOUT_A_SECRET or is_plain(value):
        return False
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if any(word.lower().endswith(_ALWAYS) for word in _WORD.findall(name.rpartition(".")[2])):
        return True
    if last in ("keys", "tokens", "passwords"):  # most lists of keys and tokens are a dict's or a tokenizer's
        return last == "passwords" or bool(_BEFORE_SEVERAL.fullmatch(before)) or looks_random(value)
    if last in ("pass", "pwd"):
        return bool(_BEFORE_PASS.fullmatch(before)) or (variable and before != "") or name.lower() == "pass"
    if last == "key":
        return bool(_BEFORE_KEY.fullmatch(before)) or (variable and len(value) >= 8) or looks_random(value)
    if last == "token" and _BEFORE_MODEL_TOKEN.fullmatch(before):
        return False
    if last in _WHEN_LAST or (variable and not _WHEN_LAST.isdisjoint(words)) or "secrets" in words:
        return len(value) >= 6
    return (before, last) == ("webhook", "url") or ("key" in words and looks_random(value))


def secret_spans(text: str, *, code: bool) -> Iterator[Span]:
    """Secrets told by shape or by name. In `code`, only quoted values count: `token = tokens[0]` is none."""
    for match in _TOKENS.finditer(text):
        # hf_wikitext_103_raw_v1 is a name. A token has digits or mixed case, and a long stretch without a break.
        is_mixed = re.search(r"\d|[a-z][A-Z]|AKIA|ASIA", match[0])
        if is_mixed and re.search(r"[A-Za-z0-9]{12}|(?i:secret)", match[0]):
            yield Span(*match.span(), "TOKEN")
    for match in _URL_USER.finditer(text):
        if (match[2] and not is_plain(match[2])) or (match[2] or "").isdigit():
            yield Span(*match.span(2), "URL_PASSWORD")
        if looks_random(match[1]) or (not match[2] and len(match[1]) >= 16 and not is_plain(match[1])):
            yield Span(*match.span(1), "URL_TOKEN")
    for match in _IN_CONTEXT.finditer(text):
        if re.search(r"[\d=]|[a-z][A-Z]", match[1]):  # "Basic understanding." is prose
            yield Span(*match.span(1), "TOKEN")
    for match in (match for pattern in _AFTER_USER for match in pattern.finditer(text)):
        if not is_plain(match[1]):
            yield Span(*match.span(1), "PASSWORD")
    for match in _PRIVATE_KEY.finditer(text):
        if len(match[1]) >= 32:
            yield Span(*match.span(1), "PRIVATE_KEY")
    yield from _named_spans(text, code)


def listed_spans(name: str, text: str, position: int = 0, *, code: bool = False) -> Iterator[Span]:
    """The secrets in the list that starts at `position`, in brackets or with dashes. Each is named by its number."""
    start = _LIST_START.match(text, position)
    pattern, position, number = _LIST_ITEM if start else _DASHED_ITEM, start.end() if start else position, 0
    innocent = 0
    while innocent < _INNOCENT_ITEMS and (item := pattern.match(text, position)):
        position, number, group = item.end(), number + 1, item.lastindex or 0
        is_bare = group == 3
        if not (code and is_bare) and is_secret(name, item[group]):
            yield Span(*item.span(group), f"{name}_{number}")
        else:
            innocent += 1


def _named_spans(text: str, code: bool) -> Iterator[Span]:
    position = 0
    while keyword := _KEYWORD.search(text, position):
        position = keyword.end()
        before = text[max(0, keyword.start() - 120) : keyword.start()]
        head = len(before) - _NAME_BEFORE.match(before[::-1]).end()  # type: ignore[union-attr]
        name, before = before[head:] + keyword[0], before[:head]
        if (link := _ASSIGNS.match(text, position)) and (items := [*listed_spans(name, text, link.end(), code=code)]):
            position = items[-1].end
            yield from items
            continue
        value = _value_after(text, position, name, before, code)
        variable = name.isupper() and (not code or "env" in before[-20:])
        if value and is_secret(name, value[value.lastindex or 0], variable=variable):
            start, position = value.span(value.lastindex or 0)
            yield Span(start, position, name)


def _value_after(text: str, position: int, name: str, before: str, code: bool) -> re.Match[str] | None:
    if _NAMED_BY.search(before[-10:]) and (link := _ITS_VALUE.match(text, position)):
        return _QUOTED.match(text, link.end()) or (None if code else _BARE.match(text, link.end()))
    if link := _ASSIGNS.match(text, position):
        if quoted := _TRIPLE_QUOTED.match(text, link.end()) or _QUOTED.match(text, link.end()):
            return quoted
        if not code and (below := _NEXT_LINE.match(text, link.end())):
            quoted = _QUOTED.match(text, below.end())
            is_key = quoted and text.startswith(":", quoted.end())
            return None if is_key else quoted or _ONE_WORD.match(text, below.end())
        line = before.rpartition("\n")[2]
        if code:
            # In a comment, or inside a string: "--token=abc", or a URL's query.
            is_text = "#" in line or name.startswith("--") or before.endswith(("?", "&"))
            return _BARE.match(text, link.end()) if is_text else None
        if not line.strip(" \t+-\ufeff") and link[0] != "=":
            return _BLOCK.match(text, link.end()) or _REST_OF_LINE.match(text, link.end())
        stands_alone = link[0] == "=" and not line[-1:].strip(" \t+\ufeff")
        return (_UNTIL_SPACE if stands_alone else _BARE).match(text, link.end())
    if _TAKES_DEFAULT.search(before[-40:]) and (link := _DEFAULTS.match(text, position)):
        return _QUOTED.match(text, link.end()) or (_BARE.match(text, link.end()) if before.endswith("env:") else None)
    if name.startswith("--") and text.startswith(" ", position) and not text.startswith(" -", position):
        return _QUOTED.match(text, position + 1) or _BARE.match(text, position + 1)
    if before.endswith("<") and text.startswith(">", position):
        return _BARE.match(text, position + 1)
    return None

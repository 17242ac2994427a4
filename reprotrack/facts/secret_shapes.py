"""What a secret looks like, and where one stands in a text.

There are three ways to tell one, and this file has a part for each: by the name of its file, by the name beside it
(`password: x`), and by its own shape (`ghp_…`, `://me:x@host`). Hiding too much has a price as well, since a hidden
value no longer shows as a difference between two runs. So `pad_token` and `sort_key` must stay readable.

Every pattern starts at a literal and has bounded or non-overlapping repeats, so a search is linear in the text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple


class SecretSpan(NamedTuple):
    start: int
    end: int
    name: str


def secret_spans(text: str, *, code: bool) -> Iterator[SecretSpan]:
    """They may overlap. In `code`, a name tells a secret only if its value is quoted: `token = tokens[0]` is none."""
    yield from _prefixed_tokens(text)
    yield from _url_credentials(text)
    yield from _secrets_in_context(text)
    yield from _named_secrets(text, code)


# Files

_CODE_SUFFIXES = (".py", ".pyi", ".pyx", ".ipynb", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh")
_CREDENTIAL_FOLDERS = {".aws", ".ssh", ".gnupg", ".kube", ".docker", ".azure", "gcloud", ".kaggle", "secrets"}
_CREDENTIAL_FILE = re.compile(
    r"""
    \.env(\..*|rc)? | .*\.(env|pem|key|p12|pfx|jks|keytab|token|secret)
    | [._]netrc | \.(pgpass|pypirc|npmrc|boto|s3cfg|databrickscfg|git-credentials)
    | id_(rsa|dsa|ecdsa|ed25519).* | kaggle\.json | stored_tokens | service.?account.*\.json
    | (.*[._-])? (credentials?|secrets?|passwords?|token|api.?key) (\.(txt|json|ya?ml|toml|ini|cfg))?
    """,
    re.VERBOSE | re.IGNORECASE,
)


def is_code(path: str) -> bool:
    return path.lower().endswith(_CODE_SUFFIXES)


def is_credential_file(path: str) -> bool:
    *folders, name = path.replace(os.sep, "/").split("/")
    return bool(_CREDENTIAL_FILE.fullmatch(name)) or not _CREDENTIAL_FOLDERS.isdisjoint(folders)


# Names and values

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # of snake_case, camelCase or UPPER_CASE
_ALWAYS = ("password", "passwd", "passphrase", "secret", "apikey", "accesskey", "secretkey", "privatekey", "authtoken")
_WHEN_LAST = {"token", "credential", "credentials", "auth", "authorization", "cookie", "webhook", "secrets", "pat"}
_ABOUT_A_SECRET = {
    *("file", "path", "dir", "name", "env", "var", "length", "len", "type", "sock", "prompt", "field", "column"),
    *("size", "dim", "bits", "count", "budget", "limit", "rate", "ratio", "prob", "weight", "mode", "format"),
}
# The words that make a secret of the "key", "keys", "tokens" or "pass" after them.
_BEFORE_KEY = re.compile(
    r"api|access|private|licen[cs]e|auth|signing|encryption|account|app|client|ssh|master|subscription|service|"
    r"session|storage|deploy|wandb|openai|anthropic|comet|neptune|kaggle|aws|azure|hf"
)
_BEFORE_PLURAL = re.compile(r"api|access|auth|private|signing|bearer|refresh")
_BEFORE_PASS = re.compile(r"db|database|smtp|mail|ftp|user|admin|root|redis|mysql|pg|proxy|ssh|tracking")
# The words that make a language model's token of the "token" after them.
_BEFORE_MODEL_TOKEN = re.compile(
    r"pad|padding|eos|bos|eot|eod|sos|unk|unknown|sep|cls|class|mask|start|end|stop|special|per|next|last|first|max|"
    r"min|num|blank|oov|image|video|audio|text|word|prefix|suffix|placeholder|delimiter|register|to|input|output"
)
# With one of these anywhere in its name, any other token is a credential, however plain its value is.
_OF_A_CREDENTIAL = re.compile(
    rf"{_BEFORE_KEY.pattern}|bearer|refresh|oauth|jwt|csrf|security|login|user|admin|my|personal|id|bot|ci|job|server|"
    r"read|write|push|upload|hub|huggingface|face|git|github|gh|gitlab|slack|telegram|discord|mlflow|tracking|"
    r"databricks|clearml|vault|pypi|npm|docker|registry|db|jupyter|ngrok|replicate|google|gcp|secrets|credentials?"
)
# A service makes its tokens up, so they are neither a few words, nor marks such as ######.
_OF_A_LANGUAGE = re.compile(r"(?!.*(?i:secret|passw|token))(?:[^\W\d_][^\W\dA-Z_]{0,13}(?: |$)){1,4}|\W{1,16}")
_NEVER_SECRET = re.compile(
    r"""
    | true|false|yes|no|on|off|none|null|~|\?\?\?               # nothing, or a switch
    | [|>][+-]?                                                 # the start of a YAML block
    | [-+]?\d{1,4} | [-+]?\d*\.\d+(e[-+]?\d+)? | \de[-+]?\d+    # a small number
    | \$\{.* | \$[A-Z_]+ | \$\(.*                               # a reference to a value that is kept elsewhere
    | \{.* | \[.* | <[^ ]*>                                     # a collection, or a tokenizer's [CLS] or <pad>
    | (\w+[ ])? (__secret_\w+__|\{\w*\}|%s)                     # a placeholder of ours, or a format string's
    | (bearer|basic|token)[ ]?                                  # the first half of a header
    """,
    re.VERBOSE | re.IGNORECASE,
)
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


def _is_plain(value: str) -> bool:
    return bool(_NEVER_SECRET.fullmatch(value))


def looks_random(value: str) -> bool:
    """Whether the value holds a long run of mixed letters and digits, as generated keys do and words do not."""
    for run in re.findall(r"[A-Za-z0-9]{16,}", value):
        if len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]{2}", run)) >= 4:
            return True
    return bool(_UUID.fullmatch(value))


def is_secret(name: str, value: str, *, variable: bool = False) -> bool:
    """Whether `name` says that `value` is a secret. Any `*_KEY` variable is one, whereas `sort_key=` is not."""
    words = [word.lower() for word in _WORD.findall(name[-200:])]
    if not words or words[-1] in _ABOUT_A_SECRET or _is_plain(value):
        return False
    before, last = ["", *words][-2:]
    innermost_key = name.rpartition(".")[2]
    if last == "passwords" or any(word.lower().endswith(_ALWAYS) for word in _WORD.findall(innermost_key)):
        return True
    if last in ("keys", "tokens"):  # most of these are a dict's or a tokenizer's
        return bool(_BEFORE_PLURAL.fullmatch(before)) or looks_random(value)
    if last in ("pass", "pwd"):  # but neither forward_pass nor the shell's PWD
        return bool(_BEFORE_PASS.fullmatch(before)) or (variable and before != "") or name.lower() == "pass"
    if last == "key":
        return bool(_BEFORE_KEY.fullmatch(before)) or (variable and len(value) >= 8) or looks_random(value)
    if last == "token" and _BEFORE_MODEL_TOKEN.fullmatch(before):
        return False
    if last == "token" and not variable and _OF_A_LANGUAGE.fullmatch(value) and not _names_a_credential(name):
        return False
    if last in _WHEN_LAST or "secrets" in words or (variable and not _WHEN_LAST.isdisjoint(words)):
        return len(value) >= 6
    return (before, last) == ("webhook", "url") or ("key" in words and looks_random(value))


def _names_a_credential(token_name: str) -> bool:
    """`token` and `hub_token` do, and `initializer_token` does not."""
    stands_alone = len(_WORD.findall(token_name.rpartition(".")[2])) == 1
    return stands_alone or any(_OF_A_CREDENTIAL.fullmatch(word.lower()) for word in _WORD.findall(token_name))


# Secrets that their shape tells

_PREFIXED_TOKEN = re.compile(
    r"""
    (?<![A-Za-z0-9]) (?:
        (?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|[sr]k_live_|[sr]k_test_|xox[abeprs]-|xapp-|pypi-|npm_|dapi|AIza
          |wandb_v1_|ya29\.) [\w-]{16,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}                         # AWS
        | eyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]*        # a JSON web token
    )
    """,
    re.VERBOSE | re.ASCII,
)
_URL_USER = re.compile(
    r"""
    ://(?P<user>[^\s/:@'"]{0,256})
    (?: :(?P<password>
        [^\s/'"]{1,512}                                     # it may hold an @
        | [^\s@'"\d][^\s@'"]{0,511}(?:@[^\s/'"]{1,64})?     # or a slash, unless it starts like a port
    ))?@
    """,
    re.VERBOSE,
)
_TOKEN_IN_CONTEXT = re.compile(
    r"(?:Bearer |Basic |hooks\.slack\.com/services/|discord\.com/api/webhooks/|[?&](?:sig|Signature|X-Amz-Signature|"
    r"X-Goog-Signature)=)([\w.~+/=%-]{12,})",
    re.ASCII,
)
_CURL_PASSWORD = re.compile(r"""curl\b[^\n]{0,300}? (?:-u ?|--user[ =])["']?[^\s:"']{0,100}:([^\s"']{1,512})""")
_AUTH_PAIR = re.compile(  # auth=("me", "word")
    r"""(?i)auth ?=? ?\(\s{0,40}(?:"[^"\n]{0,100}"|'[^'\n]{0,100}'|[\w.]{1,100}),\s{0,40}["']([^"'\n]+)"""
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----((?:[^-]|-(?!----))*)")


def _prefixed_tokens(text: str) -> Iterator[SecretSpan]:
    for match in _PREFIXED_TOKEN.finditer(text):
        # hf_wikitext_103_raw_v1 is a name. A token has digits or mixed case, and a long stretch without a break.
        is_mixed = re.search(r"\d|[a-z][A-Z]|AKIA|ASIA", match[0])
        if is_mixed and re.search(r"[A-Za-z0-9]{12}|(?i:secret)", match[0]):
            yield SecretSpan(*match.span(), "TOKEN")


def _url_credentials(text: str) -> Iterator[SecretSpan]:
    for match in _URL_USER.finditer(text):
        user = match["user"]
        password = match["password"] or ""
        if password.isdigit() or not _is_plain(password):
            yield SecretSpan(*match.span("password"), "URL_PASSWORD")
        is_long_and_alone = not password and len(user) >= 16 and not _is_plain(user)
        if is_long_and_alone or looks_random(user):
            yield SecretSpan(*match.span("user"), "URL_TOKEN")


def _secrets_in_context(text: str) -> Iterator[SecretSpan]:
    for match in _TOKEN_IN_CONTEXT.finditer(text):
        if re.search(r"[\d=]|[a-z][A-Z]", match[1]):  # "Basic understanding." is prose
            yield SecretSpan(*match.span(1), "TOKEN")
    for match in (*_CURL_PASSWORD.finditer(text), *_AUTH_PAIR.finditer(text)):
        if not _is_plain(match[1]):
            yield SecretSpan(*match.span(1), "PASSWORD")
    for match in _PRIVATE_KEY.finditer(text):
        if len(match[1]) >= 32:
            yield SecretSpan(*match.span(1), "PRIVATE_KEY")


# Secrets that the name beside them tells. The search finds a keyword, widens it to the whole name, works out from
# the syntax around it where its value stands, and asks `is_secret`.

_KEYWORD = re.compile(r"(?i)(?:pass|secret|token|key|auth|credential|cookie|pwd|webhook|_pat\b)[\w-]{0,40}")
_END_OF_NAME = re.compile(r"[^\w.-]")
_LOOK_BACK = 120

# What stands before a name.
_AFTER_NAME_KEY = re.compile(r"""(?i)name["']?: ?["']?$""")  # name: HF_TOKEN, in a container's `env` list
_IN_CALL_WITH_DEFAULT = re.compile(
    r"""(?:(?:get|getenv|setdefault|add_argument|option)\(\s*(?:["']-\w["'], ?)?["']|env:)$"""
)

# What links a name to its value.
_ASSIGNS = re.compile(  # `=`, `:=` or `:`, perhaps after a closing quote, a bracket or a type hint
    r"""\\?["']?\]?(?:: ?(?:str|Optional\[str\]|str \| None))?[ \t]{0,40}(?::=|=(?!=)|:)[ \t]{0,40}"""
)
_TO_DEFAULT = re.compile(r"""["']?,(?:[^()]{0,200}?\bdefault ?= ?|[ \t]?(?!["']-))""")
_TO_VALUE_KEY = re.compile(r"""(?i)["']?,?\s{0,200}["']?value["']?: ?""")
_TO_NEXT_LINE = re.compile(r"\r?\n[ \t]{1,200}")

# The forms of a value. The last group that matched is the value; without groups, the whole match is.
_QUOTED = re.compile(r"""[rbf]?(?:"((?:[^"\\\n]|\\.){0,4096})"|'((?:[^'\\\n]|\\.){0,4096})')""")
_TRIPLE_QUOTED = re.compile(r"""[rbf]?("{3}|'{3})\s{0,40}((?s:.){1,8192}?)\s{0,40}\1""")
_YAML_BLOCK = re.compile(r"[|>][+-]?\r?\n([ \t]{1,200})([^\r\n]{1,4096}(?:(?:\r?\n){1,4}\1[^\r\n]{1,4096}){0,200})")
_LONE_WORD = re.compile(r"""[^\s:=#"'-][^\s:=]{0,4096}={0,2}(?=[ \t]{0,40}(?:\r?\n|\Z))""")
_REST_OF_LINE = re.compile(r"(?:[^\s]|[ \t](?![ \t#])){1,4096}")
_UNTIL_SPACE = re.compile(r"\S{1,4096}")
_UNTIL_PUNCTUATION = re.compile(r"""[^\s"'&,;)}<]{1,4096}""")

_OPENING_BRACKET = re.compile(r"\s{0,200}[\[(]")
_BRACKETED_ITEM = re.compile(
    r"""\s{0,200}(?:"([^"\n]{0,4096})"|'([^'\n]{0,4096})'|(?P<bare>[^\s"',:\[\](){}]{1,4096}))"""
    r"""\s{0,200}(?:,|(?=[\])]))"""
)
_DASHED_ITEM = re.compile(
    r"""(?:[ \t]{0,40}(?:#[^\r\n]{0,400})?\r?\n){1,8}[ \t]{0,200}- {1,8}"""
    r"""(?:"([^"\n]{0,4096})"|'([^'\n]{0,4096})'|(?P<bare>\S{1,4096})(?<!:)(?!\S))"""
)
_MOST_INNOCENT_ITEMS = 8  # after these a list is read no further, which keeps the search linear


def listed_spans(name: str, text: str, position: int = 0, *, code: bool = False) -> Iterator[SecretSpan]:
    """The secrets in the list that starts at `position`, in brackets or with dashes. Each is named by its number."""
    pattern = _DASHED_ITEM
    if bracket := _OPENING_BRACKET.match(text, position):
        pattern = _BRACKETED_ITEM
        position = bracket.end()
    number = innocent = 0
    while innocent < _MOST_INNOCENT_ITEMS:
        item = pattern.match(text, position)
        if item is None:
            return
        position = item.end()
        number += 1
        start, end = _value_in(item)
        is_identifier = code and item["bare"] is not None
        if not is_identifier and is_secret(name, text[start:end]):
            yield SecretSpan(start, end, f"{name}_{number}")
        else:
            innocent += 1


def _value_in(match: re.Match[str]) -> tuple[int, int]:
    return match.span(match.lastindex or 0)


def _named_secrets(text: str, code: bool) -> Iterator[SecretSpan]:
    position = 0
    while keyword := _KEYWORD.search(text, position):
        position = keyword.end()
        for span in _Mention(keyword, code).secrets():
            position = span.end
            yield span


class _Mention:
    """A name in a text that has a keyword in it, such as `db.password` or `--api-key`."""

    def __init__(self, keyword: re.Match[str], code: bool) -> None:
        self._text = keyword.string
        self._end = keyword.end()
        self._code = code
        lead = self._text[max(0, keyword.start() - _LOOK_BACK) : keyword.start()]
        boundary = _END_OF_NAME.search(lead[::-1])
        name_start = len(lead) - boundary.start() if boundary else 0
        self._name = lead[name_start:] + keyword[0]
        self._before = lead[:name_start]

    def secrets(self) -> list[SecretSpan]:
        assigns = _ASSIGNS.match(self._text, self._end)
        if assigns:
            items = list(listed_spans(self._name, self._text, assigns.end(), code=self._code))
            if items:
                return items
        value = self._value(assigns)
        if value is None:
            return []
        start, end = _value_in(value)
        is_variable = self._name.isupper() and (not self._code or "env" in self._before[-20:])
        if is_secret(self._name, self._text[start:end], variable=is_variable):
            return [SecretSpan(start, end, self._name)]
        return []

    def _first_of(self, position: int, *forms: re.Pattern[str]) -> re.Match[str] | None:
        for form in forms:
            if match := form.match(self._text, position):
                return match
        return None

    def _value(self, assigns: re.Match[str] | None) -> re.Match[str] | None:
        value_key = _TO_VALUE_KEY.match(self._text, self._end)
        if value_key and _AFTER_NAME_KEY.search(self._before[-10:]):  # {name: HF_TOKEN, value: x}
            return self._quoted_or_bare(value_key.end(), may_be_bare=not self._code)
        if assigns:
            return self._assigned_value(assigns)
        default = _TO_DEFAULT.match(self._text, self._end)
        if default and _IN_CALL_WITH_DEFAULT.search(self._before[-40:]):  # getenv("TOKEN", "x"), ${oc.env:TOKEN,x}
            return self._quoted_or_bare(default.end(), may_be_bare=self._before.endswith("env:"))
        following = self._text[self._end : self._end + 2]
        if self._name.startswith("--") and following.startswith(" ") and following != " -":  # --token x
            return self._quoted_or_bare(self._end + 1, may_be_bare=True)
        if self._before.endswith("<") and following.startswith(">"):  # <password>x</password>
            return self._first_of(self._end + 1, _UNTIL_PUNCTUATION)
        return None

    def _quoted_or_bare(self, position: int, *, may_be_bare: bool) -> re.Match[str] | None:
        if may_be_bare:
            return self._first_of(position, _QUOTED, _UNTIL_PUNCTUATION)
        return self._first_of(position, _QUOTED)

    def _assigned_value(self, assigns: re.Match[str]) -> re.Match[str] | None:
        start = assigns.end()
        if quoted := self._first_of(start, _TRIPLE_QUOTED, _QUOTED):
            return quoted
        line = self._before.rpartition("\n")[2]  # as far as the name; a patch puts + or - at its start
        if self._code:
            # In a comment, or inside a string: "--token=abc", or a URL's query.
            is_text = "#" in line or self._name.startswith("--") or self._before.endswith(("?", "&"))
            return self._first_of(start, _UNTIL_PUNCTUATION) if is_text else None
        if indent := _TO_NEXT_LINE.match(self._text, start):
            return self._value_below(indent.end())
        if assigns[0] != "=" and not line.strip(" \t+-\ufeff"):  # password: two words
            return self._first_of(start, _YAML_BLOCK, _REST_OF_LINE)
        if assigns[0] == "=" and not line[-1:].strip(" \t+\ufeff"):  # export PASSWORD=a&b
            return self._first_of(start, _UNTIL_SPACE)
        return self._first_of(start, _UNTIL_PUNCTUATION)

    def _value_below(self, position: int) -> re.Match[str] | None:
        """An indented line is the value, unless it is a key of its own."""
        quoted = _QUOTED.match(self._text, position)
        if quoted and self._text.startswith(":", quoted.end()):
            return None
        return quoted or _LONE_WORD.match(self._text, position)

"""What a record holds of one file: its category, the value of its fact, and perhaps a copy.

| the file | its value | its copy |
|---|---|---|
| credentials | its switches and numbers | none |
| too large to copy | its hash | none |
| text | the hash of all but its secrets | with placeholders |
| source or config that is no UTF-8 text | the hash of all but its secrets | none |
| other data | its hash | whole, unless it holds a secret |

Where the hash leaves secrets out, a tag stands for the whole file: see hidden_text.py.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from reprotrack.errors import swallowed
from reprotrack.facts.file_secrets import holds_known_secret, learn_credentials, searchable, utf8_text
from reprotrack.facts.hidden_text import tag_of, tags_differ
from reprotrack.facts.placeholders import PLACEHOLDER
from reprotrack.facts.redact import redact_text
from reprotrack.facts.secret_shapes import is_code, is_credential_file
from reprotrack.observed.fingerprint.variables import settings_in_env_file
from reprotrack.observed.watch.snapshot import SAMPLE_BLOCKS, Snapshot, hash_method
from reprotrack.schema.facts import Category, Fact

_LARGEST_SOURCE = 1 << 20  # larger source and config files are neither searched for secrets nor kept
_LARGEST_SEARCHED_DATA = 256 << 10  # larger data files are only searched for the secrets that we know
_LARGEST_JSON_CONFIG = 64 << 10

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".args", ".properties")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch")
# In a corpus or a table, "the secret: butter" is data, and a change to it must be seen.
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
# Their bytes may look like a secret by chance, which must not cost a trial its copy.
_BINARY_SUFFIXES = (
    *(".npy", ".npz", ".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".pkl", ".pickle", ".joblib"),
    *(".parquet", ".arrow", ".feather", ".h5", ".hdf5", ".mdb", ".db", ".sqlite", ".gz", ".zip", ".tar"),
    *(".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".wav", ".flac", ".mp3", ".mp4"),
)

NOT_UTF8 = "it is not UTF-8 text, so secrets could not be removed from it"
_TOO_LARGE = "it is too large"
_HOLDS_SECRET = "it holds a secret"
_MAY_BE_A_SECRET = "it may be a secret"
_ONE_WORD = re.compile(rb"\s*[!-~]{4,512}\s*")


@dataclass(frozen=True)
class FileContents:
    value: str | None  # None if the snapshot has a problem
    copy: bytes | None = None
    not_kept: str | None = None  # why there is no copy
    redacted: bool = False
    sampled: bool = False
    tag: str | None = None

    def as_detail(self) -> dict[str, str]:
        detail = {}
        if self.not_kept:
            detail["not_kept"] = self.not_kept
        if self.redacted:
            detail["redacted"] = "yes"
        if self.tag:
            detail["tag"] = self.tag
        if self.sampled:
            detail["hashed"] = f"{SAMPLE_BLOCKS} blocks, the first and last among them"
        return detail


def is_source_or_config(path: str) -> bool:
    return is_code(path) or path.lower().endswith((*_CONFIG_SUFFIXES, *_SCRIPT_SUFFIXES))


def category_of(snapshot: Snapshot) -> Category:
    if snapshot.source:
        return "code"
    if is_source_or_config(snapshot.path) or is_credential_file(snapshot.path) or _is_json_config(snapshot):
        return "config"
    return "data"


def _is_json_config(snapshot: Snapshot) -> bool:
    """A small object is a config, and a list of records is a data set."""
    if snapshot.size > _LARGEST_JSON_CONFIG or not snapshot.path.lower().endswith((".json", ".json5")):
        return False
    return searchable(snapshot.content or b"").lstrip().startswith("{")


def examine(snapshot: Snapshot) -> FileContents:
    if is_credential_file(snapshot.path) and not snapshot.source:
        return _of_credentials(snapshot.content or b"", snapshot.path)
    if snapshot.content is None:
        return _of_large_file(snapshot)
    if category_of(snapshot) == "data":
        return _of_data(snapshot.content, snapshot.path)
    return _of_source_or_config(snapshot.content, snapshot.path)


def examine_unopened(snapshot: Snapshot) -> FileContents:
    """A file of one word may be a password that the script hands to another program."""
    content = snapshot.content or b""
    if _ONE_WORD.fullmatch(content):
        return FileContents("one word", not_kept=_MAY_BE_A_SECRET, redacted=True, tag=tag_of(content))
    return examine(snapshot)


def file_value(path: str | os.PathLike[str], *, source: bool = False) -> str | None:
    """The value that a run would record for this file now; None if it cannot be read."""
    snapshot = _snapshot_now(path, source=source)
    return examine(snapshot).value if snapshot else None


def is_as_recorded(path: str, fact: Fact) -> bool:
    """Whether the file is the one that the fact describes, as far as this machine can tell."""
    snapshot = _snapshot_now(path, source=fact.category == "code", sampled="hashed" in fact.detail)
    if snapshot is None:
        return False
    now = examine_unopened(snapshot) if "opened" in fact.detail else examine(snapshot)
    return now.value == fact.value and not tags_differ(now.tag, fact.detail.get("tag"))


def _snapshot_now(path: str | os.PathLike[str], *, source: bool, sampled: bool = False) -> Snapshot | None:
    path = os.path.abspath(path)
    if not os.path.isfile(path):
        return None
    try:
        status = os.stat(path)
        method = "sample" if sampled else hash_method(status.st_size)
        return Snapshot(path, status, source=source or path.endswith(".py"), method=method)
    except OSError as error:
        swallowed(error)
        return None


def _of_credentials(content: bytes, path: str) -> FileContents:
    learn_credentials(content, path)
    value = "credentials"
    if settings := settings_in_env_file(content):
        value += f", and the settings {settings}"
    return FileContents(value, not_kept="it may hold credentials")


def _of_large_file(snapshot: Snapshot) -> FileContents:
    snapshot.settle()
    if snapshot.digest is None:
        return FileContents(None, not_kept=_TOO_LARGE)
    if snapshot.method == "sample":
        return FileContents(f"{snapshot.digest} ({snapshot.size:,} bytes, sampled)", not_kept=_TOO_LARGE, sampled=True)
    return FileContents(f"{snapshot.digest} ({snapshot.size:,} bytes)", not_kept=_TOO_LARGE)


def _of_source_or_config(content: bytes, path: str) -> FileContents:
    if len(content) > _LARGEST_SOURCE:
        return FileContents(_value_of(content), not_kept=_TOO_LARGE)
    text = utf8_text(content)
    if text is not None:
        return _of_text(text, code=is_code(path))
    letters = searchable(content)
    redacted = redact_text(letters, code=is_code(path))
    if redacted == letters:
        return FileContents(_value_of(content), not_kept=NOT_UTF8)
    visible = PLACEHOLDER.sub("", redacted).encode("latin-1")
    return FileContents(_value_of(visible), not_kept=NOT_UTF8, redacted=True, tag=tag_of(content))


def _of_data(content: bytes, path: str) -> FileContents:
    holds_secret = False
    if len(content) <= _LARGEST_SEARCHED_DATA:
        only_quoted = path.lower().endswith(_TABLE_SUFFIXES)
        text = utf8_text(content)
        if text is not None:
            return _of_text(text, code=only_quoted)
        if not path.lower().endswith(_BINARY_SUFFIXES):  # it may be text in another encoding
            letters = searchable(content)
            holds_secret = redact_text(letters, code=only_quoted) != letters
    if holds_secret or holds_known_secret(content):
        return FileContents(_value_of(content), not_kept=_HOLDS_SECRET)
    return FileContents(_value_of(content), content)


def _of_text(text: str, *, code: bool) -> FileContents:
    redacted = redact_text(text, code=code)
    content = text.encode()
    if redacted == text:
        return FileContents(_value_of(content), content)
    # Which placeholder a secret gets depends on the environment; the value must not.
    visible = PLACEHOLDER.sub("", redacted).encode()
    return FileContents(_value_of(visible), redacted.encode(), redacted=True, tag=tag_of(content))


def _value_of(content: bytes) -> str:
    return f"{xxh3_64_hexdigest(content)} ({len(content):,} bytes)"

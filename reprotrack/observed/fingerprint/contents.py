"""Files as facts: their hashes, the copies that are kept, and the order of folders."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from reprotrack.facts.redact import PLACEHOLDER, is_code, known_secrets, learn_secrets_in, redact_file
from reprotrack.facts.secret_shapes import is_credential_file
from reprotrack.observed.fingerprint.variables import names_in_source, settings_in_env_file
from reprotrack.observed.origins import shown_path
from reprotrack.observed.watch.files import COUNTED_FILES, FileWatcher, hash_method
from reprotrack.observed.watch.snapshot import SAMPLE_BLOCKS, Snapshot
from reprotrack.schema.facts import Category, Fact
from reprotrack.schema.files import keep_file

TEXT_BYTES = 1 << 20  # source and config files up to this size are searched for secrets, and kept
DATA_TEXT_BYTES = 256 << 10  # larger data files are only searched for the secrets that we know
JSON_CONFIG_BYTES = 64 << 10
MANY = 16  # files of one suffix

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".args", ".properties")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch")


def is_source_or_config(path: str) -> bool:
    return is_code(path) or path.lower().endswith((*_CONFIG_SUFFIXES, *_SCRIPT_SUFFIXES))


def _category(snapshot: Snapshot) -> Category:
    name = snapshot.path.lower()
    if snapshot.source:
        return "code"
    if is_source_or_config(name) or is_credential_file(snapshot.path):
        return "config"
    # A list of records is a data set; a small object is a config.
    is_object = (snapshot.content or b"")[:256].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
    return (
        "config" if name.endswith((".json", ".json5")) and is_object and snapshot.size <= JSON_CONFIG_BYTES else "data"
    )


def _value(digest: str, size: int) -> str:
    return f"{digest} ({size:,} bytes)"


def _examine(snapshot: Snapshot, category: Category) -> tuple[str | None, bytes | None, dict[str, str]]:
    """The fact's value, the copy to keep, and what to say of them. No hash covers a secret that was found."""
    content = snapshot.content
    if is_credential_file(snapshot.path) and not snapshot.source:
        learn_secrets_in(content or b"", snapshot.path)
        settings = settings_in_env_file(content or b"")
        value = f"credentials, and the settings {settings}" if settings else "credentials"
        return value, None, {"not_kept": "it may hold credentials"}
    if content is None:
        snapshot.settle()
        detail = {"not_kept": "it is too large"}
        if snapshot.digest is None:
            return None, None, detail
        if snapshot.method == "sample":
            detail["hashed"] = f"{SAMPLE_BLOCKS} blocks, the first and last among them"
            return f"{snapshot.digest} ({snapshot.size:,} bytes, sampled)", None, detail
        return _value(snapshot.digest, snapshot.size), None, detail

    is_text = b"\0" not in content[:4096] or content[:2] in (b"\xff\xfe", b"\xfe\xff")
    if is_text and len(content) <= (DATA_TEXT_BYTES if category == "data" else TEXT_BYTES):
        clean = redact_file(content, snapshot.path, by_name=category != "data" or not _is_prose(snapshot.path))
        if clean != content:
            # Which placeholder a secret gets depends on the environment; the hash must not.
            neutral = PLACEHOLDER.sub("", clean.decode("latin-1")).encode("latin-1")
            return _value(xxh3_64_hexdigest(neutral), len(neutral)), clean, {"redacted": "yes"}
    value = _value(xxh3_64_hexdigest(content), len(content))
    if any(os.fsencode(secret) in content for secret in known_secrets()):
        return value, None, {"not_kept": "it holds a secret"}
    if category != "data" and len(content) > TEXT_BYTES:
        return value, None, {"not_kept": "it is too large"}
    return value, content, {}


def _is_prose(path: str) -> bool:
    """In a corpus or a table, "the secret: butter" is data, and a change to it must be seen."""
    return path.lower().endswith((".csv", ".tsv", ".jsonl"))


def file_value(path: str | os.PathLike[str], *, source: bool = False) -> str | None:
    """The value that a run would record for this file now; None if it cannot be read."""
    path = os.path.abspath(path)
    try:
        status = os.stat(path)
        if not os.path.isfile(path):
            return None
        snapshot = Snapshot(path, status, source=source or path.endswith(".py"), method=hash_method(status.st_size))
    except OSError:
        return None
    return _examine(snapshot, _category(snapshot))[0]


class FileFacts:
    """Examines each file once, and lets go of its content."""

    def __init__(self, watcher: FileWatcher) -> None:
        self._watcher = watcher
        self.by_path: dict[str, Fact] = {}
        self.variables_named: set[str] = set()

    def scan_sources(self) -> None:
        for snapshot in list(self._watcher.read.values()):
            if snapshot.source and snapshot.content:
                self.variables_named |= names_in_source(snapshot.content)
            elif snapshot.content and is_credential_file(snapshot.path):
                learn_secrets_in(snapshot.content, snapshot.path)

    def collect(self, folder: Path, cwd: str, chosen: Mapping[str, bool]) -> list[Fact]:
        """`chosen` marks the files that a Hydra group's choice brought in."""
        inside = os.path.abspath(folder) + os.sep
        for path, snapshot in list(self._watcher.read.items()):
            if path not in self.by_path and not path.startswith(inside):
                self.by_path[path] = self._fact(snapshot, folder, cwd)
                snapshot.content = None
        kinds = Counter(os.path.splitext(path)[1] for path, fact in self.by_path.items() if fact.category == "data")
        overflowing = {os.path.splitext(path)[1] for path in list(self._watcher.counted)}
        facts = []
        for path, fact in self.by_path.items():
            if chosen.get(path):
                fact = replace(fact, detail={**fact.detail, "chosen": "yes"})
            elif fact.category == "data" and kinds[os.path.splitext(path)[1]] > MANY:
                many = "past the limit" if os.path.splitext(path)[1] in overflowing else "yes"
                fact = replace(fact, detail={**fact.detail, "one_of_many": many})
            facts.append(fact)
        written = [path for path in list(self._watcher.written) if not path.startswith((inside, "/dev/null"))]
        return facts + self._listings(cwd) + self._counted(cwd) + _written(written, cwd)

    def _fact(self, snapshot: Snapshot, folder: Path, cwd: str) -> Fact:
        category = _category(snapshot)
        value, copy, detail = _examine(snapshot, category)
        detail["path"] = snapshot.path
        if copy is not None:
            try:
                detail["kept"] = keep_file(folder, copy, local=category == "data")
            except OSError as error:
                detail["not_kept"] = f"it could not be written: {error.strerror}"
        fact_id = f"{'code' if category == 'code' else 'file'}.{shown_path(snapshot.path, cwd)}"
        return Fact(fact_id, category, value, snapshot.problem if value is None else None, (), detail)

    def _counted(self, cwd: str) -> list[Fact]:
        counted = dict(self._watcher.counted)
        if not counted:
            return []
        count = f"{len(counted):,}{' or more' if len(counted) >= COUNTED_FILES else ''}"
        # With the files that did get a fact, since workers race for those places.
        sizes = {path: self._watcher.read[path].size for path, fact in self.by_path.items() if fact.category == "data"}
        entries = sorted((shown_path(path, cwd), size) for path, size in {**sizes, **counted}.items())
        digest = xxh3_64_hexdigest(ascii(entries).encode())
        return [Fact("files.more", "data", f"{digest} ({count} files, by name and size alone)")]

    def _listings(self, cwd: str) -> list[Fact]:
        """Only of entries like those that were read: outputs come and go in the same folder."""
        inputs = [path for path, fact in self.by_path.items() if fact.category != "code"] + list(self._watcher.counted)
        facts = []
        for folder, entries in list(self._watcher.listed.items()):
            inside = folder.rstrip(os.sep) + os.sep
            used = {path[len(inside) :].partition(os.sep)[0] for path in inputs if path.startswith(inside)}
            suffixes = {os.path.splitext(name)[1] for name in used} - ({""} if folder == cwd else set())
            names = [
                name
                for name in entries
                if (name in used or os.path.splitext(name)[1] in suffixes)
                and inside + name not in self._watcher.written
            ]
            if len(names) > 1:
                order, members = (xxh3_64_hexdigest(ascii(each).encode()) for each in (names, sorted(names)))
                value = f"{order} ({len(names):,} entries: {', '.join(names[:3])}{', …' if names[3:] else ''})"
                detail = {"path": folder, "names": json.dumps(names), "set": members}
                facts.append(Fact(f"listing.{shown_path(folder, cwd)}", "data", value, detail=detail))
        return facts


def _written(paths: list[str], cwd: str) -> list[Fact]:
    paths = [path for path in paths[:1000] if os.path.isfile(path)]
    if not paths:
        return []
    value = ", ".join(shown_path(path, cwd) for path in paths[:10]) + (", …" if paths[10:] else "")
    return [Fact("files.written", "data", value, detail={"paths": json.dumps(paths)})]

"""Puts each run's own files before a trial's eyes: from the disk where they are unchanged, else from the record."""

from __future__ import annotations

import glob
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from reprotrack.facts.redact import restore_file
from reprotrack.facts.secret_shapes import is_credential_file
from reprotrack.observed.fingerprint.contents import file_value
from reprotrack.observed.fingerprint.variables import settings_in_env_file
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.trials.knob import Depth, Knob
from reprotrack.trials.recipe import Recipe, Source

Placed = dict[str, Source | None]  # by path; None leaves the file as it is on disk

_SETTING = re.compile(r"(\w+)=([\w.-]+)")
_LARGEST_REDACTED = 4 << 20  # of the file whose secrets fill a kept copy


def is_file_fact(fact_id: str) -> bool:
    return fact_id.startswith(("file.", "code."))


def listed_in(fact: Fact | None, key: str) -> list[str]:
    """A list of texts in a fact's detail; empty if somebody else wrote something else there."""
    try:
        found = json.loads(fact.detail.get(key, "[]")) if fact else []
    except (ValueError, RecursionError):
        return []
    return [item for item in found if isinstance(item, str) and "\0" not in item] if isinstance(found, list) else []


def with_files(recipe: Recipe, placed: Mapping[str, Source | None]) -> Recipe:
    files = {**recipe.files, **placed}
    for path, source in placed.items():
        if source and path.endswith(".py"):
            # Python trusts bytecode whose source has the same size and second of change.
            folder, name = os.path.split(path)
            stale = os.path.join(glob.escape(folder), "__pycache__", f"{glob.escape(name[:-3])}.*.pyc")
            files.update(dict.fromkeys(glob.glob(stale), Source(None)))
    return replace(recipe, files={path: source for path, source in files.items() if source})


class Files:
    def __init__(self, baseline: Record, candidate: Record, cwd: str, copies: Path, environ: Mapping[str, str]) -> None:
        """`copies` is a scratch folder for kept files with their secrets filled in."""
        self._baseline, self._candidate, self._cwd = baseline, candidate, cwd
        self._copies, self._environ = copies, environ
        self._found: dict[tuple[str, str | None], Placed | None] = {}
        self.shown: dict[tuple[str, str], None] = {}  # (path, where its content comes from)
        self.missing_secrets: set[str] = set()
        self.lost: list[str] = []  # the candidate's files that are neither unchanged nor kept

    def path(self, fact_id: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, fact_id.partition(".")[2].replace("\0", "")))

    def of_candidate(self) -> Placed:
        """What it read is put back. What else either run wrote is taken away, lest a trial resume from it."""
        facts = self._candidate.facts
        outputs = (*self._outputs(self._baseline), *self._outputs(self._candidate))
        placed: Placed = dict.fromkeys(outputs, Source(None))
        for fact in facts.values():
            if is_file_fact(fact.id) and not self._of_another_rank(fact):
                found = self._place(self._candidate, fact)
                placed.update(found or {self.path(fact.id): None})
                if found is None and fact.id not in self.lost:
                    self.lost.append(fact.id)
        return placed

    def left_by_baseline(self) -> Placed:
        """Puts back the baseline's outputs, for a candidate that used them unseen: a marker, an unpacked data set."""
        placed = self.of_candidate()
        own = set(self._outputs(self._candidate))
        return {
            path: None for path in self._outputs(self._baseline) if path not in own and placed[path] == Source(None)
        }

    def knob(self, fact_id: str, base: Recipe) -> Knob | str | None:
        """A text says why there is no knob. None: the disk already has the file, so something else decides its use."""
        old, new, path = self._baseline.facts.get(fact_id), self._candidate.facts.get(fact_id), self.path(fact_id)
        name = fact_id.partition(".")[2]
        if old is None:
            hidden: Placed = {path: Source(None)}
            return Knob(fact_id, Depth.PRESENCE, lambda recipe: with_files(recipe, hidden), f"remove or rename {name}")
        placed = self._place(self._baseline, old)
        if placed is None:
            return (
                f"the baseline's version is gone and was not kept ({old.detail.get('not_kept', 'not on this machine')})"
            )
        if new is None and placed[path] is None and path not in base.files:
            return None
        kept = self._baseline.folder / old.detail.get("kept", "")
        copy = f"; a copy is in {kept}" if placed[path] and kept.is_file() else ""
        fix = f"restore {name} as the baseline had it{copy}"
        return Knob(fact_id, Depth.ROOT if new else Depth.PRESENCE, lambda recipe: with_files(recipe, placed), fix)

    def named_by(self, fact_id: str) -> Iterator[str]:
        """The files of the baseline alone that this fact names there and not in the candidate. They go back with it."""
        old, new = (self._text(record, fact_id) for record in (self._baseline, self._candidate))
        for other in self._baseline.facts.keys() - self._candidate.facts.keys() if old else ():
            if is_file_fact(other):
                name = re.escape(os.path.basename(other.partition(".")[2]).removesuffix(".py").removesuffix(".yaml"))
                pattern = re.compile(rf"(?<![\w-]){name}(?![\w-])")
                if pattern.search(old) and not pattern.search(new):
                    yield other

    def _outputs(self, record: Record) -> list[str]:
        inside = record.info.cwd.rstrip("/") + "/"
        written = listed_in(record.facts.get("files.written"), "paths")
        paths = (os.path.normpath(os.path.join(self._cwd, path.removeprefix(inside))) for path in written)
        return [path for path in paths if os.path.isfile(path) and not path.startswith("/dev/")]

    def _text(self, record: Record, fact_id: str) -> str:
        fact = record.facts.get(fact_id)
        if fact and is_file_fact(fact_id):
            return "" if fact.category == "data" else (record.kept_file(fact) or b"").decode(errors="replace")
        return (fact and fact.value) or ""

    def _of_another_rank(self, fact: Fact) -> bool:
        return "@" in fact.id and fact.id.rpartition("@")[0] in self._candidate.facts

    def _place(self, record: Record, fact: Fact) -> Placed | None:
        key = fact.id, fact.value
        if key not in self._found:
            self._found[key] = self._look_for(record, fact)
        return self._found[key]

    def _look_for(self, record: Record, fact: Fact) -> Placed | None:
        path, code = self.path(fact.id), fact.category == "code"
        if fact.value is None or file_value(path, source=code) == fact.value:
            return {path: None} if fact.value else None
        if (content := record.kept_file(fact)) is not None:
            self.shown[path, str(record.folder / fact.detail["kept"])] = None
            return {path: Source(str(self._copy(content, path, redacted="redacted" in fact.detail)))}
        original = os.path.normpath(os.path.join(record.info.cwd, fact.id.partition(".")[2])).replace("\0", "")
        if original != path and file_value(original, source=code) == fact.value:
            self.shown[path, original] = None
            return {path: Source(original, link=not code)}
        if is_credential_file(path) and (present := _present(path)):
            settings = dict(_SETTING.findall(fact.value))
            self.shown[
                path, f"the file as it is now, with {', '.join(map('='.join, settings.items())) or 'no settings'}"
            ] = None
            copy = self._copy(_with_settings(present, settings), path)
            return {path: Source(str(copy))} if file_value(copy) == fact.value else None
        return None

    def _copy(self, content: bytes, path: str, *, redacted: bool = False) -> Path:
        if redacted:
            content, missing = restore_file(content, _present(path), path, self._environ)
            self.missing_secrets.update(missing)
        self._copies.mkdir(exist_ok=True)
        copy = Path(tempfile.mkdtemp(dir=self._copies), os.path.basename(path) or "file")
        copy.write_bytes(content)
        copy.chmod(0o700 if content.startswith(b"#!") else 0o600)
        return copy


def _present(path: str) -> bytes | None:
    readable = os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _LARGEST_REDACTED
    return Path(path).read_bytes() if readable else None


def _with_settings(env_file: bytes, settings: dict[str, str]) -> bytes:
    """A .env file is never kept, but its fact lists the switches and numbers in it. The secrets stay today's."""
    wanted, lines = dict(settings), []
    for line in env_file.decode("utf-8-sig", "surrogateescape").splitlines():
        name = line.removeprefix("export ").partition("=")[0].strip()
        if name in wanted:
            lines.append(f"{line.partition('=')[0]}={wanted.pop(name)}")
        elif not settings_in_env_file(line.encode(errors="replace")):
            lines.append(line)
    return "\n".join([*lines, *map("=".join, wanted.items()), ""]).encode(errors="surrogateescape")

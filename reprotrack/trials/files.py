"""Makes a trial see the files that a run read: from the disk where they are unchanged, else from the record."""

from __future__ import annotations

import glob
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from reprotrack.facts.details import WrittenFiles
from reprotrack.facts.restore import restore_file
from reprotrack.facts.secret_shapes import is_credential_file
from reprotrack.observed.fingerprint.contents import file_value
from reprotrack.observed.fingerprint.variables import settings_in_env_file
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.trials.knobs import Depth, Knob, Unsettable, value_of
from reprotrack.trials.recipe import HIDDEN, Recipe, Substitute

Placement = dict[str, Substitute | None]  # by path; None leaves the file as it is on disk

_ENV_SETTING = re.compile(r"(\w+)=([\w.-]+)")
_LARGEST_WITH_SECRETS = 4 << 20  # of a file on disk whose secrets fill a kept copy


def is_file_fact(fact_id: str) -> bool:
    return fact_id.startswith(("file.", "code."))


def with_files(recipe: Recipe, placement: Placement) -> Recipe:
    files = {**recipe.files, **placement}
    for path, substitute in placement.items():
        if substitute and path.endswith(".py"):
            files.update(dict.fromkeys(_bytecode_of(path), HIDDEN))
    return replace(recipe, files={path: substitute for path, substitute in files.items() if substitute})


class TrialFiles:
    """Finds each run's version of a file: unchanged on disk, kept in the record, or in the run's own folder.

    The user's files are only read. Copies go to the scratch folder, and the shield shows them to the trial.
    """

    def __init__(self, baseline: Record, candidate: Record, cwd: str, copies: Path, environ: Mapping[str, str]) -> None:
        """`copies` is a scratch folder for kept files with their secrets filled in."""
        self._baseline = baseline
        self._candidate = candidate
        self._cwd = cwd
        self._copies = copies
        self._environ = environ
        self._versions: dict[tuple[str, str | None], Placement | None] = {}  # by a fact's id and value
        self.swaps: list[tuple[str, str]] = []  # for consent: a path, and where its content comes from
        self.missing_secrets: set[str] = set()
        self.lost: list[str] = []  # the candidate's files that are neither unchanged nor kept
        self.of_candidate = self._place_candidates_files()
        self._baselines_outputs = self._hidden_outputs_of_baseline()

    def resolve(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, path))

    def path(self, fact_id: str) -> str:
        return self.resolve(_file_name(fact_id))

    def take_baselines_outputs(self) -> Placement:
        """Shows them again, for a candidate that used them unseen: a marker, an unpacked data set. Only once."""
        outputs, self._baselines_outputs = self._baselines_outputs, []
        return dict.fromkeys(outputs, None)

    def knob(self, fact_id: str, base: Recipe) -> Knob | Unsettable | None:
        """None where the disk already has the baseline's file, so that something else decides whether it is read."""
        old = self._baseline.facts.get(fact_id)
        path, name = self.path(fact_id), _file_name(fact_id)
        if old is None:
            return Knob(Depth.PRESENCE, lambda recipe: with_files(recipe, {path: HIDDEN}), f"remove or rename {name}")
        placement = self._version(self._baseline, old)
        if placement is None:
            why = old.detail.get("not_kept", "not on this machine")
            return Unsettable(f"the baseline's version is gone and was not kept ({why})")
        read_by_both = fact_id in self._candidate.facts
        if not read_by_both and placement[path] is None and path not in base.files:
            return None
        fix = f"restore {name} as the baseline had it"
        kept = self._baseline.folder / old.detail.get("kept", "")
        if placement[path] and kept.is_file():
            fix += f"; a copy is in {kept}"
        return Knob(Depth.ROOT if read_by_both else Depth.PRESENCE, lambda recipe: with_files(recipe, placement), fix)

    def named_by(self, fact_id: str) -> list[str]:
        """The files of the baseline alone that this fact names there and not in the candidate."""
        old, new = _text_of(self._baseline, fact_id), _text_of(self._candidate, fact_id)
        if not old:
            return []
        named = []
        for other in filter(is_file_fact, self._baseline.facts.keys() - self._candidate.facts.keys()):
            # Imports and Hydra's defaults name a file without its ending.
            stem = os.path.basename(_file_name(other)).removesuffix(".py").removesuffix(".yaml")
            word = re.compile(rf"(?<![\w-]){re.escape(stem)}(?![\w-])")
            if word.search(old) and not word.search(new):
                named.append(other)
        return named

    def _place_candidates_files(self) -> Placement:
        """What it read is put back. What else either run wrote is hidden, lest a trial resume from it."""
        placement: Placement = dict.fromkeys(self._outputs(self._baseline) + self._outputs(self._candidate), HIDDEN)
        facts = self._candidate.facts
        for fact in facts.values():
            of_another_rank = fact.id.rpartition("@")[0] in facts
            if not is_file_fact(fact.id) or of_another_rank:
                continue
            if version := self._version(self._candidate, fact):
                placement.update(version)
            else:
                placement[self.path(fact.id)] = None
                self.lost.append(fact.id)
        return placement

    def _hidden_outputs_of_baseline(self) -> list[str]:
        candidates = set(self._outputs(self._candidate))
        own = [path for path in self._outputs(self._baseline) if path not in candidates]
        return [path for path in own if self.of_candidate.get(path) == HIDDEN]

    def _outputs(self, record: Record) -> list[str]:
        """Those that are still there, as paths in the trial's folder."""
        inside = record.info.cwd.rstrip("/") + "/"
        written = WrittenFiles.of(record.facts.get("files.written")).paths
        paths = [self.resolve(path.removeprefix(inside)) for path in written]
        return [path for path in paths if os.path.isfile(path) and not path.startswith("/dev/")]

    def _version(self, record: Record, fact: Fact) -> Placement | None:
        """How a trial gets the file as this run had it; None if it cannot."""
        key = fact.id, fact.value
        if key not in self._versions:
            self._versions[key] = self._find_version(record, fact)
        return self._versions[key]

    def _find_version(self, record: Record, fact: Fact) -> Placement | None:
        if not fact.value:
            return None
        path = self.path(fact.id)
        is_code = fact.category == "code"
        if file_value(path, source=is_code) == fact.value:
            return {path: None}
        content = record.kept_file(fact)
        if content is not None:
            self.swaps.append((path, str(record.folder / fact.detail["kept"])))
            if "redacted" in fact.detail:
                content, missing = restore_file(content, _content_now(path), path, self._environ)
                self.missing_secrets.update(missing)
            return {path: Substitute(self._copy(content, path))}
        original = os.path.normpath(os.path.join(record.info.cwd.replace("\0", ""), _file_name(fact.id)))
        if original != path and file_value(original, source=is_code) == fact.value:
            self.swaps.append((path, original))
            return {path: Substitute(original, link=not is_code)}
        if is_credential_file(path):
            return self._rebuild_env_file(path, fact.value)
        return None

    def _rebuild_env_file(self, path: str, recorded: str) -> Placement | None:
        """A .env file is never kept, but its fact lists the switches and numbers in it. The secrets stay today's."""
        content = _content_now(path)
        if not content:
            return None
        settings = dict(_ENV_SETTING.findall(recorded))
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        self.swaps.append((path, f"the file as it is now, with {listed or 'no settings'}"))
        copy = self._copy(_with_env_settings(content, settings), path)
        if file_value(copy) != recorded:
            return None
        return {path: Substitute(copy)}

    def _copy(self, content: bytes, path: str) -> str:
        self._copies.mkdir(exist_ok=True)
        copy = Path(tempfile.mkdtemp(dir=self._copies), os.path.basename(path) or "file")
        copy.write_bytes(content)
        copy.chmod(0o700 if content.startswith(b"#!") else 0o600)
        return str(copy)


def _file_name(fact_id: str) -> str:
    return fact_id.partition(".")[2].replace("\0", "")


def _bytecode_of(path: str) -> list[str]:
    """Python trusts bytecode whose source has the same size and second of change, so a swap must hide it."""
    source = Path(path)
    return glob.glob(glob.escape(str(source.parent / "__pycache__" / source.stem)) + ".*.pyc")


def _text_of(record: Record, fact_id: str) -> str:
    """A fact's value, or the text of the source or config file that it stands for."""
    fact = record.facts.get(fact_id)
    if fact is None or not is_file_fact(fact_id):
        return value_of(fact) or ""
    if fact.category == "data":
        return ""
    return (record.kept_file(fact) or b"").decode(errors="replace")


def _content_now(path: str) -> bytes | None:
    if os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= _LARGEST_WITH_SECRETS:
        return Path(path).read_bytes()
    return None


def _with_env_settings(env_file: bytes, settings: dict[str, str]) -> bytes:
    """The file with exactly these switches and numbers, and all its other lines."""
    unwritten = dict(settings)
    lines = []
    for line in env_file.decode("utf-8-sig", "surrogateescape").splitlines():
        left_side = line.partition("=")[0]
        name = left_side.removeprefix("export ").strip()
        if name in unwritten:
            lines.append(f"{left_side}={unwritten.pop(name)}")
        elif not settings_in_env_file(line.encode(errors="replace")):
            lines.append(line)
    lines += [f"{name}={value}" for name, value in unwritten.items()]
    return "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")

"""What a script saves, by value, and the hashes of the other files that it writes."""

from __future__ import annotations

import io
import os
import re
import stat
from collections.abc import Iterable
from typing import Any, NamedTuple

from reprotrack.errors import swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.facts.secret_shapes import is_credential_file
from reprotrack.observed.origins import shown_path
from reprotrack.observed.recorder.any_values import FoundValue, ValueFinder
from reprotrack.observed.recorder.digest_bag import Digested
from reprotrack.observed.recorder.loose_digests import LooseDigester
from reprotrack.observed.recorder.side_work import joint_digest
from reprotrack.observed.recorder.watched_values import WatchedBytes
from reprotrack.observed.torch.digester import dtype_name
from reprotrack.observed.watch.snapshot import WHOLE_BUDGET, WHOLE_BYTES, Snapshot
from reprotrack.schema.run import Note
from reprotrack.schema.sites import SAMPLED_FILE, SAVED_FILE, WHOLE_FILE, Form, Site

# Each file name makes new sites, so later files go by a pattern, and then by none.
_NAMED_FILES = 16
_NAMED_PATTERNS = 64
# The states of torch's and numpy's generators. A checkpoint holds them also where nothing draws from them.
_GENERATOR_STATES = (Form("uint8", (5056,)), Form("uint32", (624,)))
_CUDA_GENERATOR_STATE = Form("uint8", (16,))
_OPEN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Save(NamedTuple):
    values: list[tuple[Site, Any]]
    note: Note | None  # of what could not be read


class SavedFiles:
    """Takes saved values apart, and remembers which files hold them.

    Tensors and arrays are judged. The numbers and text beside them in a checkpoint hold paths and times, so they only
    go into the digest of its file.
    """

    def __init__(self, digester: LooseDigester, cwd: str) -> None:
        self._digester = digester
        self._cwd = cwd
        self._labels: set[str] = set()
        self._by_stamp: dict[tuple[int, ...], tuple[Form, int]] = {}  # a stamp outlasts a rename

    def take_apart(self, writer: str, value: object, file: object, step: int) -> Save:
        finder = ValueFinder(value, modules=True)
        path = _path_of(file, writer)
        site = Site("saved", writer, added=True, file=self._label(path) if path else "")
        content = [found for found in finder.found if not _is_generator_state(found)]
        # numpy turns lists and numbers into arrays, unless it pickles them.
        judged = [found for found in content if not found.plain or writer == "numpy"]
        if path and judged and isinstance(file, str | bytes | os.PathLike):  # an open file is not complete yet
            self._remember(path, content, step)
        note = None
        if finder.missed and (writer != "torch" or finder.found):  # torch also pickles settings and the like
            note = Note("unreadable-value", f"not recorded: {finder.missed} that {writer} saved", gap=True, added=True)
        return Save([(site._replace(path=_redacted_key(found.path)), found.value) for found in judged], note)

    def _remember(self, path: str, content: list[FoundValue], step: int) -> None:
        if not os.path.isfile(path):  # such as a URL
            return
        stamp = _stamp(os.stat(path))

        def receive(digests: list[Digested]) -> None:
            self._by_stamp[stamp] = Form(SAVED_FILE, (step,)), joint_digest(digests)

        site = Site("file", "")
        self._digester.submit([(site, found.value) for found in content], receive)

    def _label(self, path: str) -> str:
        label = self._shown(path)
        if label not in self._labels and len(self._labels) >= _NAMED_FILES:
            label = re.sub(r"\d+", "*", label)
        if label not in self._labels and len(self._labels) >= _NAMED_PATTERNS:
            return ""
        self._labels.add(label)
        return label

    def _shown(self, path: str) -> str:
        return redact_text(shown_path(path, self._cwd))

    def written(self, paths: Iterable[str], objects: Iterable[Any]) -> list[Digested]:
        """Of the files that are still there. `objects` are all of the process: the script may have left files open."""
        paths = [path for path in paths if not is_credential_file(path)]
        _flush(objects, set(paths))
        self._digester.wait()
        contents = []
        budget = WHOLE_BUDGET
        for path in paths:
            status = os.stat(path) if os.path.exists(path) else None
            if status is None or not stat.S_ISREG(status.st_mode):
                continue
            site = Site("file", self._shown(path), added=True)
            if _stamp(status) in self._by_stamp:
                contents.append(Digested(site, *self._by_stamp[_stamp(status)]))
                continue
            is_whole = status.st_size <= min(WHOLE_BYTES, budget)
            budget -= status.st_size if is_whole else 0
            contents.append(_hashed(site, path, status, is_whole=is_whole))
        return contents


def _redacted_key(path: str) -> str:
    """A dict's key may be anything. Most are names, which need no search."""
    return path if re.fullmatch(r"(?:[.\[\]]|[A-Za-z_]{1,24}\d{0,4}|\d{1,6}(?!\w))*+", path) else redact_text(path)


def _hashed(site: Site, path: str, status: os.stat_result, *, is_whole: bool) -> Digested:
    """A file that is still changing counts as sampled, since its digest vouches for nothing."""
    snapshot = Snapshot(path, status, source=False, method="whole" if is_whole else "sample")
    snapshot.settle()
    kind = WHOLE_FILE if is_whole and snapshot.digest else SAMPLED_FILE
    return Digested(site, Form(kind, (status.st_size,)), int(snapshot.digest or "0", 16) ^ status.st_size)


def _flush(objects: Iterable[Any], paths: set[str]) -> None:
    if not paths:
        return
    for file in [value for value in objects if type(value) in _OPEN_FILES]:
        with swallowing(OSError, ValueError):
            if _path_of(file, "") in paths and not file.closed:
                file.flush()


def _path_of(file: object, writer: str) -> str | None:
    if type(file) in _OPEN_FILES:
        file, writer = getattr(file, "name", None), ""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(file))
    if writer == "numpy" and not path.endswith((".npy", ".npz")):  # it adds the suffix, except to text
        candidates = [name for name in (f"{path}.npy", f"{path}.npz", path) if os.path.isfile(name)]
        return max(candidates, key=os.path.getmtime, default=path)
    return path


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_generator_state(found: FoundValue) -> bool:
    value = found.value
    if type(value) is WatchedBytes:
        return value.form in _GENERATOR_STATES
    if dtype_name(value) != "uint8" or value.is_nested:
        return False
    form = Form("uint8", tuple(value.shape))
    is_named_so = re.search(r"rng|random|cuda|generator", found.path.lower())
    return form in _GENERATOR_STATES or (form == _CUDA_GENERATOR_STATE and bool(is_named_so))

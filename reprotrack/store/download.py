"""Fetches a record from MLflow into the cache. The store's names and sizes are other people's data."""

from __future__ import annotations

import atexit
import os
import posixpath
import re
import shutil
import tempfile
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from reprotrack.errors import DamagedRecord, ReprotrackError, swallowing
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema import limits
from reprotrack.schema.files import LOCAL_FILES, SHARED_FILES
from reprotrack.schema.record import Record, open_record
from reprotrack.schema.run import home, read_run
from reprotrack.schema.trace_format import TENSORS
from reprotrack.store import keys
from reprotrack.store.location import Folder
from reprotrack.store.receipt import receipt_for, write_receipt
from reprotrack.store.tracking import Store

RECORD_BYTES = 64 << 30
RECORD_FILES = 200_000
SUBFOLDERS = (TENSORS, SHARED_FILES, LOCAL_FILES)

# The only names that are uploaded or downloaded, with the largest size of each.
_FILES = (
    (re.compile(r"run\.json|facts(-[0-9.]{1,13})?\.json"), limits.JSON_BYTES),
    (re.compile(r"trace-[0-9.]{1,13}\.bin"), RECORD_BYTES),
    (re.compile(rf"{TENSORS}/[0-9][0-9.]{{0,12}}-[0-9]{{1,9}}\.safetensors"), limits.SEGMENT_BYTES),
    (re.compile(rf"({SHARED_FILES}|{LOCAL_FILES})/[0-9a-f]{{32}}"), limits.KEPT_FILE_BYTES),
)


def size_limit(name: str) -> int | None:
    """None for a name that is no part of a record."""
    return next((limit for pattern, limit in _FILES if pattern.fullmatch(name)), None)


def stored_files(store: Store, run_id: str, root: str) -> dict[str, int]:
    """The sizes of a record's files under the artifact folder `root`, by their names in a run folder."""
    sizes: dict[str, int] = {}
    folders = [root]
    for folder in folders:
        with store.request(requests=2):
            listing = store.client.list_artifacts(run_id, folder)
        for item in listing:
            name = item.path.removeprefix(f"{root}/")
            if item.is_dir and name in SUBFOLDERS and item.path not in folders:
                folders.append(f"{root}/{name}")
            elif not item.is_dir and size_limit(name) is not None:
                sizes[name] = max(0, item.file_size or 0)
    return sizes


def download(store: Store, run: RunSummary, cwd: Folder = None) -> Record:
    """A folder appears in the cache only when it is whole and has been verified."""
    assert run.run_id
    where = f'the record of "{run.name}" ({run.run_id}) in {store.uri}'
    if keys.UPLOADED not in run.tags:
        raise ReprotrackError(
            f"{where} is not fully uploaded. Wait for the run to end, or run `reprotrack push "
            f"{run.tags.get(keys.FOLDER, 'FOLDER')}` on {run.tags.get(keys.HOST, 'the machine that recorded it')}.",
            "not-uploaded",
        )
    # Named by a hash, so that nothing the store says becomes part of a path.
    name = xxh3_64_hexdigest(f"{store.uri} {run.run_id} {run.id} {run.tags[keys.UPLOADED]}".encode())
    target = _cache(cwd) / name
    if target.exists():
        with swallowing(ReprotrackError):
            return open_record(target)
        shutil.rmtree(target, ignore_errors=True)

    scratch = Path(tempfile.mkdtemp(prefix=f".{name}-", dir=target.parent))
    try:
        fetched = _fetch(store, run, scratch, where)
        _verify(fetched, run, where)
        write_receipt(fetched, receipt_for(store.uri, run))
        with swallowing(OSError):  # another process was faster, with the same files
            os.rename(fetched, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return open_record(target)


def _fetch(store: Store, run: RunSummary, scratch: Path, where: str) -> Path:
    assert run.run_id
    base = run.tags.get(keys.ARTIFACTS, "")
    if base not in ("", f"reprotrack/{run.id}") or not re.fullmatch("[0-9a-f]{32}", run.id):
        raise DamagedRecord(where, f"its tag {keys.ID} or {keys.ARTIFACTS} was altered")
    root = posixpath.join(base, keys.RECORD)
    sizes = stored_files(store, run.run_id, root)
    if not sizes:
        raise ReprotrackError(
            f"{where} has no files that this machine can reach. Artifacts of a database URI stay on the machine "
            "that wrote them: use an `mlflow server`, or `reprotrack push` the run again.",
            "no-artifacts",
        )
    _check_sizes(sizes, where)
    if sum(sizes.values()) > shutil.disk_usage(scratch).free:
        raise ReprotrackError(
            f"{where} needs {sum(sizes.values()):,} bytes, more than is free in {scratch.parent}. "
            "Free some space, or set REPROTRACK_HOME.",
            "no-space",
        )
    landing, folder = scratch / "landing", scratch / "record"
    landing.mkdir()
    for name, size in sizes.items():
        with store.request(size=size, requests=3):
            fetched = Path(store.client.download_artifacts(run.run_id, f"{root}/{name}", str(landing)))
        if not fetched.is_file() or fetched.stat().st_size > (size or size_limit(name) or 0):
            raise DamagedRecord(where, f"{name} is not the file that the store lists")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        fetched.rename(folder / name)
    return folder


def _check_sizes(sizes: dict[str, int], where: str) -> None:
    if len(sizes) > RECORD_FILES:
        raise DamagedRecord(where, f"it has {len(sizes):,} files and the limit is {RECORD_FILES:,}")
    for name, size in {**sizes, "the whole": sum(sizes.values())}.items():
        limit = size_limit(name) or RECORD_BYTES
        if size > limit:
            raise DamagedRecord(where, f"{name} has {size:,} bytes and the limit is {limit:,}")


def _verify(folder: Path, run: RunSummary, where: str) -> None:
    try:
        if read_run(folder).id != run.id:
            raise DamagedRecord(folder, "it is another run's")
        open_record(folder)
    except DamagedRecord as error:
        path, problem = error.args
        raise DamagedRecord(where, f"{Path(path).name}: {problem}" if path != folder else problem) from None


def _cache(cwd: Folder) -> Path:
    folder = home(cwd) / "cache"
    with swallowing(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    # Judging runs must work from a read-only folder too.
    folder = Path(tempfile.mkdtemp(prefix="reprotrack-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder

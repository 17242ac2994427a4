"""The files that a script runs, reads, writes and lists."""

from __future__ import annotations

import _thread
import os
import stat

from reprotrack.observed.origins import caller, direct_caller, file_of, installed_name, is_installed, origin
from reprotrack.observed.patching import drop_own_frame, notify
from reprotrack.observed.watch.snapshot import Snapshot
from reprotrack.observed.watch.workers import WorkerLog

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from reprotrack.observed.watch.deferred import DeferredPatches

SOURCES = 2_000
FILES = 512
FILES_OF_A_KIND = 128  # with one suffix, so that a folder of images leaves room for the checkpoint
COUNTED_FILES = 20_000  # past FILES, by name and size alone
WRITTEN_FILES = 20_000
COPY_BYTES = 16 << 20
COPY_BUDGET = 64 << 20
SMALL_BYTES = 256 << 10  # copied even when the budget is spent
WHOLE_BYTES = 1 << 30
WHOLE_BUDGET = 2 << 30
LISTINGS = 64
LISTED_NAMES = 2_000

# What these open is their own bookkeeping, never the training's input.
_BOOKKEEPERS = (
    *("mlflow/", "wandb/", "git/", "tensorboard/", "matplotlib/", "triton/", "cupy/", "numba/", "filelock/"),
    *("IPython/", "ipykernel/", "_pytest/", "coverage/", "torch/_inductor/", "torch/_dynamo/", "importlib_metadata/"),
)
# Native code opens these without an audit event. Module: (functions whose first argument is a path that they read).
_NATIVE_READERS = {
    "torch": ("from_file",),
    "torch.jit": ("load",),
    "safetensors.torch": ("load_file",),
    "safetensors.numpy": ("load_file",),
    "pyarrow": ("memory_map", "input_stream"),
    "pyarrow.parquet": ("read_table", "read_pandas"),
    "pyarrow.feather": ("read_table", "read_feather"),
    "pyarrow.csv": ("read_csv", "open_csv"),
    "pyarrow.json": ("read_json",),
    "pyarrow.dataset": ("dataset",),
    "polars": ("read_csv", "read_parquet", "read_ipc", "scan_csv", "scan_parquet"),
    "cv2": ("imread",),
    "lmdb": ("open",),
    "soundfile": ("read",),
    "torchaudio": ("load",),
    "torchvision.io": ("read_file", "read_image", "decode_image"),
    "xarray": ("open_dataset",),
}
# The same for functions that write the path in their second argument.
_NATIVE_WRITERS = {
    "torch": ("save",),
    "torch.jit": ("save",),
    "safetensors.torch": ("save_file",),
    "safetensors.numpy": ("save_file",),
    "pyarrow.parquet": ("write_table",),
    "pyarrow.feather": ("write_feather",),
}
_PATH_KEYWORDS = ("f", "filename", "path", "source", "where", "input_file", "file", "name", "uri", "dest")


def hash_method(size: int, copied: int = 0, hashed: int = 0) -> str:
    """By size alone, never by time, so that two runs treat a file alike."""
    if size <= SMALL_BYTES or (size <= COPY_BYTES and copied + size <= COPY_BUDGET):
        return "copy"
    return "whole" if size <= WHOLE_BYTES and hashed + size <= WHOLE_BUDGET else "sample"


class FileWatcher:
    def __init__(self, patches: DeferredPatches) -> None:
        self.read: dict[str, Snapshot] = {}
        self.counted: dict[str, int] = {}  # path: size
        self.written: dict[str, None] = {}
        self.listed: dict[str, list[str]] = {}
        self.quiet: set[int] = set()  # threads that are running our own code
        self.workers = WorkerLog()
        self._pid = os.getpid()
        self._told: set[str] = set()
        self._spent = {"copy": 0, "whole": 0, "sample": 0}
        self._kinds: dict[str, int] = {}
        self._sources = 0
        patches.listen("open", self._on_open)
        patches.listen("os.rename", self._on_rename)
        patches.listen("os.remove", self._on_remove)
        patches.listen("os.listdir", self._on_list)
        patches.listen("os.scandir", self._on_list)
        patches.listen("os.fork", lambda: self.workers.open())
        patches.listen("sqlite3.connect", self._on_database)
        self._wrap_native(patches)

    def _wrap_native(self, patches: DeferredPatches) -> None:
        def wrap_all(names: tuple[str, ...], listener: Callable[..., None]) -> Callable[[Any], None]:
            def install(module: Any) -> None:
                for name in names:
                    if callable(vars(module).get(name)):
                        patches.observe(module, name, listener)

            return install

        def reads(*args: Any, **kwargs: Any) -> None:
            self._handle(_path_among(args, kwargs), self._read_tree)

        def writes(*args: Any, **kwargs: Any) -> None:
            self._handle(_path_among(args[1:], kwargs), self._write)

        def opens(_: Any, *args: Any, **kwargs: Any) -> None:
            mode = args[1] if len(args) > 1 and isinstance(args[1], str) else kwargs.get("mode", "r")
            self._handle(_path_among(args, kwargs), self._write if mode[0] in "wx" else self.add)

        for table, listener in ((_NATIVE_READERS, reads), (_NATIVE_WRITERS, writes)):
            for module, names in table.items():
                patches.when_imported(module, wrap_all(names, listener))
        patches.when_imported("h5py", lambda h5py: patches.observe(h5py.File, "__init__", opens))
        patches.when_imported(
            "pyarrow.parquet", lambda parquet: patches.observe(parquet.ParquetFile, "__init__", opens)
        )
        patches.when_imported(
            "safetensors", lambda module: patches.replace(module, "safe_open", _watched_class(module.safe_open, reads))
        )

    def _handle(self, path: object, action: Callable[[str], None]) -> None:
        thread = _thread.get_ident()
        if thread in self.quiet or (isinstance(path, str) and is_installed(path)):
            return
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(path))
        if path in self._told or origin(path) != "user":
            return
        calling = file_of(caller())
        if origin(calling) == "reprotrack" or installed_name(calling).startswith(_BOOKKEEPERS):
            return
        self.quiet.add(thread)
        try:
            action(path)
        finally:
            self.quiet.discard(thread)

    def _on_open(self, path: object, _mode: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL):
            self._handle(path, self._write)
        elif flags & os.O_RDWR:
            self._handle(path, self._update)
        elif len(self.counted) < COUNTED_FILES or self._has_room(str(path)):
            self._handle(path, self.add)

    def _on_rename(self, source: object, target: object, *_: object) -> None:
        self._handle(source, self._settle)
        self._handle(target, self._write)

    def _on_remove(self, path: object, *_: object) -> None:
        self._handle(path, self._settle)

    def _on_database(self, path: object) -> None:
        if origin(file_of(caller())) == "user":
            self._handle(path, self._update)

    def _on_list(self, path: object) -> None:
        if len(self.listed) < LISTINGS and "importlib" not in file_of(direct_caller()):
            self._handle("." if path is None else path, self._list)

    def _list(self, path: str) -> None:
        if path not in self.listed and not installed_name(file_of(caller())).startswith("hydra/"):
            with os.scandir(path) as entries:
                self.listed[path] = [entry.name for _, entry in zip(range(LISTED_NAMES), entries, strict=False)]

    def _in_worker(self, path: str, *, written: bool) -> bool:
        if os.getpid() == self._pid:
            return False
        if len(self._told) < FILES:
            self._told.add(path)
            self.workers.append(path, written=written)
        return True

    def _settle(self, path: str) -> None:
        if path in self.read and os.getpid() == self._pid:
            self.read[path].settle()

    def _write(self, path: str) -> None:
        self._settle(path)
        if not self._in_worker(path, written=True) and len(self.written) < WRITTEN_FILES:
            self.written[path] = None

    def _update(self, path: str) -> None:
        if os.path.isfile(path) and os.path.getsize(path):
            self.add(path)
        self._write(path)

    def _read_tree(self, path: str) -> None:
        """A dataset may be a folder of parts."""
        if not os.path.isdir(path):
            return self.add(path)
        with os.scandir(path) as entries:
            names = [entry.name for _, entry in zip(range(LISTED_NAMES), entries, strict=False)]
        for name in sorted(names):
            if name != "lock.mdb":  # LMDB rewrites it on every opening
                self.add(os.path.join(path, name))

    def _has_room(self, path: str) -> bool:
        kind = os.path.splitext(path)[1]
        return len(self.read) - self._sources < FILES and self._kinds.get(kind, 0) < FILES_OF_A_KIND

    def add(self, path: str, *, source: bool = False) -> None:
        """Notes an input, unless the run made it itself."""
        if path in self.read:
            self.read[path].source |= source
            return
        if path in self.written or path in self.counted or path.endswith(".pyc"):
            return
        if self._in_worker(path, written=False):
            return
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return
            source = source or path.endswith(".py")
            if not (self._sources < SOURCES if source else self._has_room(path)):
                if len(self.counted) < COUNTED_FILES:
                    self.counted[path] = status.st_size
                return
            method = hash_method(status.st_size, self._spent["copy"], self._spent["whole"])
            self.read[path] = Snapshot(path, status, source=source, method=method)
        except OSError:  # the script's own attempt is about to fail in the same way
            return
        self._spent[method] += status.st_size
        if source:
            self._sources += 1
        else:
            kind = os.path.splitext(path)[1]
            self._kinds[kind] = self._kinds.get(kind, 0) + 1

    def add_quietly(self, path: str, *, source: bool = False) -> None:
        """For a file that we know of by other means than its opening."""
        thread = _thread.get_ident()
        was_quiet = thread in self.quiet
        self.quiet.add(thread)
        try:
            self.add(os.path.abspath(path), source=source)
        finally:
            if not was_quiet:
                self.quiet.discard(thread)

    def adopt(self) -> bool:
        """Whether this is a forked child that turned out to be a rank. It then keeps its own account."""
        if os.getpid() == self._pid:
            return False
        self._pid, self._told = os.getpid(), set()
        for snapshot in self.read.values():
            snapshot.forget_lock()
        self.add_from_workers()
        self.workers.close()
        self.workers = WorkerLog()
        return True

    def add_from_workers(self) -> None:
        for path, written in self.workers.drain():
            if written:
                self._write(path)
            else:
                self.add_quietly(path)


def _path_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[0] if args else next((kwargs[name] for name in _PATH_KEYWORDS if name in kwargs), None)


def _watched_class(original: type, listener: Callable[..., None]) -> type:
    """A stand-in for a native class that can be neither patched nor subclassed."""

    class Forward(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            notify(listener, args, kwargs)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Forward(original.__name__, (), {"__doc__": original.__doc__, "__module__": original.__module__})

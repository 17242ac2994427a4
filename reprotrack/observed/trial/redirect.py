"""Sends Python's file operations through an Overlay, where the kernel offers no overlay of its own."""

from __future__ import annotations

import _io
import _thread
import builtins
import io
import os
import posix
import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from reprotrack.observed.trial.listings import Listing
from reprotrack.observed.trial.overlay import Overlay

FORWARDS_CALLS = True  # see origins.py

OnImport = Callable[[str, Callable[[ModuleType], None]], None]

# Native code that opens a file by name: module, the function's path in it, the name's position, and the access.
_NATIVE = (
    ("torch.serialization", "_open_zipfile_writer", 0, "replace"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "replace"),
    ("safetensors", "serialize_file", 1, "replace"),
    ("safetensors.torch", "safe_open", 0, "read"),
    ("sqlite3", "connect", 0, "change"),
    ("sqlite3.dbapi2", "connect", 0, "change"),
)
# Function of `os`, its access, and whether it follows a link in the last place.
_ONE_PATH = {
    **dict.fromkeys(("stat", "access", "statvfs", "listxattr", "getxattr"), ("read", True)),
    **dict.fromkeys(("lstat", "readlink"), ("read", False)),
    **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"), ("change", True)),
    **dict.fromkeys(("mkdir", "mkfifo"), ("replace", False)),
    "chdir": ("read", True),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Patch:
    """An object and not a function, so that, like the built-in it replaces, it does not bind as a method."""

    def __init__(self, handler: Callable[..., Any], original: Callable[..., Any], inside: Any) -> None:
        self._handler, self._original, self._inside = handler, original, inside
        update_wrapper(self, original, updated=())

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if getattr(self._inside, "active", False):
            return self._original(*args, **options)
        return self._handler(self._original, *args, **options)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, folder: Any, name: Any, real: str) -> None:
        self.name, self._real = name, real
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._real, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._real).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._real)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._real) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._real) and (follow_symlinks or not self.is_symlink())


class Redirection:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._inside = _thread._local()  # the overlay's own calls go to the real file system

    def install(self, on_import: OnImport) -> None:
        import shutil  # noqa: F401  (the overlay needs it, and cannot import while its calls bypass the view)

        handlers: dict[str, Callable[..., Any]] = {
            **{name: partial(self._one_path, *how) for name, how in _ONE_PATH.items() if hasattr(os, name)},
            **dict.fromkeys(("remove", "unlink"), partial(self._delete, False)),
            **dict.fromkeys(("rename", "replace"), self._rename),
            "rmdir": partial(self._delete, True),
            "open": self._open_descriptor,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "symlink": self._symlink,
            "link": self._link,
            "getcwd": lambda original: self._overlay.outward(original()),
        }
        for name, handler in handlers.items():
            self._patch((os, posix), name, handler)
        self._patch((builtins, io, _io), "open", self._open)
        self._patch((io, _io), "open_code", partial(self._one_path, "read", True))
        self._patch((sys.modules.get("tokenize"), sys.modules.get("bz2")), "_builtin_open", self._open)
        for module, function, position, access in _NATIVE:
            on_import(module, partial(self._patch_native, function, position, access))
        sys.dont_write_bytecode = True
        sys.addaudithook(self._run_swapped_script)

    def _patch(self, owners: tuple[object, ...], name: str, handler: Callable[..., Any]) -> None:
        patches: dict[object, _Patch] = {}
        for owner in owners:
            if original := getattr(owner, name, None):
                patch = patches.setdefault(original, _Patch(handler, original, self._inside))
                setattr(owner, name, patch)
                for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                    if original in group:
                        group.add(patch)

    def _patch_native(self, function: str, position: int, access: str, module: ModuleType) -> None:
        holder, _, name = function.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        if (original := getattr(owner, name, None)) is None:
            return

        def redirected(*args: Any, **options: Any) -> Any:
            path = args[position] if len(args) > position else None
            if isinstance(path, str | os.PathLike) and path and not os.fspath(path).startswith((":memory:", "file:")):
                args = (*args[:position], self._real(path, access), *args[position + 1 :])
            return original(*args, **options)

        setattr(owner, name, redirected)

    def _ask(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        before, self._inside.active = getattr(self._inside, "active", False), True
        try:
            return method(*args, **options)
        finally:
            self._inside.active = before

    def _resolve(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> str:
        def resolve() -> str:
            if isinstance(path, int):
                return self._overlay.resolve(os.readlink(f"/proc/self/fd/{path}"))
            name = os.fsdecode(path)
            if not os.path.isabs(name):
                name = os.path.join(os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}"), name)
            return self._overlay.resolve(name, follow=follow)

        return self._ask(resolve)

    def _real(self, path: Any, access: str, dir_fd: int | None = None, follow: bool = True) -> Any:
        """What to hand to the system: `path` itself where that leads to the right file."""
        if isinstance(path, int) or not os.fspath(path):
            return path
        seen = self._resolve(path, dir_fd, follow)
        if access == "read":
            real = self._ask(self._overlay.locate, seen)
        else:
            real = self._ask(self._overlay.writable, seen, keep=access == "change")
        if real == seen and dir_fd is None and self._ask(os.path.abspath, path) == seen:
            return path
        return os.fsencode(real) if isinstance(path, bytes) else real

    def _one_path(self, access: str, follow: bool, original: Any, /, path: Any, *args: Any, **options: Any) -> Any:
        follow = follow and options.get("follow_symlinks", True)
        return original(self._real(path, access, options.get("dir_fd"), follow), *args, **options)

    def _open(self, original: Any, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if options.get("opener"):  # it calls os.open, with a name of its choice
            return original(file, mode, *args, **options)
        access = "replace" if "w" in mode or "x" in mode else "change" if "a" in mode or "+" in mode else "read"
        return original(self._announced(file, access, mode, 0), mode, *args, **options)

    def _open_descriptor(self, original: Any, /, path: Any, flags: int, *args: Any, **options: Any) -> int:
        access = "replace" if flags & (os.O_TRUNC | os.O_EXCL) else "change" if flags & _WRITING else "read"
        if options.get("dir_fd") is not None or flags & os.O_NOFOLLOW:
            real = self._real(path, access, options.get("dir_fd"), not flags & os.O_NOFOLLOW)
        else:
            real = self._announced(path, access, None, flags)
        return original(real, flags, *args, **options)

    def _announced(self, path: Any, access: str, mode: str | None, flags: int) -> Any:
        """The recorder learns of files from audit events, and must hear the name that the script used."""
        real = self._real(path, access)
        if real is not path:
            sys.audit("open", os.fspath(path), mode, flags or (os.O_RDONLY if access == "read" else os.O_WRONLY))
        return real

    def _delete(self, folder: bool, original: Any, /, path: Any, *, dir_fd: int | None = None) -> None:
        seen = self._resolve(path, dir_fd)
        if self._overlay.is_open(seen):
            original(seen)
        else:
            self._ask(self._overlay.delete, seen, folder=folder)

    def _rename(self, original: Any, /, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        self._ask(self._overlay.rename, self._resolve(src, src_dir_fd), self._resolve(dst, dst_dir_fd))

    def _symlink(self, original: Any, /, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        original(src, self._real(dst, "replace", options.get("dir_fd"), False), *args, **options)

    def _link(self, original: Any, /, src: Any, dst: Any, **options: Any) -> None:
        source = self._real(src, "change", options.get("src_dir_fd"))
        original(source, self._real(dst, "replace", options.get("dst_dir_fd"), False), **options)

    def _names(self, folder: Any) -> tuple[str, list[Any] | None]:
        seen = self._resolve(folder, follow=True)
        names = self._ask(self._overlay.names, seen)
        return seen, [os.fsencode(name) for name in names] if names and isinstance(folder, bytes) else names

    def _listdir(self, original: Any, /, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        names = self._names(path)[1]
        return original(self._real(path, "read")) if names is None else names

    def _scandir(self, original: Any, /, path: Any = None) -> Any:
        path = "." if path is None else path
        seen, names = self._names(path)
        if names is None and self._real(path, "read") is path:
            return original(path)
        names = self._ask(os.listdir, self._real(path, "read")) if names is None else names
        return Listing([_Entry(path, name, os.path.join(seen, os.fsdecode(name))) for name in names])

    def _run_swapped_script(self, event: str, args: tuple[Any, ...]) -> None:
        """The interpreter opens the main script in C. This event is the last moment before it does."""
        if event != "cpython.run_file" or self._ask(self._overlay.outward, real := self._real(args[0], "read")) == real:
            return
        main = sys.modules["__main__"]
        main.__file__ = args[0]
        with open(args[0], "rb") as file:
            code = compile(file.read(), args[0], "exec", dont_inherit=True)
        exec(code, vars(main))
        raise SystemExit(0)

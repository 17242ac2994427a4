"""A copy-on-write view of the file system, kept in an ordinary folder so that all of a trial's processes share it.

What is written to /a/b lands in LAYER/a/b. An empty file LAYER/a/.reprotrack-gone.b hides the real /a/b and all below
it. Nothing here writes outside LAYER. Methods take absolute paths as `resolve` gives them.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Sequence

FORWARDS_CALLS = True  # see origins.py

_GONE = ".reprotrack-gone."
_MOST_LINKS = 40


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    def __init__(self, layer: str, open_folders: Sequence[str] = ()) -> None:
        """Paths in `open_folders` are used as they are."""
        self.layer = layer
        self._open = tuple(folder.rstrip("/") + "/" for folder in open_folders)

    def is_open(self, path: str) -> bool:
        return (path + "/").startswith(self._open)

    def outward(self, path: str) -> str:
        """The name that the script knows a path in the layer by."""
        return path[len(self.layer) :] or "/" if (path + "/").startswith(self.layer + "/") else path

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """Like `os.path.realpath`, in the merged view. Without `follow`, a link in the last place is kept."""
        done, links = "", 0
        parts = [part for part in self.outward(path).split("/") if part not in ("", ".")]
        while parts:
            part = parts.pop(0)
            if part == "..":
                done = done.rpartition("/")[0]
                continue
            here = f"{done}/{part}"
            if here in ("/proc", "/dev") and ".." not in parts:
                return "/".join((here, *parts))  # their links lead to pipes and sockets, which have no path
            if (parts or follow) and links < _MOST_LINKS and os.path.islink(real := self.locate(here)):
                target = self.outward(os.readlink(real))
                parts[:0] = [piece for piece in target.split("/") if piece not in ("", ".")]
                done, links = "" if target.startswith("/") else done, links + 1
            else:
                done = here
        return done or "/"

    def locate(self, path: str) -> str:
        """Where to read. For a path that does not exist in the view, one that does not exist on disk."""
        upper = self.layer + path
        if self.is_open(path):
            return path
        if self._hidden(path):
            return upper
        if os.path.lexists(upper) and not (os.path.isdir(upper) and os.path.isdir(path)):
            return upper
        return path

    def writable(self, path: str, *, keep: bool) -> str:
        """Where to write. With `keep`, the file's present content is copied there first."""
        if self.is_open(path):
            return path
        now, upper = self.locate(path), self.layer + path
        if not os.path.isdir(self.locate(os.path.dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(os.path.dirname(upper), exist_ok=True)
        if now != upper and os.path.lexists(now):
            self._copy(path, upper, content=keep)
        return upper

    def names(self, folder: str) -> list[str] | None:
        """A folder's entries, the real ones in their own order. None if the trial has changed nothing in it."""
        upper = self.layer + folder
        if self.is_open(folder) or not os.path.isdir(upper):
            return None
        added = os.listdir(upper)
        real = os.listdir(folder) if self.locate(folder) == folder else []
        gone = {name[len(_GONE) :] for name in added if name.startswith(_GONE)}.difference(added)
        return [name for name in dict.fromkeys(real + added) if name not in gone and not name.startswith(_GONE)]

    def remove(self, path: str) -> None:
        """Of a file or a whole folder."""
        import shutil

        upper = self.layer + path
        if os.path.lexists(path) and not self._hidden(path):
            os.makedirs(os.path.dirname(upper), exist_ok=True)
            os.close(os.open(self._marker(path), os.O_CREAT | os.O_WRONLY))
        if os.path.isdir(upper) and not os.path.islink(upper):
            shutil.rmtree(upper)
        elif os.path.lexists(upper):
            os.unlink(upper)

    def delete(self, path: str, *, folder: bool) -> None:
        """With the errors of `os.unlink` and `os.rmdir`."""
        now = self.locate(path)
        if not os.path.lexists(now):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(os.lstat(now).st_mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self._entries(path):
            raise _error(errno.ENOTEMPTY, path)
        self.remove(path)

    def rename(self, source: str, target: str) -> None:
        now, before = self.locate(source), self.locate(target)
        if not os.path.lexists(now):
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        if os.path.lexists(before) and not self.is_open(target):
            self.delete(target, folder=stat.S_ISDIR(os.lstat(now).st_mode))
        place = self.writable(target, keep=False)
        if now != source or self.is_open(source):
            os.replace(now, place)
        else:
            self._copy_tree(source, place)
        if not self.is_open(source):
            self.remove(source)

    def place(self, target: str, source: str | None, link: bool) -> None:
        """Makes `target` a copy of `source`, or a link to it. None takes it away."""
        import shutil

        target = self.resolve(target, follow=False)
        if self.is_open(target):
            raise OSError(f"no overlay covers {target}")
        self.remove(target)
        if source is not None:
            os.makedirs(os.path.dirname(self.layer + target), exist_ok=True)
            (os.symlink if link else shutil.copy)(source, self.layer + target)

    def _marker(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{self.layer}{folder}/{_GONE}{name}"

    def _hidden(self, path: str) -> bool:
        end = 0
        while end < len(path) and os.path.isdir(self.layer + path[:end]):
            end = path.find("/", end + 1) % (len(path) + 1)
            if os.path.lexists(self._marker(path[:end])):
                return True
        return False

    def _entries(self, folder: str) -> list[str]:
        names = self.names(folder)
        return os.listdir(self.locate(folder)) if names is None else names

    def _copy(self, path: str, place: str, *, content: bool = True) -> None:
        import shutil

        now = self.locate(path)
        if os.path.islink(now):
            os.symlink(os.readlink(now), place)
        elif os.path.isdir(now):
            os.makedirs(place, exist_ok=True)
        elif content and os.path.isfile(now):
            shutil.copy2(now, place)
        else:
            os.close(os.open(place, os.O_CREAT | os.O_WRONLY, 0o666))

    def _copy_tree(self, path: str, place: str) -> None:
        self._copy(path, place)
        if os.path.isdir(place) and not os.path.islink(place):
            for name in self._entries(path):
                self._copy_tree(f"{path}/{name}", f"{place}/{name}")

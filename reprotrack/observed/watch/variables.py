"""The environment at the start of the process, and who reads which variable."""

from __future__ import annotations

import os
import sys

from reprotrack.observed.origins import direct_caller, file_of, origin

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from reprotrack.observed.watch.deferred import DeferredPatches


def _without_launcher(environment: dict[str, str]) -> dict[str, str]:
    """`reprotrack run` puts a folder of its own on PYTHONPATH."""
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    kept = [entry for entry in entries if origin(entry) != "reprotrack"]
    if not kept:
        del environment["PYTHONPATH"]
    elif kept != entries:
        environment["PYTHONPATH"] = os.pathsep.join(kept)
    return environment


def present_environment() -> dict[str, str]:
    raw = dict(getattr(os.environ, "_data", os.environ))  # one step, while other threads may set variables
    return _without_launcher({os.fsdecode(name): os.fsdecode(value) for name, value in raw.items()})


def _first_environment() -> dict[str, str]:
    """What the kernel was given, before the script set anything."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return present_environment()
    first = {name: value for name, equals, value in entries if name and equals}
    # setproctitle overwrites this memory.
    return _without_launcher(first) if "PATH" in first else present_environment()


def _never() -> bool:
    return False


class VariableWatcher:
    """Hooks the key conversions of os.environ. They return before the look-up, so a KeyError shows no frame of ours."""

    def __init__(self, patches: DeferredPatches, *, from_start: bool) -> None:
        self.at_start = present_environment() if from_start else _first_environment()
        self.readers: dict[str, str] = {}  # name: "script" or "library"
        self._copying: tuple[str, int] | None = None
        self._compiling = _never
        encode, decode = os.environ.encodekey, os.environ.decodekey

        def encodekey(name: Any) -> Any:
            if not self._compiling():
                self._on_key(name)
            return encode(name)

        def decodekey(name: Any) -> Any:
            if not self._compiling():
                self._copying = _place()
            return decode(name)

        patches.replace(os.environ, "encodekey", encodekey)
        patches.replace(os.environ, "decodekey", decodekey)
        patches.when_imported("torch", self._on_torch)

    def _on_torch(self, torch: Any) -> None:
        # torch.compile folds this call to True, and so never meets the frame inspection, which would break its graph.
        self._compiling = torch.compiler.is_dynamo_compiling

    def _on_key(self, name: object) -> None:
        if not isinstance(name, str) or self.readers.get(name) == "script":
            return
        frame = sys._getframe(1).f_back
        if frame is None or frame.f_code.co_name != "__getitem__":
            return
        place = _place()
        # dict(os.environ) looks every variable up, on the line that has just listed them. That is no use of any.
        if place != self._copying:
            whose = origin(place[0])
            if whose in ("user", "library"):
                self.readers[name] = "script" if whose == "user" else "library"


def _place() -> tuple[str, int]:
    frame = direct_caller("os", "collections.abc", "_collections_abc", "posixpath", "ntpath")
    return file_of(frame), frame.f_lineno if frame else 0

"""Knows the script's modules, also those that it never calls, and where in the user's code each comes from."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from reprotrack.facts.redact import redact_text
from reprotrack.observed.origins import origin, users_frame
from reprotrack.observed.patching import Patches
from reprotrack.observed.recorder.final_state import module_tree, own_name
from reprotrack.observed.recorder.module_names import ModuleNames, key_of
from reprotrack.observed.torch import compat
from reprotrack.observed.trial.probe.log import ModuleInfo

FORWARDS_CALLS = True  # see origins.py

_TEXT_LENGTH = 200


def line_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


class LivingModules:
    def __init__(self, torch: Any, patches: Patches) -> None:
        self._built: dict[int, tuple[weakref.ref[Any], str]] = {}  # by `key_of`: each with the line that built it
        self._held: list[Any] = []
        for method in ("__init__", "__setstate__"):  # a copy is made by the second
            patches.observe(torch.nn.Module, method, before=self._note)

    def _note(self, module: Any, /, *args: object, **kwargs: object) -> None:
        self._built[key_of(module)] = weakref.ref(module), line_of(users_frame())

    def _living(self) -> list[Any]:
        modules = [reference() for reference, _ in list(self._built.values())]
        return [module for module in modules if module is not None and compat.is_initialized(module)]

    def hold(self) -> None:
        """Keeps today's models until the end, since a script's `main` frees them before their state can be read."""
        self._held = self._living()

    def state(self, names: ModuleNames, *, called: bool) -> Iterator[tuple[str, Any]]:
        """The parameters and buffers of the modules that were called, or of those that were not."""
        living = self._living()
        inner = {key_of(child) for module in living for _, child in compat.child_modules(module)}
        for top in living:
            if key_of(top) in inner or compat.is_compilers_own(top):
                continue
            for path, module in module_tree(top, own_name(top)):
                if (key_of(module) in names.known) == called:
                    yield from ((f"{path}.{key}", tensor) for key, tensor in compat.own_state(module))

    def describe(self, names: ModuleNames) -> dict[str, ModuleInfo]:
        found: dict[str, ModuleInfo] = {}
        for module in self._living():
            named = names.known.get(key_of(module))
            if named is None or named.name in found:
                continue
            code = getattr(inspect.getattr_static(type(module), "forward"), "__code__", None)
            line = self._built[key_of(module)][1]
            if code and origin(code.co_filename) == "user":
                line = f"{code.co_filename}:{code.co_firstlineno}"
            text = redact_text(f"{type(module).__name__}({module.extra_repr()})")
            found[named.name] = ModuleInfo(text[:_TEXT_LENGTH], line)
        return found

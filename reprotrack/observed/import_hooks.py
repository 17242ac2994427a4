"""Runs callbacks once the user's code has imported a module. It never imports one itself."""

from __future__ import annotations

import sys

from reprotrack.errors import swallowed
from reprotrack.observed.patching import drop_own_frame

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, then gives the real one back."""

    def __init__(self, loader: Any, imported: Callable[[str], None]) -> None:
        self._loader = loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            drop_own_frame(error)
            raise
        self._imported(name)


class ImportHooks:
    """A finder that finds nothing itself: it asks the others, and puts a loader of its own into their answer.

    Each callback runs once, before the import statement returns, or at once if the module is loaded already. A
    callback's error goes to `failed`, and neither stops the other callbacks nor reaches the script.
    """

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed = failed
        self._waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def on_import(self, name: str, callback: Callable[[Any], object]) -> None:
        self._waiting.setdefault(name, []).append(callback)
        if sys.modules.get(name) is not None:
            self._imported(name)
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)  # other watchers, such as MLflow's, ask every finder again
        try:
            spec = self._ask_other_finders(name, path, target)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _ask_other_finders(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None

    def _imported(self, name: str) -> None:
        module = sys.modules.get(name)  # a module may put another object in its place
        if module is None:
            return
        for callback in self._waiting.pop(name, ()):
            try:
                callback(module)
            except Exception as error:
                swallowed(error)
                self._failed(error)

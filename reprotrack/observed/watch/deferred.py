"""Patches that wait until the script imports their library."""

from __future__ import annotations

from reprotrack.errors import swallowed
from reprotrack.observed.patching import MissingName, Patches

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from reprotrack.observed.patching import OnImport


class DeferredPatches(Patches):
    def __init__(self, on_import: OnImport) -> None:
        super().__init__()
        self._on_import = on_import

    def when_imported(self, name: str, install: Callable[[Any], None]) -> None:
        def guarded(module: Any) -> None:
            try:
                if self.active:
                    with self.all_or_nothing():
                        install(module)
            except (MissingName, AttributeError, TypeError) as error:
                swallowed(error)

        self._on_import(name, guarded)

"""Ends a trial that cannot be set up as it was ordered."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from reprotrack.errors import swallowed
from reprotrack.observed.messages import describe, say
from reprotrack.observed.origins import origin
from reprotrack.observed.patching import MissingName, Patches
from reprotrack.observed.trial.orders import write_refusal

if TYPE_CHECKING:
    from reprotrack.observed.patching import OnImport

FORWARDS_CALLS = True  # see origins.py

_EXIT_CODE = 2


class Guard:
    """Sees to it that one part of a trial, such as its shield, is set up whole, or that the script goes no further.

    A recording that meets an obstacle warns and lets the script run. A trial must not: without its shield it could
    overwrite the user's files, and without a knob or its seeds it would prove something false. Much of the set-up has
    to wait until the script imports a library, so a failure can come at any time, in any of the trial's processes.

    That process is ended on the spot, since the script could catch an exception. The reason is left in the trial's
    folder, and the launcher then discards the whole trial.
    """

    def __init__(self, failure: str, folder: str, on_import: OnImport) -> None:
        """`failure` begins the reason, as in "the shield could not be raised"."""
        self._failure = failure
        self._folder = folder
        self._on_import = on_import
        self.patches = Patches()

    def run(self, action: Callable[[], object]) -> None:
        try:
            with self.patches.all_or_nothing():
                action()
        except Exception as error:
            self._refuse(error)

    def on_import(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        def guarded(module: ModuleType) -> None:
            try:
                with self.patches.all_or_nothing():
                    callback(module)
            except Exception as error:
                if not _is_users_namesake(module):
                    self._refuse(error)
                swallowed(error)

        self._on_import(name, guarded)

    def _refuse(self, error: Exception) -> NoReturn:
        try:
            swallowed(error)
            problem = str(error) if isinstance(error, MissingName) else describe(error)
            reason = f"{self._failure}: {problem}"
            say(f"error: {reason}")
            write_refusal(self._folder, reason)
        finally:
            os._exit(_EXIT_CODE)


def _is_users_namesake(module: ModuleType) -> bool:
    """For a file of the user's such as wandb.py. The libraries themselves are packages, wherever they are installed."""
    file = getattr(module, "__file__", None)
    is_lone_file = not hasattr(module, "__path__") and "." not in module.__name__
    return is_lone_file and file is not None and origin(file) == "user"

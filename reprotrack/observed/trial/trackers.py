"""Keeps a trial's logging away from tracking servers. A store in local files is covered by the file shield."""

from __future__ import annotations

import os
import sys
from functools import partial

from reprotrack.observed.mlflow_compat import StoreBuilders, is_mlflow
from reprotrack.observed.patching import Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from reprotrack.observed.patching import OnImport

FORWARDS_CALLS = True  # see origins.py

# Set only once the tracker is imported, because until then the variable is one more fact that a script may read.
_OFFLINE_VARIABLES = {
    "wandb": ("WANDB_MODE", "disabled"),
    "comet_ml": ("COMET_START_ONLINE", "0"),
    "neptune": ("NEPTUNE_MODE", "debug"),
    "clearml": ("CLEARML_OFFLINE_MODE", "1"),
}


def install(on_import: OnImport, folder: str) -> None:
    """`folder` takes the store that stands in for an MLflow server.

    With an MLflow that cannot be diverted, the callback raises MissingName, and `on_import` must end the trial.
    """
    patches = Patches()  # never undone: a trial's process ends with the trial
    for module, (name, value) in _OFFLINE_VARIABLES.items():
        on_import(module, partial(_set_variable, name, value))
    on_import("wandb", partial(_disable_wandb, patches))
    on_import("mlflow", partial(_divert_mlflow, patches, folder))


def _set_variable(name: str, value: str, tracker: ModuleType) -> None:
    os.environ[name] = value


def _disable_wandb(patches: Patches, wandb: ModuleType) -> None:
    """A script's own `init(mode=...)` would win over the variable."""

    def init(original: Callable[..., object], /, *args: object, **options: object) -> object:
        options["mode"] = "disabled"
        return original(*args, **options)

    if "init" in vars(wandb):  # a user's own wandb.py may have none
        patches.intercept(wandb, "init", init)


def _divert_mlflow(patches: Patches, folder: str, mlflow: ModuleType) -> None:
    if not is_mlflow(mlflow):
        return
    builders = StoreBuilders()
    stand_in_uri = f"sqlite:///{folder}/mlflow.db"

    def choose_builder(original: Any, registry: object, /, store_uri: str) -> Any:
        arguments = builders.builder_arguments(registry, stand_in_uri, f"{folder}/mlflow")
        if arguments is None or not _is_remote(store_uri):
            return original(registry, store_uri)
        # These name things on the server, which the stand-in does not have.
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
            os.environ.pop(name, None)
        build = original(registry, stand_in_uri)
        return lambda **_: _StandInStore(_without_random_draws(build, **arguments))

    builders.intercept(patches, choose_builder)


def _is_remote(uri: str) -> bool:
    if uri.startswith(("sqlite:", "file:")):
        return False
    return "://" in uri or uri.startswith("databricks")


def _without_random_draws(function: Callable[..., object], /, *args: object, **options: object) -> object:
    random = sys.modules["random"]
    state = random.getstate()
    try:
        return function(*args, **options)
    finally:
        random.setstate(state)


class _StandInStore:
    """A local store names runs with Python's global generator, from which a server's client draws nothing.

    The script must see the same numbers as it did with the server, so each call puts the generator back.
    """

    def __init__(self, store: object) -> None:
        self._store = store

    def __getattr__(self, name: str) -> object:
        found = getattr(self._store, name)
        if callable(found):
            return partial(_without_random_draws, found)
        return found

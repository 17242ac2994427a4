"""Keeps a trial's logging away from tracking servers. A store in local files is covered by the file shield."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

FORWARDS_CALLS = True  # see origins.py

OnImport = Callable[[str, Callable[[ModuleType], None]], None]

# Set only once the tracker is imported, because until then the variable is one more fact that a script may read.
_OFFLINE = {
    "wandb": ("WANDB_MODE", "disabled"),
    "comet_ml": ("COMET_START_ONLINE", "0"),
    "neptune": ("NEPTUNE_MODE", "debug"),
    "clearml": ("CLEARML_OFFLINE_MODE", "1"),
}
_MLFLOW_REGISTRIES = {
    "mlflow.tracking._tracking_service.registry": "TrackingStoreRegistry",
    "mlflow.tracking._model_registry.registry": "ModelRegistryStoreRegistry",
}


def install(on_import: OnImport, folder: str) -> None:
    """`folder` takes the store that stands in for an MLflow server."""
    for module, (name, value) in _OFFLINE.items():
        on_import(module, partial(_set_variable, name, value))
    on_import("wandb", _disable_wandb)
    for module, registry in _MLFLOW_REGISTRIES.items():
        on_import(module, partial(_divert_mlflow, registry, folder))


def _set_variable(name: str, value: str, _: ModuleType) -> None:
    os.environ[name] = value


def _disable_wandb(wandb: Any) -> None:
    if original := getattr(wandb, "init", None):
        wandb.init = lambda *args, **options: original(*args, **{**options, "mode": "disabled"})


def _is_local(uri: str) -> bool:
    return uri.startswith(("sqlite:", "file:")) or not ("://" in uri or uri.startswith("databricks"))


def _divert_mlflow(registry_name: str, folder: str, module: ModuleType) -> None:
    registry = getattr(module, registry_name)
    original = registry.get_store_builder

    def get_store_builder(self: object, store_uri: str) -> Any:
        if _is_local(store_uri):
            return original(self, store_uri)
        uri = f"sqlite:///{folder}/mlflow.db"
        builder = original(self, uri)
        # These name things on the server, which the stand-in does not have.
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
            os.environ.pop(name, None)
        artifacts = {"artifact_uri": f"{folder}/mlflow"} if registry_name.startswith("Tracking") else {}
        return lambda **_: _StandIn(_undrawn(builder, store_uri=uri, **artifacts))

    registry.get_store_builder = get_store_builder


def _undrawn(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """A local store names runs with Python's global generator, from which a server's client draws nothing."""
    random = sys.modules["random"]
    state = random.getstate()
    try:
        return function(*args, **options)
    finally:
        random.setstate(state)


class _StandIn:
    def __init__(self, store: object) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        return partial(_undrawn, found) if callable(found) else found

"""Which state a script restores before its first step."""

from __future__ import annotations

from reprotrack.observed.origins import caller, file_of, installed_name
from reprotrack.observed.watch.deferred import DeferredPatches

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from reprotrack.observed.patching import OnImport

# These put back a state that they saved a moment ago: fork_rng, checkpointing, torch.compile, isolate_rng.
_ROUND_TRIPS = ("torch/", "lightning/fabric/utilities/seed", "lightning_fabric/utilities/seed")
_GENERATOR_SETTERS = (
    ("random", "setstate", "python"),
    ("numpy.random", "set_state", "numpy"),
    ("torch", "set_rng_state", "torch"),
    ("torch.random", "set_rng_state", "torch"),
    ("torch.cuda", "set_rng_state", "cuda"),
    ("torch.cuda", "set_rng_state_all", "cuda"),
    ("torch.cuda.random", "set_rng_state", "cuda"),
    ("torch.cuda.random", "set_rng_state_all", "cuda"),
)
_LOADERS = (
    ("torch.nn", "Module", "load_state_dict", "model"),
    ("torch.amp", "GradScaler", "load_state_dict", "scaler"),
    ("torchdata.stateful_dataloader", "StatefulDataLoader", "load_state_dict", "data"),
    ("accelerate.data_loader", "SkipBatchSampler", "__init__", "data"),
)


class RestoreWatcher:
    """Its hooks are removed after step 0."""

    def __init__(self, on_import: OnImport) -> None:
        self.states: dict[str, str] = {}
        self._schedulers: list[Any] = []
        self._patches = patches = DeferredPatches(on_import)
        for module, function, generator in _GENERATOR_SETTERS:
            patches.when_imported(module, self._watch_generator(function, generator))
        for module, owner, method, what in _LOADERS:
            patches.when_imported(module, self._watch_loader(owner, method, what))
        patches.when_imported("torch.optim.lr_scheduler", self._watch_schedulers)

    def _watch_generator(self, function: str, generator: str) -> Callable[[Any], None]:
        def restored(*_: Any, **__: Any) -> None:
            if not installed_name(file_of(caller())).startswith(_ROUND_TRIPS):
                self.states[f"generator.{generator}"] = "restored"

        return lambda module: self._patches.observe(module, function, after=restored)

    def _watch_loader(self, owner: str, method: str, what: str) -> Callable[[Any], None]:
        def restored(_: Any, target: Any, *__: Any, **___: Any) -> None:
            self.states[what if what == "scaler" else f"{what}.{type(target).__name__}"] = "restored"

        return lambda module: self._patches.observe(getattr(module, owner), method, after=restored)

    def _watch_schedulers(self, module: Any) -> None:
        def built(_: Any, scheduler: Any, *__: Any, **___: Any) -> None:
            if len(self._schedulers) < 64:
                self._schedulers.append(scheduler)

        for owner in (module.LRScheduler, module.ReduceLROnPlateau):
            self._patches.observe(owner, "__init__", after=built)

    def read_schedulers(self) -> None:
        """By their position, so that stepping one forward by hand counts as much as load_state_dict."""
        while self._schedulers:
            scheduler = self._schedulers.pop()
            moved = getattr(scheduler, "last_epoch", 0) > 0
            self.states.setdefault(f"scheduler.{type(scheduler).__name__}", "restored" if moved else "fresh")

    def close(self) -> None:
        self._patches.undo()
        self._schedulers.clear()

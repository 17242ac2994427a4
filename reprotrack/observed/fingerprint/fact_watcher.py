"""Watches the observed process, and says how it ran. Importing it loads nothing that a user's file could shadow."""

from __future__ import annotations

import _thread
import os
import sys

from reprotrack.observed.watch.deferred import DeferredPatches
from reprotrack.observed.watch.files import FileWatcher
from reprotrack.observed.watch.imports import ImportWatcher
from reprotrack.observed.watch.parsers import ParserWatcher
from reprotrack.observed.watch.restores import RestoreWatcher
from reprotrack.observed.watch.seeds import SeedWatcher
from reprotrack.observed.watch.variables import VariableWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from typing import Any

    from reprotrack.observed.fingerprint.collector import Fingerprint
    from reprotrack.observed.fingerprint.hydra_config import HydraJob
    from reprotrack.observed.patching import OnImport
    from reprotrack.observed.torch.settings import SettingsLog
    from reprotrack.schema.facts import Fact


class FactWatcher:
    """No method raises: what cannot be read becomes an unknown fact, with the reason."""

    def __init__(self, on_import: OnImport, *, from_start: bool) -> None:
        self.cwd = os.getcwd()
        self._patches = patches = DeferredPatches(on_import)
        self.variables = VariableWatcher(patches, from_start=from_start)
        self.files = FileWatcher(patches)
        self.imports = ImportWatcher(patches, self.files)
        self.parsers = ParserWatcher(patches)
        self.seeds = SeedWatcher(patches, from_start=from_start)
        self.restores = RestoreWatcher(on_import)
        self.settings: SettingsLog | None = None
        self.hydra: HydraJob | None = None
        self.hydra_files: dict[str, bool] = {}
        self.notes: dict[str, str] = {}
        self.failures: dict[str, str] = {}  # part: why it could not be read
        self._fingerprint: Fingerprint | None = None
        self._starting = True
        self._collecting = _thread.RLock()
        if from_start:
            patches.when_imported(
                "hydra.core.hydra_config",
                lambda module: patches.observe(module.HydraConfig, "set_config", self._on_hydra),
            )

    def attempt(self, part: str, action: Callable[[], Any]) -> Any:
        """Runs our own code, whose reads are not the script's. None if it fails."""
        thread = _thread.get_ident()
        nested = thread in self.files.quiet
        self.files.quiet.add(thread)
        try:
            return action()
        except Exception as error:
            self.failures[part] = f"{type(error).__name__}: {error}"
            return None
        finally:
            if not nested:
                self.files.quiet.discard(thread)

    def begin(self) -> None:
        """At the first tensor, in the script's thread."""
        if self.attempt("files", self.files.adopt):
            self._collecting = _thread.RLock()
        if self._fingerprint is None:
            self.attempt("seeds", self.seeds.poll)
            self.attempt("seeds", self.seeds.read_cuda)
            self.attempt("settings", self._start_settings)
            self.attempt("fingerprint", self._start_fingerprint)

    def _start_settings(self) -> None:
        if self.settings is None and "torch" in sys.modules:
            from reprotrack.observed.torch.settings import SettingsLog

            self.settings = SettingsLog(sys.modules["torch"])

    def _start_fingerprint(self) -> None:
        # All that `collect` needs is imported here: an import in its thread could hold a lock while the script forks.
        from reprotrack.observed.fingerprint.collector import Fingerprint

        self._fingerprint = Fingerprint(self)

    def observe(self, step: int) -> None:
        """Once a step, just before its tensors are computed."""
        try:
            if self._starting:
                self._observe_start(step)
            elif self.seeds.step != step:
                self.seeds.step = step
                self.seeds.poll()
            if self.settings is not None:
                self.settings.observe(step)
        except Exception as error:
            self.failures["settings"] = f"{type(error).__name__}: {error}"

    def _observe_start(self, step: int) -> None:
        if self.seeds.step < 0:
            self.seeds.poll()
            self.restores.read_schedulers()
            if "cuda" not in self.seeds.seeds:
                self.seeds.read_cuda()
        self.seeds.step = step
        self.seeds.poll()
        self._start_settings()
        if step > 0:
            self._starting = False
            self.restores.close()

    def observe_inner(self, step: int) -> None:
        if self.settings is not None:
            self.attempt("settings", self.settings.observe_inner)

    def note(self, fact_id: str, value: str) -> None:
        self.notes[fact_id] = value

    def set_hydra(self, config: Any, hydra_config: Any) -> None:
        def read() -> None:
            from reprotrack.observed.fingerprint.hydra_config import HydraJob

            self.hydra = job = HydraJob(config, hydra_config)
            self.hydra_files = job.files()
            for path in self.hydra_files:
                self.files.add(path)

        self.attempt("config", read)

    def _on_hydra(self, _: Any, cfg: Any) -> None:
        """An app that has no callback of ours. Of a sweep, the first job that computes is the one described."""
        if self._fingerprint is None:
            self.set_hydra(cfg, cfg.hydra)

    def collect(self, folder: Path) -> list[Fact]:
        """From any thread, as often as wanted."""
        with self._collecting:
            self.begin()
            return (self._fingerprint and self.attempt("fingerprint", lambda: self._collect(folder))) or []

    def _collect(self, folder: Path) -> list[Fact]:
        assert self._fingerprint is not None
        return self._fingerprint.collect(folder)

    def close(self) -> None:
        self.restores.close()
        self._patches.undo()
        self.files.workers.close()

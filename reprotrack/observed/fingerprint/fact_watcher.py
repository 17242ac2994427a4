"""Watches the observed process, and says how it ran. Importing it loads nothing that a user's file could shadow."""

from __future__ import annotations

import _thread

from reprotrack.observed.hydra_compat import JOB_CONFIG_MODULE, observe_job_configs
from reprotrack.observed.watch.watchers import Watchers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from typing import Any

    from reprotrack.observed.fingerprint.collector import FactCollector
    from reprotrack.observed.fingerprint.hydra_config import HydraJob
    from reprotrack.observed.patching import OnImport
    from reprotrack.schema.facts import Fact


class FactWatcher:
    """The recorder's one way to facts. It joins two halves that are loaded at different times.

    The watchers start before the script, and only take notes. The collector needs much of the standard library, so it
    is loaded at the first tensor, when the script has made its own imports.

    No method raises: what cannot be read becomes an unknown fact, with the reason.
    """

    def __init__(self, on_import: OnImport, *, from_start: bool) -> None:
        self._watchers = Watchers(on_import, from_start=from_start)
        self._collector: FactCollector | None = None
        self._hydra: HydraJob | None = None
        self._notes: dict[str, str] = {}
        self._collecting = _thread.RLock()
        if from_start:
            self._watchers.patches.when_imported(JOB_CONFIG_MODULE, "config", self._watch_hydra)

    def begin(self) -> None:
        """At the first tensor, in the script's thread."""
        if self._watchers.attempt("files", self._watchers.files.take_over_after_fork):
            self._collecting = _thread.RLock()  # the thread that may hold the old one is gone
        if self._collector is None:
            self._watchers.begin()
            self._collector = self._watchers.attempt("fingerprint", self._new_collector)

    def _new_collector(self) -> FactCollector:
        # All that `collect` needs is imported here: an import in its thread could hold a lock while the script forks.
        from reprotrack.observed.fingerprint.collector import FactCollector

        return FactCollector(self._watchers)

    def observe(self, step: int) -> None:
        """Once a step, just before its tensors are computed."""
        self._watchers.observe(step)

    def observe_inner(self) -> None:
        self._watchers.observe_inner()

    def note(self, fact_id: str, value: str) -> None:
        """A fact that the recorder saw for itself."""
        self._notes[fact_id] = value

    def written_files(self) -> list[str]:
        """The absolute paths that the script has written to, in order."""
        self._watchers.attempt("files", self._watchers.files.add_from_workers)
        return list(self._watchers.files.written)

    def set_hydra(self, config: Any, hydra_node: Any) -> None:
        """Before the job can change its config."""

        def read() -> None:
            from reprotrack.observed.fingerprint.hydra_config import HydraJob

            self._hydra = HydraJob(config, hydra_node)
            for path in self._hydra.files:  # the callback starts only after Hydra has read them
                self._watchers.files.add(path)

        self._watchers.attempt("config", read)

    def _watch_hydra(self, _module: object) -> None:
        def on_job(config: Any) -> None:
            if self._collector is None:  # of a sweep, the first job that computes is the one described
                self.set_hydra(config, config.hydra)

        observe_job_configs(self._watchers.patches, on_job)

    def collect(self, folder: Path) -> list[Fact]:
        """From any thread, as often as wanted. Copies of files are kept in the run's `folder`."""
        with self._collecting:
            self.begin()
            facts = self._watchers.attempt("fingerprint", lambda: self._collected_facts(folder)) or []
            return facts + (self._watchers.attempt("unread", self._unread_facts) or [])

    def _collected_facts(self, folder: Path) -> list[Fact]:
        if self._collector is None:
            return []
        return self._collector.collect(folder, self._hydra, dict(self._notes))

    def _unread_facts(self) -> list[Fact]:
        """Not the collector's job, since its own failure is one of them."""
        from reprotrack.facts.redact import redact_text
        from reprotrack.schema.facts import Fact

        failures = dict(self._watchers.failures).items()
        return [Fact(f"unread.{part}", "environment", None, redact_text(reason)) for part, reason in failures]

    def close(self) -> None:
        self._watchers.close()

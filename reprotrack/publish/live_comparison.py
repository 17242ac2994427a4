"""Compares a run with the baseline that it was started with. Two threads may ask, and the work is done once."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_text
from reprotrack.publish.push import no_baseline
from reprotrack.report.comparison import comparison_text
from reprotrack.results.comparison import Comparison
from reprotrack.schema.record import Record, open_record
from reprotrack.schema.run import RunInfo
from reprotrack.store.patience import Patience
from reprotrack.store.refs import resolve


class Judge:
    def __init__(self, folder: Path, info: RunInfo, warn: Callable[[str], None]) -> None:
        self.baseline: Record | None = None
        self._folder, self._info, self._warn = folder, info, warn
        self._lock = threading.RLock()  # never held while a store is asked
        self._record: Record | None = None
        self._comparison: Comparison | None = None
        self._problem: ReprotrackError | None = None

    def look_up(self, uri: str | None, patience: Patience | None = None) -> None:
        """Without `uri`, only on this machine."""
        if self.baseline or not self._info.baseline:
            return
        try:
            self.baseline = resolve(
                self._info.baseline,
                tell=self._warn,
                uri=uri,
                before=self._info,
                ask_store=uri is not None,
                patience=patience,
            )
            self._problem = None
        except ReprotrackError as error:
            if self._problem is None and self._record is None:  # after the end, `lines` is soon enough
                self._warn(f"warning: the baseline was not found: {error.message} Recording goes on. [no-baseline]")
            if uri or self._problem is None:
                self._problem = error

    def record(self) -> Record:
        """Call it once the run has ended. If it could not write its final status, it counts as killed."""
        with self._lock:
            if self._record is None:
                record = open_record(self._folder)
                if record.info.status == "running":
                    record = replace(record, info=replace(record.info, status="killed"))
                self._record = record
            return self._record

    def compare(self, uri: str | None, patience: Patience | None = None) -> Comparison | None:
        if not self._info.baseline:
            return None
        record = self.record()
        self.look_up(uri, patience)
        with self._lock:
            if self.baseline and self._comparison is None:
                try:
                    was_live = self.baseline.info.status == "running"
                    baseline = open_record(self.baseline.folder) if was_live else self.baseline
                    self._comparison = compare_records(baseline, record)
                except ReprotrackError as error:
                    self._problem = error
                except Exception as error:  # the upload must not be lost over it
                    self._problem = ReprotrackError(redact_text(f"{type(error).__name__}: {error}."), "unexpected")
            return self._comparison

    def lines(self) -> list[str]:
        """The verdict, or why there is none. Asks no store."""
        try:
            comparison = self.compare(None)
        except ReprotrackError as error:
            return [no_baseline(self._info.name, error)]
        if comparison is None:
            return [no_baseline(self._info.name, self._problem)] if self._problem else []
        baseline, candidate = comparison.baseline, comparison.candidate
        refs = self._info.baseline or "", candidate.name
        if baseline.name == candidate.name:
            refs = baseline.id[:8], candidate.id[:8]
        return comparison_text(comparison, refs=refs).splitlines()

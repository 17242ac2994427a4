"""Compares a run, once it has ended, with the baseline that it was started with."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError, swallowed
from reprotrack.facts.redact import redact_text
from reprotrack.report.comparison import comparison_text
from reprotrack.results.comparison import Comparison
from reprotrack.schema.record import Record, open_record
from reprotrack.schema.run import RunInfo
from reprotrack.store.refs import resolve
from reprotrack.store.wait_limit import WaitLimit


def not_compared_warning(name: str, problem: str) -> str:
    return f'warning: "{name}" is recorded but NOT COMPARED with its baseline: {problem} [no-baseline]'


def problem_text(error: Exception) -> str:
    """Any error as a sentence without secrets."""
    if isinstance(error, ReprotrackError):
        return error.message
    return redact_text(f"{type(error).__name__}: {error}.")


class BaselineCheck:
    """Shared by the uploader's two threads. Whichever asks first does the work, and the other gets the same answer.

    The lock is never held while a store is asked, so `verdict_lines` answers even while the other thread hangs. A
    failure to find the baseline or to compare is kept as a warning, because the upload must not be lost over it.
    """

    def __init__(self, folder: Path, info: RunInfo, warn: Callable[[str], None]) -> None:
        self.baseline: Record | None = None
        self._folder = folder
        self._info = info
        self._warn = warn
        self._lock = threading.Lock()
        self._ended_record: Record | None = None
        self._comparison: Comparison | None = None
        self._problem: str | None = None

    def find_baseline(self, uri: str | None, wait_limit: WaitLimit | None = None) -> None:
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
                wait_limit=wait_limit,
            )
            self._problem = None
        except ReprotrackError as error:
            swallowed(error)
            is_news = self._problem is None
            if is_news and self._ended_record is None:  # after the end, `verdict_lines` is soon enough
                self._warn(f"warning: the baseline was not found: {error.message} Recording goes on. [no-baseline]")
            if is_news or uri:  # what the store said tells more than a search of this machine alone
                self._problem = error.message

    def ended_record(self) -> Record:
        """Call it once the run has ended. If it could not write its final status, it counts as killed."""
        with self._lock:
            if self._ended_record is None:
                record = open_record(self._folder)
                if record.info.status == "running":
                    record = replace(record, info=replace(record.info, status="killed"))
                self._ended_record = record
            return self._ended_record

    def compare(self, uri: str | None, wait_limit: WaitLimit | None = None) -> Comparison | None:
        if not self._info.baseline:
            return None
        record = self.ended_record()
        self.find_baseline(uri, wait_limit)
        with self._lock:
            if self.baseline and self._comparison is None:
                try:
                    self._comparison = compare_records(_up_to_date(self.baseline), record)
                except Exception as error:
                    swallowed(error)
                    self._problem = problem_text(error)
            return self._comparison

    def verdict_lines(self) -> list[str]:
        """The verdict, or why there is none. Asks no store."""
        if not self._info.baseline:
            return []
        try:
            comparison = self.compare(None)
        except ReprotrackError as error:
            swallowed(error)
            return [not_compared_warning(self._info.name, error.message)]
        if comparison is None:
            return [not_compared_warning(self._info.name, self._problem or "it was not found.")]
        baseline, candidate = comparison.baseline, comparison.candidate
        refs = (self._info.baseline, candidate.name)
        if baseline.name == candidate.name:
            refs = (baseline.id[:8], candidate.id[:8])
        return comparison_text(comparison, refs=refs).splitlines()


def _up_to_date(baseline: Record) -> Record:
    """A baseline may still have been training when it was found."""
    if baseline.info.status == "running":
        return open_record(baseline.folder)
    return baseline

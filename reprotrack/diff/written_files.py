"""Compares the files that two runs wrote. Logs hold times, so a file decides the verdict only in two cases:

- The user has named it as a result.
- Both runs saved tensors into it, but last at different steps, so that no step holds both sets of values.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.pairing import match
from reprotrack.diff.steps import Step, StepReader
from reprotrack.results.comparison import Divergence, WrittenFile
from reprotrack.schema.record import Record
from reprotrack.schema.run import MANY_FILES
from reprotrack.schema.selection import Selection, names_file, names_result
from reprotrack.schema.sites import SAMPLED_FILE, SAVED_FILE, Site
from reprotrack.schema.trace import Entry

# Hydra and many scripts give each run a folder or a file name of its own.
_KEYS: tuple[Callable[[Site, int], Hashable], ...] = (
    lambda site, digest: site.name,
    lambda site, digest: site.name.partition("/")[2] or None,
    lambda site, digest: "/".join(site.name.split("/")[-2:]),
    lambda site, digest: (posixpath.basename(site.name), digest),
    lambda site, digest: posixpath.basename(site.name),
    lambda site, digest: (posixpath.splitext(site.name)[1], digest),
    lambda site, digest: posixpath.splitext(site.name)[1] or None,
)


class FilePair(NamedTuple):
    """One of the entries is None if the other run wrote no such file."""

    traces: TracePair
    order: int  # of the baseline's entry, in its step
    baseline: Entry | None
    candidate: Entry | None

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in (self.baseline, self.candidate) if entry]

    @property
    def equal(self) -> bool | None:
        """None where the digests cannot tell."""
        if not (self.baseline and self.candidate):
            return False
        kind = self.baseline.form.dtype
        if kind != self.candidate.form.dtype:
            return None
        if self.baseline.digest != self.candidate.digest:
            return False
        return None if kind == SAMPLED_FILE else True

    @property
    def is_ignored(self) -> bool:
        patterns = self.traces.selection.ignored
        return any(names_result(pattern, entry.site) for pattern in patterns for entry in self.entries)

    @property
    def is_result(self) -> bool:
        return not self.is_ignored and any(self.traces.counts(entry.site) for entry in self.entries)

    @property
    def diverges(self) -> bool:
        if not (self.baseline and self.candidate) or self.equal is not False or self.is_ignored:
            return False
        has_one_name = len({posixpath.basename(entry.site.name) for entry in self.entries}) == 1
        if self.baseline.form.dtype == SAVED_FILE and has_one_name:
            (saved_at,), (candidate_saved_at,) = self.baseline.form.shape, self.candidate.form.shape
            return self.is_result or saved_at != candidate_saved_at + self.traces.offset
        return self.is_result


def file_pairs(pairs: list[TracePair]) -> Iterator[FilePair]:
    for traces in pairs:
        if traces.ends_alike and not traces.mixed_formats:
            baseline, candidate = _files(traces.baseline), _files(traces.candidate)
            partners = _partners(baseline, candidate, traces.selection)
            for order, entry in baseline.items():
                yield FilePair(traces, order, entry, candidate.pop(partners[order]) if order in partners else None)
            yield from (FilePair(traces, 0, None, entry) for entry in candidate.values())


def _partners(baseline: dict[int, Entry], candidate: dict[int, Entry], selection: Selection) -> dict[int, int]:
    """A result is paired with another result, and never with a log that has its suffix."""
    partners: dict[int, int] = {}
    for is_result in (True, False):
        ours, theirs = (
            {
                order: (entry.site, entry.digest)
                for order, entry in files.items()
                if selection.counts(entry.site) == is_result
            }
            for files in (baseline, candidate)
        )
        partners |= match(ours, theirs, _KEYS)
    return partners


def _files(reader: StepReader) -> dict[int, Entry]:
    if not len(reader):
        return {}
    step: Step = reader[len(reader) - 1]
    return {index: step.entry(index) for index in np.flatnonzero(step.outline.in_phase("file")).tolist()}


def file_divergence(files: list[FilePair]) -> tuple[Divergence, TracePair] | None:
    for file in files:
        if file.diverges and file.baseline and file.candidate:
            at = file.traces.baseline[len(file.traces.baseline) - 1].locate(file.baseline)
            found = Divergence(
                **vars(at),
                baseline_form=file.baseline.form,
                candidate_form=file.candidate.form,
                order=file.order,
                baseline_digest=file.baseline.digest,
                candidate_digest=file.candidate.digest,
            )
            return found, file.traces
    return None


def differing_files(files: list[FilePair]) -> tuple[WrittenFile, ...]:
    """Those that both runs wrote come first."""
    differing = [file for file in files if file.equal is False and not file.is_ignored]
    differing.sort(key=lambda file: -len(file.entries))
    return tuple(WrittenFile(_name(file.baseline), _name(file.candidate), file.is_result) for file in differing)


def _name(entry: Entry | None) -> str | None:
    return entry.site.name if entry else None


def result_doubts(baseline: Record, candidate: Record, files: list[FilePair]) -> Iterator[str]:
    """Why the files that the user has named may differ although none was seen to."""
    patterns = (baseline.selection or candidate.selection).results
    if not patterns:
        return
    if baseline.info.format == 1:
        yield "a record of format 1 holds no written files, so the results cannot be checked"
    results = [file for file in files if file.is_result]
    for file in results:
        name = file.entries[0].site.name
        if len(file.entries) == 1:
            yield f"only the {'baseline' if file.baseline else 'candidate'} wrote the result {name}"
        elif file.equal is None:
            yield f"the result {name} was not hashed whole, or not in the same way in both runs"
    for pattern in patterns:
        if not any(names_file(pattern, entry.site.name) for file in files for entry in file.entries):
            yield f'no file that the runs were seen to write matches "{pattern}"'
    yield from (note.text for note in (*baseline.notes, *candidate.notes) if note.slug == MANY_FILES)

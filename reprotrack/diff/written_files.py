"""Compares the files that two runs wrote. Logs hold times, so a file decides the verdict only in two cases:

- The user has named it as a result.
- Both runs left it under one name, and the tensors that were saved into it differ.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.pairing import match
from reprotrack.diff.steps import StepReader
from reprotrack.numerics.digest import joint_digest
from reprotrack.results.comparison import Divergence, WrittenFile
from reprotrack.schema.record import Record
from reprotrack.schema.run import MANY_FILES
from reprotrack.schema.selection import Selection, names_file, names_result
from reprotrack.schema.sites import SAMPLED_FILE, SAVED_VALUES, Site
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


class LeftFile(NamedTuple):
    """A file that one run wrote and left."""

    content: Entry
    values: Entry | None  # if it is known which save it holds
    order: int  # of `content`, in its step; `values` comes next

    @property
    def name(self) -> str:
        return self.content.site.name


class FilePair(NamedTuple):
    """One of the files is None if the other run wrote no such file."""

    traces: TracePair
    baseline: LeftFile | None
    candidate: LeftFile | None

    @property
    def files(self) -> list[LeftFile]:
        return [file for file in (self.baseline, self.candidate) if file]

    @property
    def has_one_name(self) -> bool:
        return len({posixpath.basename(file.name) for file in self.files}) == 1

    @property
    def equal(self) -> bool | None:
        """Of their bytes. None where the digests cannot tell."""
        if not (self.baseline and self.candidate):
            return False
        ours, theirs = self.baseline.content, self.candidate.content
        if ours.form.dtype != theirs.form.dtype:
            return None if ours.form.shape == theirs.form.shape else False
        if ours.digest != theirs.digest:  # torch writes a file's name into it
            return None if self.equal_values and not self.has_one_name else False
        return None if ours.form.dtype == SAMPLED_FILE else True

    @property
    def equal_values(self) -> bool | None:
        """Of what was saved into them. None unless that is known of both."""
        if not (self.baseline and self.baseline.values and self.candidate and self.candidate.values):
            return None
        ours, theirs = self.baseline.values, self.candidate.values
        if ours.digest == theirs.digest:
            return True
        # The digest also covers values that the user leaves out. Saves of one step were compared value by value.
        in_one_step = ours.form.shape[0] == theirs.form.shape[0] + self.traces.offset
        return in_one_step and self.traces.ignores_a_saved_value

    @property
    def holds_compared_values(self) -> bool:
        """Whether both hold just what one step saved into them, and that was paired value by value."""
        ours, theirs = self.baseline, self.candidate
        if not (ours and ours.values and theirs and theirs.values):
            return False
        number = ours.values.form.numel
        if number != theirs.values.form.numel + self.traces.offset or number not in self.traces.shared_steps:
            return False
        step = self.traces.step(number)
        saved = [step.entries(pair) for pair in step.in_phase("saved").tolist()]
        saved = [
            entries for entries in saved if (entries[0].site.file, entries[1].site.file) == (ours.name, theirs.name)
        ]
        joint = [joint_digest([entries[side].digest for entries in saved]) for side in (0, 1)]
        return joint == [ours.values.digest, theirs.values.digest]

    @property
    def is_ignored(self) -> bool:
        patterns = self.traces.selection.ignored
        return any(names_result(pattern, file.content.site) for pattern in patterns for file in self.files)

    @property
    def is_result(self) -> bool:
        return not self.is_ignored and any(self.traces.counts(file.content.site) for file in self.files)


def file_pairs(pairs: list[TracePair]) -> Iterator[FilePair]:
    for traces in pairs:
        if traces.ends_alike and not traces.mixed_formats:
            baseline, candidate = _left_files(traces.baseline), _left_files(traces.candidate)
            partners = _partners(baseline, candidate, traces.selection)
            for order, file in baseline.items():
                yield FilePair(traces, file, candidate.pop(partners[order]) if order in partners else None)
            yield from (FilePair(traces, None, file) for file in candidate.values())


def _partners(baseline: dict[int, LeftFile], candidate: dict[int, LeftFile], selection: Selection) -> dict[int, int]:
    """A result is paired with another result, and never with a log that has its suffix."""

    def keyed(files: dict[int, LeftFile], *, results: bool) -> dict[int, tuple[Site, int]]:
        chosen = {order: file for order, file in files.items() if selection.counts(file.content.site) == results}
        return {order: (file.content.site, (file.values or file.content).digest) for order, file in chosen.items()}

    partners = match(keyed(baseline, results=True), keyed(candidate, results=True), _KEYS)
    return partners | match(keyed(baseline, results=False), keyed(candidate, results=False), _KEYS)


def _left_files(reader: StepReader) -> dict[int, LeftFile]:
    if not len(reader):
        return {}
    step = reader[len(reader) - 1]
    entries = {order: step.entry(order) for order in np.flatnonzero(step.outline.in_phase("file")).tolist()}
    values = {entry.site.name: entry for entry in entries.values() if entry.site.path == SAVED_VALUES}
    contents = {order: entry for order, entry in entries.items() if entry.site.path != SAVED_VALUES}
    return {order: LeftFile(entry, values.get(entry.site.name), order) for order, entry in contents.items()}


def file_divergence(files: list[FilePair]) -> tuple[Divergence, TracePair] | None:
    for pair in files:
        ours, theirs = pair.baseline, pair.candidate
        if not (ours and theirs) or pair.is_ignored:
            continue
        if ours.values and theirs.values and pair.has_one_name and not pair.equal_values:
            return _divergence(pair.traces, ours.order + 1, ours.values, theirs.values), pair.traces
        if pair.is_result and pair.equal is False:
            return _divergence(pair.traces, ours.order, ours.content, theirs.content), pair.traces
    return None


def _divergence(traces: TracePair, order: int, baseline: Entry, candidate: Entry) -> Divergence:
    return Divergence(
        **vars(traces.baseline[len(traces.baseline) - 1].locate(baseline)),
        baseline_form=baseline.form,
        candidate_form=candidate.form,
        order=order,
        baseline_digest=baseline.digest,
        candidate_digest=candidate.digest,
    )


def saved_file_doubts(files: list[FilePair]) -> Iterator[str]:
    """One more checkpoint in one run is no difference. Where each has its own, they may be each run's best."""
    unmatched = [pair for pair in files if not pair.equal_values and not pair.is_ignored and not pair.equal]
    ours = [pair.baseline.name for pair in unmatched if pair.baseline and pair.baseline.values]
    theirs = [pair.candidate.name for pair in unmatched if pair.candidate and pair.candidate.values]
    if ours and theirs:
        yield f"each run left saved values that the other lacks: {ours[0]} and {theirs[0]} (--ignore leaves them out)"


def differing_files(files: list[FilePair]) -> tuple[WrittenFile, ...]:
    """Those that both runs wrote come first."""
    differing = [file for file in files if file.equal is False and not file.is_ignored]
    differing.sort(key=lambda file: -len(file.files))
    return tuple(WrittenFile(_name(file.baseline), _name(file.candidate), file.is_result) for file in differing)


def _name(file: LeftFile | None) -> str | None:
    return file.name if file else None


def result_doubts(baseline: Record, candidate: Record, files: list[FilePair]) -> Iterator[str]:
    """Why the files that the user has named may differ although none was seen to."""
    patterns = (baseline.selection or candidate.selection).results
    if not patterns:
        return
    if baseline.info.format == 1:
        yield "a record of format 1 holds no written files, so the results cannot be checked"
    results = [file for file in files if file.is_result]
    for file in results:
        name = file.files[0].name
        if len(file.files) == 1:
            yield f"only the {'baseline' if file.baseline else 'candidate'} wrote the result {name}"
        elif file.equal is None:
            yield f"the result {name} cannot be compared by its bytes: it was only sampled, or holds its own name"
    for pattern in patterns:
        matching = [pair for pair in files if any(names_file(pattern, file.name) for file in pair.files)]
        if not matching:
            yield f'no file that the runs were seen to write matches "{pattern}"'
        elif not any(pair.is_result for pair in matching):
            yield f'every file that matches "{pattern}" is also ignored'
    yield from (note.text for note in (*baseline.notes, *candidate.notes) if note.slug == MANY_FILES)

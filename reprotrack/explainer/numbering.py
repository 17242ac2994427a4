"""Counts the steps of every run and trial as `compare` does: as the baseline's, also after a restart."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

from reprotrack.diff.align import trace_pairs
from reprotrack.diff.divergence import scan
from reprotrack.diff.resume import first_weights, restart_step
from reprotrack.results.comparison import Divergence, Location
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Entry

EntryName = tuple[object, ...]  # names the same digest of a step in any run


class Numbering:
    """A record's own step 0 is the baseline's step `start_of(record)`.

    Where the candidate restarted from one of the baseline's checkpoints, a trial may do so too, or may begin afresh
    because the option that resumes was set back. Only its record tells which, by the weights that it began with.
    """

    def __init__(self, baseline: Record, candidate: Record, restart: int = 0) -> None:
        """`restart` is the step at which the candidate began."""
        self.restart = restart
        self._baseline = baseline
        self._candidate = candidate
        self._starts = WeakKeyDictionary({baseline: 0, candidate: restart})

    def start_of(self, record: Record | None) -> int:
        """A trial without a record is taken to have begun as the candidate did."""
        if record is None or not self.restart:
            return self.restart
        if record not in self._starts:
            self._starts[record] = self._find_start(record)
        return self._starts[record]

    def _find_start(self, trial: Record) -> int:
        weights = first_weights(trial)
        if not weights or weights == first_weights(self._candidate):
            return self.restart
        return restart_step(self._baseline, trial) or 0

    def end_of(self, record: Record) -> int:
        """The step after the last that it has."""
        return self.start_of(record) + record.steps

    def entries(self, record: Record, key: str, step: int) -> Iterator[Entry]:
        return record.traces[key].entries(step - self.start_of(record))

    def divergence(self, first: Record, second: Record | None, *, up_to_step: int | None = None) -> Divergence | None:
        """With `first` in the baseline's role. None does not mean that both runs got that far."""
        if second is None:
            return None
        start, lead = self.start_of(first), self.start_of(second) - self.start_of(first)
        if lead < 0:
            found = self.divergence(second, first, up_to_step=up_to_step)
            return self._from_other_side(found, first) if found else None
        stop = None if up_to_step is None else up_to_step - start + 1
        found = scan(trace_pairs(first, second, lead), stop=stop).first
        return replace(found, step=found.step + start) if found else None

    def parts_from(self, reference: Record) -> Callable[[Record], bool] | None:
        """Tells when a running trial can be stopped. Ranks would not all stop at the same step, so they run on."""
        if len(reference.traces) > 1:
            return None
        return lambda trial: self.divergence(reference, trial) is not None

    def _from_other_side(self, at: Divergence, record: Record) -> Divergence:
        names = [name_of(entry) for entry in self.entries(record, at.trace, at.step)]
        return replace(
            at,
            order=names.index(name_at(at)) if name_at(at) in names else 0,
            baseline_digest=at.candidate_digest,
            candidate_digest=at.baseline_digest,
            baseline_form=at.candidate_form,
            candidate_form=at.baseline_form,
        )


def name_of(entry: Entry) -> EntryName:
    return (*entry.site.identity, entry.call)


def name_at(at: Location) -> EntryName:
    return at.phase, at.site, at.path, at.no_grad, at.call

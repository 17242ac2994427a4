"""A trace's steps as arrays, so that millions of digests are compared without a Python loop."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np

from reprotrack.schema.sites import CONTEXT_PHASES, JUDGED_PHASES, Form, Site
from reprotrack.schema.trace import Entry, Trace

_PHASES = {phase: number for number, phase in enumerate(JUDGED_PHASES + CONTEXT_PHASES)}
_SLOT = np.dtype([("identity", "i4"), ("phase", "i1"), ("no_grad", "?"), ("detail", "?"), ("replicated", "?")])

# Gives each Site.identity a number. Readers whose steps are to be aligned share one.
Identities = dict[tuple[str, str, str, bool], int]


class Outline:
    """The sites of a step, without their digests. Most steps of a run share one."""

    def __init__(self, trace: Trace, layouts: tuple[int, ...], parts: list[np.ndarray]) -> None:
        self._trace, self._layouts = trace, layouts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.slots = np.concatenate(parts) if parts else np.zeros(0, _SLOT)
        self.identities: np.ndarray = self.slots["identity"]
        self.judged: np.ndarray = self.slots["phase"] < len(JUDGED_PHASES)

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def calls(self) -> np.ndarray:
        """How often each entry's site was seen earlier in the step."""
        order = np.argsort(self.identities, kind="stable")
        ordered = self.identities[order]
        calls = np.empty(len(order), np.int32)
        calls[order] = np.arange(len(order)) - ordered.searchsorted(ordered)
        return calls

    def in_phase(self, *phases: str) -> np.ndarray:
        wanted = np.zeros(len(_PHASES), bool)
        wanted[[_PHASES[phase] for phase in phases]] = True
        return wanted[self.slots["phase"]]

    def at(self, index: int) -> tuple[Site, Form]:
        block = int(self._starts.searchsorted(index, side="right")) - 1
        return self._trace.layout(self._layouts[block])[index - self._starts[block]]


class Step:
    def __init__(self, trace: Trace, number: int, outline: Outline) -> None:
        self.trace, self.number, self.outline = trace, number, outline
        self.digests, self._position = self.trace.digests(number)

    def entry(self, index: int) -> Entry:
        site, form = self.outline.at(index)
        return Entry(site, int(self.outline.calls[index]), form, int(self.digests[index]), self._position + int(index))

    def entries(self, indices: Iterable[int]) -> list[Entry]:
        return [self.entry(index) for index in indices]

    def latest(self, *phases: str) -> dict[tuple[str, str], int]:
        """The last digest of each (name, path) in these phases."""
        indices = np.flatnonzero(self.outline.in_phase(*phases))[::-1]
        _, firsts = np.unique(self.outline.identities[indices], return_index=True)
        return {self.outline.at(index)[0][1:3]: int(self.digests[index]) for index in np.sort(indices[firsts])}


class StepReader:
    def __init__(self, trace: Trace, identities: Identities | None = None) -> None:
        self.trace = trace
        self._identities = {} if identities is None else identities
        self._part = lru_cache(maxsize=256)(self._read_part)
        self._outline = lru_cache(maxsize=8)(self._read_outline)

    def __len__(self) -> int:
        return len(self.trace.steps)

    def __getitem__(self, number: int) -> Step:
        return Step(self.trace, number, self._outline(self.trace.layouts(number)))

    def _read_outline(self, layouts: tuple[int, ...]) -> Outline:
        return Outline(self.trace, layouts, [self._part(layout) for layout in layouts])

    def _read_part(self, layout: int) -> np.ndarray:
        known = self._identities
        return np.array(
            [
                (known.setdefault(site[:4], len(known)), _PHASES[site.phase], *site[3:])
                for site, _ in self.trace.layout(layout)
            ],
            _SLOT,
        )

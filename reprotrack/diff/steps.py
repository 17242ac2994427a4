"""A trace's steps as arrays, so that millions of digests are compared without a Python loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache
from itertools import starmap

import numpy as np

from reprotrack.diff.sketch_sums import StepSums
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.results.comparison import Location
from reprotrack.schema.sites import JUDGED_PHASES, PHASES, Form, Identity, Site
from reprotrack.schema.sketch_block import LOSS_DTYPES, is_single_loss, is_sketched
from reprotrack.schema.trace import Entry, Trace

_PHASE_NUMBERS = {phase: number for number, phase in enumerate(PHASES)}
_MAX_ELEMENTS = 1 << 62  # only a forged shape has more, and its sample's indices would overflow
_SLOT = np.dtype(
    [
        *[("identity", "i4"), ("phase", "i1"), ("judged", "?"), ("no_grad", "?"), ("detail", "?"), ("replicated", "?")],
        *[("single_loss", "?"), ("sketched", "?")],
        ("scalar_output", "?"),  # such as a loss that a module returns
        ("measurable", "?"),  # its values are numbers
        ("form", "i8"),  # a hash of it
        ("shape", "i8"),  # a hash of it, and of whether the values are complex
        ("rounding", "f4"),  # of the dtype
    ]
)

IdentityNumbers = dict[Identity, int]
DigestsByName = dict[tuple[str, str], int]  # by a site's name and path


class Outline:
    """The sites of a step, without their digests. Each array has an item for each entry of the step, in order."""

    def __init__(self, trace: Trace, layouts: tuple[int, ...], rows: list[np.ndarray]) -> None:
        """`rows` holds the slots of each of these layouts."""
        self._trace = trace
        self._layouts = layouts
        self._row_starts = np.cumsum([0, *map(len, rows)])
        self.slots = np.concatenate(rows)
        self.identities: np.ndarray = self.slots["identity"]
        self.hashed: np.ndarray = self.in_phase(*JUDGED_PHASES)  # what goes into the step's hash
        self.judged: np.ndarray = self.slots["judged"]  # those of them that count in this comparison

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def calls(self) -> np.ndarray:
        """How often each entry's site was seen earlier in the step."""
        # A stable sort puts each site's calls side by side, in order. The call is the distance from the first of them.
        order = np.argsort(self.identities, kind="stable")
        ordered = self.identities[order]
        calls = np.empty(len(order), np.int32)
        calls[order] = np.arange(len(order)) - ordered.searchsorted(ordered)
        return calls

    @cached_property
    def kind(self) -> Hashable:
        """Equal for outlines that differ only in their tensors' shapes and their sites' names.

        Shapes vary with the batch size. Names vary where a module is built anew in each step.
        """
        slots = self.slots.copy()
        slots["identity"] = slots["form"] = slots["shape"] = 0
        return self._row_starts.tobytes(), slots.tobytes()

    @cached_property
    def names(self) -> Hashable:
        """Equal for outlines with the same identities, in the same order."""
        return self.identities.tobytes()

    def in_phase(self, *phases: str) -> np.ndarray:
        """Whether each entry is in one of these phases."""
        wanted = np.zeros(len(PHASES), bool)
        wanted[[_PHASE_NUMBERS[phase] for phase in phases]] = True
        return wanted[self.slots["phase"]]

    def at(self, index: int) -> tuple[Site, Form]:
        row = int(self._row_starts.searchsorted(index, side="right")) - 1
        return self._trace.layout(self._layouts[row])[index - self._row_starts[row]]

    def site(self, index: int) -> Site:
        return self.at(index)[0]


class Steps:
    """Steps of one trace that have outlines of one kind."""

    def __init__(self, trace: Trace, numbers: np.ndarray, outlines: list[Outline]) -> None:
        self.trace = trace
        self.numbers = numbers
        self.outlines = outlines
        self.outline = outlines[0]  # it stands for all, except in its identities, forms and shapes
        self.digests, self.first_positions = trace.digests_of(numbers)  # the digests are [step, entry]

    @cached_property
    def slots(self) -> np.ndarray:
        """As [step, entry]."""
        joined = b"".join(outline.slots.tobytes() for outline in self.outlines)
        return np.frombuffer(joined, _SLOT).reshape(self.digests.shape)

    @cached_property
    def sums(self) -> StepSums:
        return StepSums(self.trace, self.numbers)


class Step:
    """One step of one trace: an outline, and a digest for each of its entries."""

    def __init__(self, trace: Trace, number: int, outline: Outline) -> None:
        self.trace = trace
        self.number = number
        self.outline = outline
        self.alone = Steps(trace, np.array([number]), [outline])
        self.digests: np.ndarray = self.alone.digests[0]
        self.first_position = int(self.alone.first_positions[0])

    def has_flag(self, flag: int) -> bool:
        return bool(self.trace.steps["flags"][self.number] & flag)

    def entry(self, index: int) -> Entry:
        site, form = self.outline.at(index)
        call = int(self.outline.calls[index])
        return Entry(site, call, form, int(self.digests[index]), self.first_position + int(index))

    def locate(self, entry: Entry) -> Location:
        """Where this entry's site is, if it is placed in this step."""
        site = entry.site
        return Location(
            self.trace.key, self.number, site.phase, site.name, site.path, entry.call, site.no_grad, site.file
        )

    def latest(self, phase: str) -> DigestsByName:
        """The last digest of each site in a phase."""
        backwards = np.flatnonzero(self.outline.in_phase(phase))[::-1]
        _, last_calls = np.unique(self.outline.identities[backwards], return_index=True)
        digests = {}
        for index in np.sort(backwards[last_calls]):
            site = self.outline.site(index)
            digests[site.name, site.path] = int(self.digests[index])
        return digests


class StepReader:
    """Opens a trace's steps by number: `reader[3]`.

    Most steps of a run see the same sites, and only their digests change. So the sites are turned into an Outline
    once, and opening a further step costs little more than reading its digests. Steps with the same layouts get the
    very same Outline while it is cached, so callers can cache their own work by it.

    An outline holds numbers in place of the sites' identities. Outlines of two traces can be set against each other
    only if their readers were given the same `numbers`.
    """

    def __init__(
        self, trace: Trace, numbers: IdentityNumbers | None = None, counts: Callable[[Site], bool] | None = None
    ) -> None:
        """`counts` can take sites out of the judged ones."""
        self.trace = trace
        self._counts = counts
        self._numbers = {} if numbers is None else numbers
        self._slot = lru_cache(maxsize=1 << 14)(self._read_slot)
        self._slots = lru_cache(maxsize=256)(self._read_slots)
        self._outline = lru_cache(maxsize=8)(self._read_outline)

    def __len__(self) -> int:
        return len(self.trace.steps)

    def __getitem__(self, number: int) -> Step:
        return Step(self.trace, number, self.outline(number))

    def outline(self, number: int) -> Outline:
        return self._outline(self.trace.layouts(number))

    def _read_outline(self, layouts: tuple[int, ...]) -> Outline:
        return Outline(self.trace, layouts, [self._slots(layout) for layout in layouts])

    def _read_slots(self, layout: int) -> np.ndarray:
        return np.array(list(starmap(self._slot, self.trace.layout(layout))), _SLOT)

    def _read_slot(self, site: Site, form: Form) -> tuple[object, ...]:
        number = self._numbers.setdefault(site.identity, len(self._numbers))
        judged = site.judged and (self._counts is None or self._counts(site))
        flags = judged, site.no_grad, site.detail, site.replicated, is_single_loss(site, form), is_sketched(site, form)
        dtype = DTYPES.get(form.dtype, DTYPES["uint8"])
        measurable = form.dtype in DTYPES and form.numel < _MAX_ELEMENTS
        shape = hash((form.shape, dtype.components))
        is_scalar = site.phase == "forward" and not form.shape and form.dtype in LOSS_DTYPES
        return number, _PHASE_NUMBERS[site.phase], *flags, is_scalar, measurable, hash(form), shape, dtype.rounding

"""What the two records show at and around their first divergence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.context import Rate, differing_generators, differing_options, differing_rate
from reprotrack.diff.measure import kept_values
from reprotrack.diff.pairing import StepPair
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import to_float64
from reprotrack.results.comparison import Divergence, Gap
from reprotrack.schema.record import Record
from reprotrack.schema.sites import MAIN_MODEL, RESULT_PHASES

# torch splits a sum among threads only past 32,768 elements. This leaves room for tensors that no site shows.
_SPLIT_ELEMENTS = 4_096
_SEARCHED_SITES = 2_000  # before the first divergence, for a tensor that large


class Symptom(Enum):
    """Something that the records show. A comparison has several."""

    ANY = auto()  # always present

    # Where the first difference is
    INIT = auto()
    INPUT = auto()
    LATER_INPUT = auto()  # also: not the step's first input, so it may have been computed by code that no site shows
    OUTPUT = auto()
    LOSS = auto()
    GRADIENT = auto()
    BUFFER = auto()
    WATCHED = auto()
    RATE = auto()  # in the optimizer's step, at other learning rates
    UPDATE = auto()  # in the optimizer's step, and the learning rates are not all that differs
    UNSEEN_GRADIENT = auto()  # also: the optimizer's options are equal, and the gradients were not recorded
    LATE = auto()  # after two or more equal steps

    # What the difference is like
    DTYPE = auto()
    SHAPE = auto()
    ROUNDING = auto()
    SUBNORMAL = auto()  # also: it is no larger than the smallest normal numbers
    SMALL = auto()  # more than rounding, but what a lower precision would do
    UNMEASURED = auto()
    SMALL_TENSORS = auto()  # none so far is large enough to be split among threads

    # What else differs by then
    OTHER_SEED = auto()  # a generator, from the start
    OTHER_DRAWS = auto()  # a generator that started equal
    OTHER_SITES = auto()  # one run trains a module or a parameter that the other does not
    OTHER_VALIDATION = auto()  # one run alone computed something without gradients
    TRAINING_ALONE = auto()  # the first difference is in training, with no sign that validation differed before

    # The runs
    NO_CUDA = auto()
    ON_GPU = auto()  # no module ran on the CPU, and the weights and inputs that it may prepare do not differ first
    RESTART = auto()  # the candidate began from one of the baseline's checkpoints


_PHASES = {
    "init": Symptom.INIT,
    "input": Symptom.INPUT,
    "forward": Symptom.OUTPUT,
    "loss": Symptom.LOSS,
    "gradient": Symptom.GRADIENT,
    "buffer": Symptom.BUFFER,
    "watch": Symptom.WATCHED,
    **dict.fromkeys(RESULT_PHASES, Symptom.WATCHED),  # as with a watched value, any code may have made it
}
_UPDATE_PHASES = ("parameter", "optimizer")
_RANDOM_PHASES = ("init", "input", "forward", "loss", "watch", *RESULT_PHASES)  # those in which random numbers are used


@dataclass(frozen=True)
class Evidence:
    first: Divergence
    symptoms: frozenset[Symptom]
    rate: Rate | None  # the learning rates of the first divergent step, if they differ
    layers: str | None  # the class names of both runs' modules in lower case, if they were recorded
    records: tuple[Record, Record]

    @cached_property
    def changed_unopened(self) -> frozenset[str]:
        """The ids of the data files that differ, and that a run only looked up."""
        baseline, candidate = (record.facts for record in self.records)
        pairs = [(old, candidate[old.id]) for old in baseline.values() if old.id in candidate]
        return frozenset(
            old.id
            for old, new in pairs
            if old.category == "data" and old.value != new.value and "opened" in old.detail | new.detail
        )


def gather(baseline: Record, candidate: Record, pair: TracePair, first: Divergence, gaps: tuple[Gap, ...]) -> Evidence:
    records = (baseline, candidate)
    rate = differing_rate(pair, first.step)
    symptoms = {Symptom.ANY, *_place(pair, first, rate), *_size(pair.step(first.step), first)}
    symptoms.update(_devices(records, first))
    if pair.offset:
        symptoms.add(Symptom.RESTART)
    if first.phase in _UPDATE_PHASES and (rate or differing_options(pair, first.step)):
        # The optimizer's options explain a difference of any size, so a small one does not point to the kernels.
        symptoms -= {Symptom.ROUNDING, Symptom.SMALL, Symptom.UNMEASURED}

    symptoms.update(_generators(records, pair, first), _one_sided_sites(records, gaps))
    # Validation that runs no module under no_grad still shows between two steps, if it draws random numbers.
    may_have_validated = Symptom.OTHER_VALIDATION in symptoms or {Symptom.LATE, Symptom.OTHER_DRAWS} <= symptoms
    if not may_have_validated and not first.no_grad:
        symptoms.add(Symptom.TRAINING_ALONE)

    return Evidence(first, frozenset(symptoms), rate, _of_both(records, "observed.modules"), records)


def _place(pair: TracePair, first: Divergence, rate: Rate | None) -> Iterator[Symptom]:
    if first.step - pair.offset >= 2:
        yield Symptom.LATE
    if first.phase == "input" and (first.call or first.site != MAIN_MODEL):
        yield Symptom.LATER_INPUT
    if first.phase in _PHASES:
        yield _PHASES[first.phase]
    elif differing_options(pair, first.step):
        yield Symptom.UPDATE
    elif not rate:
        yield Symptom.UPDATE
        if not len(pair.step(first.step).in_phase("gradient")):
            yield Symptom.UNSEEN_GRADIENT
    if rate and first.phase in _UPDATE_PHASES:
        yield Symptom.RATE


def _size(step: StepPair, first: Divergence) -> Iterator[Symptom]:
    """Nothing for a gross difference."""
    if first.phase == "file":
        return
    earlier = range(max(0, first.order - _SEARCHED_SITES), first.order + 1)
    largest = max(step.baseline.outline.at(index)[1].numel for index in earlier)
    if largest < _SPLIT_ELEMENTS and first.phase != "gradient":  # backward kernels split even a small batch
        yield Symptom.SMALL_TENSORS
    if first.baseline_form.dtype != first.candidate_form.dtype:
        yield Symptom.DTYPE
    elif first.baseline_form.shape != first.candidate_form.shape:
        yield Symptom.SHAPE
    else:
        yield from _error_size(step, first)


def _error_size(step: StepPair, first: Divergence) -> Iterator[Symptom]:
    dtype = DTYPES.get(first.baseline_form.dtype)
    error = first.difference
    if not dtype or dtype.kind != "float" or (error and error.nonfinite):
        return
    values = kept_values(step.baseline.trace, step.baseline.entry(first.order))
    if values is None or not error or not error.differing:
        yield Symptom.UNMEASURED
        return
    # Against the tensor's largest value, since cancellation makes one value's ULP distance say little.
    magnitudes = np.abs(to_float64(values, first.baseline_form.dtype))
    scale = float(magnitudes[np.isfinite(magnitudes)].max(initial=0))
    rounding = min(128 * 2.0**-dtype.mantissa, 1 / 64)
    smallest_normal = 2.0 ** (1 - dtype.bias)
    if 0 < error.max_abs < 8 * smallest_normal:
        yield from (Symptom.ROUNDING, Symptom.SUBNORMAL)
    elif error.max_abs <= scale * rounding:
        yield Symptom.ROUNDING
    elif error.max_abs <= scale / 128:  # one rounding to bfloat16
        yield Symptom.SMALL


def _generators(records: tuple[Record, Record], pair: TracePair, first: Divergence) -> Iterator[Symptom]:
    if first.phase not in _RANDOM_PHASES:
        return
    for generator in differing_generators(pair, first.step):
        if generator.equal_at_start:
            yield Symptom.OTHER_DRAWS
        # A generator that nobody seeds or draws from differs between any two runs.
        elif generator.moved or any(_is_seeded(record, generator.name) for record in records):
            yield Symptom.OTHER_SEED


def _is_seeded(record: Record, generator: str) -> bool:
    seed = record.facts.get(f"seed.{generator}")
    return seed is not None and (seed.value or "").lstrip("-")[:1].isdigit()


def _one_sided_sites(records: tuple[Record, Record], gaps: tuple[Gap, ...]) -> Iterator[Symptom]:
    same_level = records[0].info.level == records[1].info.level
    for gap in gaps:
        if gap.first.no_grad:
            yield Symptom.OTHER_VALIDATION
        elif same_level and gap.first.path != "backward":
            yield Symptom.OTHER_SITES


def _devices(records: tuple[Record, Record], first: Divergence) -> Iterator[Symptom]:
    devices = _of_both(records, "observed.device")
    if devices is None:
        return
    if "cuda" not in devices:
        yield Symptom.NO_CUDA
    if "cpu" not in devices and first.phase not in ("init", "input"):
        yield Symptom.ON_GPU


def _of_both(records: tuple[Record, Record], fact_id: str) -> str | None:
    """Both runs' values as one text in lower case; None unless both have one."""
    values = []
    for record in records:
        fact = record.facts.get(fact_id)
        if fact is None or not fact.value:
            return None
        values.append(fact.value.lower())
    return ", ".join(values)

"""What the traces say about the first divergence, and how well each role would explain it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from reprotrack.diff.align import StepPair, TracePair
from reprotrack.diff.context import Generator, Rate, differing_generators, differing_options, differing_rate
from reprotrack.diff.measure import kept_values
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import to_float64
from reprotrack.results.comparison import Divergence, Gap
from reprotrack.schema.record import Record

Size = Literal["dtype", "shape", "rounding", "precision", "gross", "unknown"]

# How well each role explains a gross difference that begins in a phase, from 0 to 1.
_FIT = {
    "init": {"seed": 1, "init": 0.95, "model": 0.75, "draw": 0.7, "data": 0.4},
    "input": {"data": 1, "seed": 0.7, "draw": 0.6, "validation": 0.3, "model": 0.2},
    "forward": {"model": 1, "draw": 0.6, "seed": 0.4, "validation": 0.4, "data": 0.25, "init": 0.3, "loss": 0.2},
    "loss": {"loss": 1, "data": 0.7, "gradient": 0.6, "model": 0.4, "seed": 0.3, "draw": 0.3},
    "gradient": {"gradient": 1, "loss": 0.5, "model": 0.4, "draw": 0.2, "optimizer": 0.25},
    "parameter": {"optimizer": 1, "schedule": 0.5, "gradient": 0.4, "model": 0.15},
    "buffer": {"model": 1, "validation": 0.8, "optimizer": 0.3},
    "watch": {"data": 1, "seed": 0.7, "draw": 0.6, "model": 0.5, "loss": 0.5},
}
_FIT["optimizer"] = _FIT["parameter"]
_KERNEL_FIT: dict[Size, float] = {"rounding": 1, "precision": 0.8, "unknown": 0.6, "gross": 0.12, "dtype": 0.3}
NO_FIT = 0.08

_SYMPTOMS = {
    "init": "the initial weights differ",
    "input": "the input differs",
    "forward": "equal inputs and weights gave another output",
    "loss": "equal outputs gave another loss",
    "gradient": "an equal loss gave other gradients",
    "parameter": "equal gradients gave other parameters",
    "optimizer": "equal gradients gave another optimizer state",
    "buffer": "a buffer changed first",
    "watch": "a watched value differs first",
}


@dataclass(frozen=True)
class Evidence:
    first: Divergence
    size: Size
    subnormal: bool  # only subnormal values differ
    generators: tuple[Generator, ...]  # in use, and in other states by the end of the step
    rate: Rate | None
    options: str | None  # a parameter group whose other options differ
    validation: bool  # one run alone computed without gradients before this
    before_validation: bool  # neither run has computed without gradients yet
    structure: bool  # one run alone has some other site
    coarse: bool  # gradients were not recorded, so a parameter is the first to show them
    largest: int  # elements of the step's largest tensor so far
    devices: frozenset[str]  # empty if unknown
    late: bool  # whole steps were equal before
    restarted: bool  # the candidate began from one of the baseline's checkpoints

    @cached_property
    def fit(self) -> dict[str, float]:
        phase = self.first.phase
        fit = dict(_FIT[phase])

        def at_least(**weights: float) -> None:
            fit.update({role: max(weight, fit.get(role, 0)) for role, weight in weights.items()})

        if phase == "input" and self.first.call + (self.first.site != "(model)"):
            at_least(model=0.55, loss=0.55)  # code between two modules is unseen
        if phase == "parameter" and self.coarse:
            at_least(gradient=0.9)
        if self.size == "rounding" and phase not in ("parameter", "optimizer"):
            fit = {role: weight * 0.6 for role, weight in fit.items()}
        kernel = _KERNEL_FIT.get(self.size, NO_FIT) * (0.7 if phase in ("input", "parameter") else 1)
        at_least(kernel=kernel * (0.35 if self.late else 1), dtype=0.3 if self.late else kernel * 0.7)
        if self.size == "dtype":
            fit = {**{role: weight * 0.4 for role, weight in fit.items()}, "dtype": 1}
        elif self.size == "shape":
            fit |= {"seed": NO_FIT, "draw": NO_FIT}
            at_least(model=1 if phase != "input" else 0.4, data=0.6)
        elif phase in ("init", "input", "forward", "loss", "watch"):
            fit |= self._generator_fit(fit)
        if self.validation:
            at_least(validation=1)
        if self.structure:
            at_least(model=1 if phase in ("init", "forward") else 0.6, gradient=0.6)
        if phase in ("parameter", "optimizer") and (self.rate or self.options):
            fit |= {"schedule": 1 if self.rate else 0.2, "kernel": 0.1, "gradient": 0.15}
            fit |= {"optimizer": 0.6 if self.late and not self.options else 1, "length": 0.6 if self.rate else NO_FIT}
        elif phase in ("parameter", "optimizer"):
            fit["schedule"] = 0.15
        elif self.late:
            at_least(schedule=0.4, validation=0.5)
        return fit

    def _generator_fit(self, fit: dict[str, float]) -> dict[str, float]:
        if any(generator.equal_at_start for generator in self.generators):
            return {"draw": 1, "validation": 0.8, "seed": 0.5}
        if self.generators:
            return {"seed": 1, "draw": 0.8}
        return {"seed": fit.get("seed", 0) * 0.75, "draw": fit.get("draw", 0) * 0.6}  # it may be a generator of its own

    def symptom(self, role: str | None = None) -> str:
        """What was seen, in the words that bear on this role."""
        if self.size in ("dtype", "shape"):
            return f"the {self.size} differs"
        if role in ("optimizer", "schedule", "length") and self.rate:
            return f"the learning rate is {self.rate.baseline:.6g} → {self.rate.candidate:.6g} at this step"
        if role == "optimizer" and self.options:
            return f"the options of {self.options} differ"
        if role == "validation" and self.validation:
            return "one run alone validated before this step"
        if role in ("seed", "draw", "validation") and self.generators:
            generator = max(self.generators, key=lambda generator: generator.equal_at_start)
            how = "was drawn from more in one run" if generator.equal_at_start else "is in another state"
            return f"the {generator.name} generator {how}"
        return _SYMPTOMS[self.first.phase] + (", by rounding" if self.size == "rounding" else "")


def _size(step: StepPair, first: Divergence) -> tuple[Size, bool]:
    a, b, found = first.baseline_form, first.candidate_form, first.difference
    if a != b:
        return "dtype" if a.dtype != b.dtype else "shape", False
    kind = DTYPES.get(a.dtype)
    if not kind or kind.kind != "float" or (found and found.nonfinite):
        return "gross", False
    values = kept_values(step.a.trace, step.a.entry(first.order))
    if values is None or not found or not found.differing:
        return "unknown", False
    # Against the tensor's scale, since cancellation makes one value's ULP distance say little.
    magnitudes = np.abs(to_float64(values, a.dtype))
    scale = float(magnitudes[np.isfinite(magnitudes)].max(initial=0))
    subnormal = 0 < found.max_abs < 2.0 ** (4 - kind.bias)
    if subnormal or found.max_abs <= scale * min(2.0 ** (7 - kind.mantissa), 2.0**-6):
        return "rounding", subnormal
    return "precision" if found.max_abs <= scale * 2.0**-7 else "gross", False


def _seeded(name: str, records: tuple[Record, Record]) -> bool:
    facts = (record.facts.get(f"seed.{name}") for record in records)
    return any(fact and (fact.value or "").lstrip("-")[:1].isdigit() for fact in facts)


def _devices(records: tuple[Record, Record]) -> frozenset[str]:
    facts = [record.facts.get("observed.device") for record in records]
    values = [fact.value for fact in facts if fact and fact.value]
    return frozenset(", ".join(values).split(", ")) if len(values) == 2 else frozenset()


def _validated(pair: TracePair, first: Divergence) -> bool:
    steps = (pair.step(number) for number in range(pair.offset, first.step + 1))
    return any(side.outline.slots["no_grad"].any() for step in steps for side in (step.a, step.b))


def gather(baseline: Record, candidate: Record, pair: TracePair, first: Divergence, gaps: tuple[Gap, ...]) -> Evidence:
    records, step = (baseline, candidate), pair.step(first.step)
    size, subnormal = _size(step, first)
    generators = differing_generators(pair, first.step)
    late = first.step - pair.offset >= 2
    earlier = range(max(0, first.order - 2_000), first.order + 1)
    return Evidence(
        first=first,
        size=size,
        subnormal=subnormal,
        generators=tuple(found for found in generators if found.moved or _seeded(found.name, records)),
        rate=differing_rate(pair, first.step),
        options=differing_options(pair, first.step),
        validation=any(gap.first.no_grad for gap in gaps),
        before_validation=not late and not _validated(pair, first),
        structure=baseline.info.level == candidate.info.level
        and any(not gap.first.no_grad and gap.first.path != "backward" for gap in gaps),
        coarse=not len(step.in_phase("gradient")),
        largest=max(step.a.outline.at(index)[1].numel for index in earlier),
        devices=_devices(records),
        late=late,
        restarted=bool(pair.offset),
    )

"""Do the reruns speak for the records? They were made at another time, and perhaps on another machine."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from reprotrack.diff.align import trace_pairs
from reprotrack.diff.measure import measure
from reprotrack.observed.trial.probe.log import BY_HAND, Probed, roundoff, value_key
from reprotrack.report.wording import place_text
from reprotrack.results.comparison import Measurement, Side
from reprotrack.results.verification import FaultKind
from reprotrack.schema.record import Record
from reprotrack.schema.trace_format import SIDE
from reprotrack.verifier.findings import Excess, PairPosition
from reprotrack.verifier.pairing import PairedRound
from reprotrack.verifier.reruns import SideLogs, ValueId, id_of
from reprotrack.verifier.values import coarsest

_TIMES = 8  # the rerun's own distance from the wide one
_LUCK = 100  # more for a single number; see precision.py
_SUDDEN = 100  # times what is allowed; after the first update, Adam can make a few times that of rounding
_COMPUTED = ("forward", "loss", "gradient", "parameter", "buffer")
_KERNELS = ("gpu.", "cpu.", "lib.", "package.torch", "package.triton", "package.nvidia", "package.numpy")
_CODE = ("package.", "python.version")


@dataclass(frozen=True)
class _Deviation:
    at: Measurement
    error: float | None  # relative; None if the record holds nothing to measure it by
    allowed: float

    @property
    def exceeds(self) -> bool:
        return self.error is not None and not self.error <= self.allowed

    @property
    def id(self) -> ValueId:
        at = self.at
        return at.trace, value_key(at.step, at.phase, at.site, at.path, at.no_grad, at.call)


class RecordCheck:
    """Sets one run's record against its native rerun.

    If they are equal bit for bit, all that the reruns show holds for the record. If not, the run is nondeterministic
    or was made elsewhere. Its record must then be no further from the rerun than rounding takes the rerun from its
    wide twin. Without this check, two runs with different seeds from the clock would pass, since trials share a seed.
    """

    def __init__(self, side: Side, record: Record, logs: SideLogs, rounds: list[PairedRound]) -> None:
        assert logs.native_record
        self.side = side
        self._rounds = rounds
        self._logs = logs
        self._record = record
        self._rerun = logs.native_record.judged_by(record.selection)
        self._values = [value for paired in rounds for value in paired.rounds[side].values]
        self._shared = 0
        self._deviations = list(self._find_deviations())

    @property
    def repeats(self) -> bool:
        return not self._deviations

    def changed(self, *, kernels: bool) -> list[str]:
        """The facts that are not here as they were there: those of kernels and hardware, or those of Python code."""
        recorded, here = self._record.facts, self._rerun.facts
        return [
            name
            for name, fact in recorded.items()
            if name in here and fact.value != here[name].value
            if name.startswith(_KERNELS + _CODE) and name.startswith(_KERNELS) == kernels
        ]

    def smallest_fault(self) -> float:
        outputs = [deviation for deviation in self._deviations if deviation.at.phase == "forward"]
        return median(deviation.allowed for deviation in outputs or self._deviations)

    def fault(self) -> Excess | None:
        """Only for a record that was made with other kernels or packages, and that began as the rerun did."""
        first = next((deviation for deviation in self._deviations if deviation.exceeds), None)
        if first is None or first.error is None or first.at.phase not in _COMPUTED:
            return None
        if not (self.changed(kernels=True) or self.changed(kernels=False)):
            return None
        if first.at.step > self._rounds[0].step and not first.error > _SUDDEN * first.allowed:
            return None
        if any(value.drew for value in self._logs.followed.values() if value.key == first.id[1]):
            return None
        kind: FaultKind = "mathematics" if self.changed(kernels=False) else "precision"
        for number, paired in enumerate(self._rounds):
            for place, pair in enumerate(paired.pairs):
                if first.id in map(id_of, pair.of(self.side).parts):
                    return Excess(kind, PairPosition(number, place), first.error, first.allowed, self.side)
        return None

    def doubt(self) -> str | None:
        if not self._shared:
            return f"The {self.side}'s rerun has none of its record's sites, so the script or its inputs have changed."
        for deviation in self._deviations:
            if deviation.exceeds:
                return (
                    f"The {self.side}'s rerun does not repeat its record: at {place_text(deviation.at)} they are "
                    f"{deviation.error:.0e} apart, where rounding explains {deviation.allowed:.0e}."
                )
        if self._deviations and self._deviations[0].error is None:
            return (
                f"The {self.side}'s rerun differs from its record at {place_text(self._deviations[0].at)}, and the "
                "record holds no values by which to tell how much."
            )
        return None

    def _find_deviations(self) -> Iterator[_Deviation]:
        by_id = {id_of(value): value for value in self._values}
        steps = sorted({value.step for value in self._values})
        all_traces = [traces for traces in trace_pairs(self._record, self._rerun) if traces.key != SIDE]
        for number in steps:
            of_phase = self._gaps_of_phases(number)
            for traces in all_traces:
                if number >= traces.end:
                    continue
                step = traces.step(number)
                self._shared += int(step.judged.sum())
                for pair in step.differing.tolist():
                    site = measure(step, pair)
                    deviation = _Deviation(site, None, 0.0)
                    if site.path == BY_HAND and deviation.id not in by_id:
                        continue
                    yield self._sized(site, by_id.get(deviation.id), of_phase)

    def _sized(self, site: Measurement, value: Probed | None, of_phase: dict[str, float]) -> _Deviation:
        gap = of_phase.get(site.phase, max(of_phase.values(), default=0.0))
        if site.l2 and site.l2.source != "phase" and value:
            gap = max(gap, self._logs.gap([value]) or 0.0)
        elements = site.baseline_form.numel
        allowed = _TIMES * gap * (_LUCK ** (1 / elements) if 0 < elements < 16 else 1)
        is_reshaped = site.baseline_form.shape != site.candidate_form.shape
        return _Deviation(site, math.inf if is_reshaped else site.relative_error, allowed)

    def _gaps_of_phases(self, step: int) -> dict[str, float]:
        """Each over all its values as one tensor, and at least one rounding."""
        by_phase: dict[str, list[Probed]] = defaultdict(list)
        for value in self._values:
            if value.step == step and id_of(value) in self._logs.native and roundoff(value.dtype):
                by_phase[value.phase].append(value)
        return {
            phase: max(self._logs.gap(values) or 0.0, roundoff(coarsest(value.declared for value in values)))
            for phase, values in by_phase.items()
        }

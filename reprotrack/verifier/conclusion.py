"""Makes the answer of what the checks found. A fault wins over a doubt, and a doubt over agreement."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median

from reprotrack.observed.trial.probe.log import BY_HAND, TF32, roundoff
from reprotrack.report.wording import count, place_text, run_refs
from reprotrack.results.comparison import Comparison, Side
from reprotrack.results.verification import FirstFault, Rounding, Verification
from reprotrack.schema.record import Record
from reprotrack.text import first_few
from reprotrack.verifier.faults import describe_fault
from reprotrack.verifier.findings import Excess, Undecided
from reprotrack.verifier.mathematics import factor_of
from reprotrack.verifier.pairing import Pair, renamed
from reprotrack.verifier.reruns import OTHER, SIDES
from reprotrack.verifier.rounds import split_into_rounds
from reprotrack.verifier.values import coarsest
from reprotrack.verifier.verifier import RerunChecks
from reprotrack.verifier.window import step_where_rates_part

# "rounding" is said only if other mathematics of this size would have shown, or of a tenth of one rounding.
_COARSEST_CHECK = 2e-5


class VerificationWriter:
    def __init__(
        self,
        evidence: RerunChecks,
        comparison: Comparison,
        records: Mapping[Side, Record],
        lost_files: Mapping[Side, list[str]],
        renames: Mapping[str, str],
    ) -> None:
        self._evidence = evidence
        self._comparison = comparison
        self._records = records
        self._lost_files = lost_files
        self._renames = renames
        self._names = shlex.join(run_refs(comparison))

    def complete(self, blank: Verification, *, steps_given: bool) -> Verification:
        evidence = self._evidence
        rounds = evidence.rounds
        trained = [paired for paired in rounds if paired.rounds["baseline"].updates]
        last = (trained or rounds)[-1]
        last_step = max(last.step, last.rounds["baseline"].last_step)
        answer = replace(
            blank,
            first_step_checked=rounds[0].step,
            steps_checked=last_step - rounds[0].step + 1,
            steps=max(blank.steps, last_step + 1),
            checked_to_the_end=self._ends_with_the_runs() and self._lengths_agree(),
            calls_checked=evidence.calls,
            wide_dtype=evidence.wide,
            notes=tuple(self._notes()),
        )
        if excess := self._first_fault():
            folders = {side: self._records[side].info.cwd for side in SIDES}
            fault = describe_fault(excess, evidence, folders)
            summary = self._fault_summary(fault, excess)
            return replace(answer, judgement="beyond_rounding", summary=summary, kind=excess.kind, first=fault)
        try:
            self._raise_doubts(last_step, steps_given=steps_given)
            rounding = self._rounding()
        except Undecided as doubt:
            return replace(answer, summary=str(doubt), next=doubt.advice)
        notes = (*answer.notes, *self._harmless_notes())
        return replace(answer, judgement="rounding", summary=_agreement(rounding), rounding=rounding, notes=notes)

    def _ends_with_the_runs(self) -> bool:
        return all(logs.reached_end for logs in self._evidence.logs.values())

    # A fault.

    def _first_fault(self) -> Excess | None:
        """What the reruns show counts only if they speak for the records up to there."""
        evidence = self._evidence
        of_records = [check.fault() for check in evidence.records]
        if any(check.doubt() and not fault for check, fault in zip(evidence.records, of_records, strict=True)):
            return evidence.mathematics.fault() if not any(self._lost_files.values()) else None
        if all(of_records):  # both may be right, and this machine wrong
            of_records = []
        faults = [evidence.mathematics.fault(), evidence.precision.fault(), *of_records]
        return min(filter(None, faults), key=lambda excess: excess.position, default=None)

    def _fault_summary(self, fault: FirstFault, excess: Excess) -> str:
        wide = self._evidence.wide
        if fault.side is None and fault.phase in ("init", "input"):
            what = "weights" if fault.phase == "init" else "inputs"
            return f"The runs have different {what}: in {wide}, where rounding vanishes, the difference stays."
        if fault.side is None:
            return f"The runs compute different mathematics: in {wide}, where rounding vanishes, the difference stays."
        check = next(check for check in self._evidence.records if check.side == fault.side)
        if check.fault() == excess:
            changed = first_few(check.changed(kernels=False) + check.changed(kernels=True), 3)
            return (
                f"This machine computes something else than the {fault.side}'s record holds, beyond rounding. "
                f"It was made with another {changed}."
            )
        return (
            f"The {fault.side} loses more than rounding explains, by an unstable formula, a hidden cast or a wrong "
            f"kernel. The {OTHER[fault.side]} does not."
        )

    # Doubts.

    def _raise_doubts(self, last_step: int, *, steps_given: bool) -> None:
        evidence = self._evidence
        for check in evidence.records:
            if doubt := check.doubt():
                raise Undecided(doubt, f"reprotrack explain {self._names}")
        if doubt := evidence.mathematics.doubt() or evidence.precision.doubt():
            raise Undecided(doubt)
        self._check_first_divergence(last_step)
        if not steps_given:
            self._check_later_steps(last_step)
        self._check_result_files()

    def _check_first_divergence(self, last_step: int) -> None:
        first = self._comparison.first_divergence
        if first is None:
            return
        seen = {
            (value.phase, value.name, value.path) if value.phase != "final" else "final"
            for paired in self._evidence.rounds
            for value in paired.rounds["baseline"].values
            if value.step >= min(first.step, last_step)
        }
        is_seen = ("final" if first.phase == "final" else (first.phase, first.site, first.path)) in seen
        if first.step > last_step + self._ends_with_the_runs():
            raise Undecided(
                f"The runs first differ in step {first.step}, and there was room to check only up to {last_step}."
            )
        if not is_seen and first.path != BY_HAND:
            raise Undecided(
                f"The runs first differ at {place_text(first)}, which holds no numbers that a rerun can check."
            )

    def _check_later_steps(self, last_step: int) -> None:
        baseline, candidate = self._records["baseline"], self._records["candidate"]
        agreed = f"Up to step {last_step} the runs differ by rounding only"
        parting = step_where_rates_part(baseline, candidate)
        if parting is not None and parting > last_step:
            steps = parting - self._evidence.rounds[0].step + 2
            raise Undecided(
                f"{agreed}, but their learning rates have parted by step {parting}.",
                f"reprotrack verify {self._names} --steps {steps}",
            )
        if not self._lengths_agree():
            ours, theirs = (self._length_in_rounds(side) or 0 for side in SIDES)
            raise Undecided(
                f"{agreed}, but the baseline updates its weights {count(ours, 'time')} and the candidate {theirs:,}.",
                f"reprotrack verify {self._names} --steps {last_step + 1}   (judges the start alone)",
            )

    def _check_result_files(self) -> None:
        """A file's bytes cannot tell rounding from a bug, so one that counts must be equal."""
        agreed = "The tensors that were checked differ by rounding only"
        if doubt := self._comparison.result_doubt:
            raise Undecided(f"{agreed}, but {doubt}.")
        if name := next((file.candidate for file in self._comparison.files if file.is_result), None):
            raise Undecided(
                f"{agreed}, but the result {name} differs, and its bytes cannot tell rounding from a bug.",
                "pass its numbers to reprotrack.watch, and do not name the file as a result",
            )

    def _lengths_agree(self) -> bool:
        lengths = {self._length_in_rounds(side) for side in SIDES}
        return len(lengths) == 1 or None in lengths

    def _length_in_rounds(self, side: Side) -> int | None:
        first = self._evidence.rounds[0].rounds[side]
        logs = self._evidence.logs[side]
        if first.is_by_hand and logs.reached_end:
            return sum(one.updates for one in split_into_rounds(log.values for log in logs.exact))
        if first.is_by_hand:
            return None
        whole_steps = max(trace.whole_steps for trace in self._records[side].traces.values())
        return whole_steps // (first.last_step - first.step + 1)

    # Agreement.

    def _rounding(self) -> Rounding:
        evidence = self._evidence
        formats = [
            coarsest(value.declared for paired in evidence.rounds for value in paired.rounds[side].values)
            for side in SIDES
        ]
        smallest, of_kernels = evidence.mathematics.smallest_fault(), evidence.precision.smallest_fault()
        coarsest_check = max(_COARSEST_CHECK, roundoff(coarsest(formats)) / 10)
        if smallest > coarsest_check:
            unwidened = [what for logs in evidence.logs.values() for log in logs.exact for what in log.unwidened]
            cause = f"Some work cannot be done in {evidence.wide}: {first_few(unwidened, 3)}." if unwidened else ""
            reason = f"No fault shows, but one below {smallest:.0e} would be lost in the rounding that is left."
            raise Undecided(f"{reason} {cause}".strip())
        for check in evidence.records:
            if check.repeats:
                continue
            code = check.changed(kernels=False) + self._lost_files[check.side]
            if code and check.smallest_fault() > coarsest_check:
                raise Undecided(
                    f"No fault shows, but the {check.side} ran with another {first_few(code, 3)} than is here, and "
                    f"its record alone would show no fault below {check.smallest_fault():.0e}.",
                    "keep both environments on one machine, and record each run with its own Python",
                )
            if code:
                smallest = max(smallest, check.smallest_fault())
            if code or check.changed(kernels=True):
                of_kernels = max(of_kernels, check.smallest_fault())
        outputs = self._agreeing_outputs()
        errors = [median(evidence.logs[side].gap(pair.of(side).parts) or 0.0 for pair in outputs) for side in SIDES]
        return Rounding(
            baseline_format=formats[0],
            candidate_format=formats[1],
            baseline_error=errors[0],
            candidate_error=errors[1],
            without_rounding=median(pair.distance.relative for pair in outputs),
            smallest_fault=smallest,
            smallest_kernel_fault=max(smallest, of_kernels),
        )

    def _agreeing_outputs(self) -> list[Pair]:
        """The models' outputs, or where there are none, the nearest thing."""
        pairs = [pair for pair in self._evidence.mathematics.agreeing() if roundoff(pair.first.dtype)]
        for phase in ("forward", "loss", "parameter", "watch", "saved"):
            if outputs := [pair for pair in pairs if pair.phase == phase and not pair.first.inner]:
                return outputs
        return self._evidence.mathematics.agreeing()

    # Notes.

    def _notes(self) -> Iterator[str]:
        evidence = self._evidence
        if evidence.wide != "float64":
            yield f"float64 did not fit into memory, so the reruns computed in {evidence.wide}"
        if unwidened := [what for logs in evidence.logs.values() for log in logs.exact for what in log.unwidened]:
            yield f"not computed in {evidence.wide}: {first_few(unwidened, 3)}"
        for check in evidence.records:
            if check.repeats or check.doubt():
                continue
            changed = check.changed(kernels=False) + check.changed(kernels=True)
            why = f"was made with another {first_few(changed, 3)}" if changed else "does not repeat bit for bit"
            yield f"the {check.side} {why}; its record is within rounding of its rerun here"
        names = {value.name for paired in evidence.rounds for value in paired.rounds["baseline"].values}
        for old, new in self._renames.items():
            if all(renamed(name, {old: new + "."}) == name for name in names):
                yield f"--map {old}={new} changes nothing: the baseline has no module or weight {old}"

    def _harmless_notes(self) -> Iterator[str]:
        pairs = self._evidence.mathematics.harmless_differences()
        named = [pair for pair in pairs if pair.how != "order"]
        for phase, words in (("loss", "the loss is"), ("gradient", "gradients are")):
            factor = next((factor_of(pair) for pair in named if pair.phase == phase), None)
            if factor:
                yield f"{words} {factor:.4g} times the baseline's, without any effect on the updates"
                named = [pair for pair in named if pair.phase != phase]
        if named:
            labels = first_few(pair.candidate.label for pair in named)
            yield f"these differ on the way, without any effect on the results: {labels}"
        for side in SIDES:
            alone = [value for paired in self._evidence.rounds for value in paired.alone[side]]
            outputs = [v.label for v in alone if v.first.phase == "forward" and not v.first.inner and v.first.no_grad]
            outputs += [v.label for v in alone if v.first.phase in ("watch", "saved")]
            if outputs:
                yield f"not compared, since only the {side} has them: {first_few(outputs)}"
        if files := [file.candidate or file.baseline or "" for file in self._comparison.files]:
            yield f"written files differ, and their bytes were not checked: {first_few(files)}"


def _agreement(rounding: Rounding) -> str:
    ours, theirs = rounding.baseline_format, rounding.candidate_format
    same = "The runs compute the same mathematics, and each is as precise as its dtypes allow."
    if ours == theirs:
        return same
    if TF32 in (ours, theirs):
        side, other = ("candidate", ours) if theirs == TF32 else ("baseline", theirs)
        return f"{same} The {side} multiplies in TF32, which keeps 10 of float32's 23 bits; the other uses {other}."
    return f"{same} The baseline rounds to {ours}, and the candidate to {theirs}."

"""A verification in words: the judgement, the place, the size, and what was checked."""

from __future__ import annotations

from collections.abc import Iterator

from reprotrack.report.wording import count, labelled, one_line, verdict_text
from reprotrack.results.verification import FirstFault, Origin, Rounding, Verification
from reprotrack.text import first_few

_PHASES = {"init": "initial weights", "argument": "input of", "final": "state of"}


def verification_text(verification: Verification) -> str:
    lines = [
        one_line(f"{verdict_text(verification.judgement)}  {verification.baseline} → {verification.candidate}"),
        one_line(verification.summary),
    ]
    for label, texts in verification_rows(verification):
        lines += labelled(label, texts)
    return "\n".join(lines)


def verification_rows(verification: Verification) -> Iterator[tuple[str, list[str]]]:
    """What stands below the summary, in the terminal and in the report. Each row has a label and at least one line."""
    rows: list[tuple[str, list[str]]] = []
    wide = verification.wide_dtype
    if fault := verification.first:
        rows.append(("First at", list(_place_lines(fault))))
        rows.append(("Size", list(_size_lines(fault, wide))))
        rows.append(("Source", list(_source_lines(fault))))
    if rounding := verification.rounding:
        rows.append(("Size", list(_rounding_lines(rounding, wide))))
        rows.append(("Checked", [steps_text(verification), _sensitivity(rounding)]))
    if verification.trials:
        seconds = sum(trial.seconds for trial in verification.trial_log)
        rows.append(("Reruns", [f"{verification.trials} in {seconds:,.0f} s"]))
    rows += [("Note", list(verification.notes)), ("Next", list(verification.next))]
    return ((label, texts) for label, texts in rows if texts)


def in_brief(verification: Verification) -> str:
    """What follows the judgement where there is room for one line."""
    if fault := verification.first:
        what = f"the {fault.side} loses precision" if verification.kind == "precision" else "other mathematics"
        return f"{what} from {fault_place(fault)} ({fault.relative_error:.1e} relative)"
    if rounding := verification.rounding:
        return f"checked in {steps_text(verification)}; {_sensitivity(rounding)}"
    return verification.summary


def fault_place(fault: FirstFault) -> str:
    """`step 0, forward, final_norm`."""
    if fault.site == fault.phase:
        return f"step {fault.step}, {fault.phase}"
    separator = " " if fault.phase in ("argument", "final") else ", "
    return f"step {fault.step}, {_PHASES.get(fault.phase, fault.phase)}{separator}{fault.site}"


def steps_text(verification: Verification) -> str:
    first, checked = verification.first_step_checked, verification.steps_checked
    if verification.calls_checked:
        return f"the first {count(verification.calls_checked, 'call')} of the model; later ones were not checked"
    if verification.checked_to_the_end:
        return f"step {first} to the end" if first else f"the whole run ({count(checked, 'step')})"
    steps = f"step {first}" if checked == 1 else f"steps {first} to {first + checked - 1}"
    if first + checked < verification.steps:
        return f"{steps} of {verification.steps:,}; later ones were not checked (--steps N checks more)"
    return f"{steps}; what follows was not checked"


def _rounding_lines(rounding: Rounding, wide: str | None) -> Iterator[str]:
    yield (
        f"rounding moves the baseline's outputs by {rounding.baseline_error:.1e} relative, "
        f"and the candidate's by {rounding.candidate_error:.1e}"
    )
    apart = f"{rounding.without_rounding:.1e} apart" if rounding.without_rounding else "equal"
    yield f"in {wide} they are {apart}"


def _sensitivity(rounding: Rounding) -> str:
    return (
        f"other mathematics would have shown from {rounding.smallest_fault:.0e} of an output, "
        f"a wrong kernel from {rounding.smallest_kernel_fault:.0e}"
    )


def _place_lines(fault: FirstFault) -> Iterator[str]:
    other_name = fault.baseline.site if fault.baseline and fault.side != "baseline" else fault.site
    yield fault_place(fault) + (f"   (the baseline's {other_name})" if other_name != fault.site else "")
    if fault.inside:
        yield f"it is computed by the code of {fault.inside}"
    if fault.between:
        yield f"the gradients before it agree; the backward pass came through {first_few(fault.between)}"


def _size_lines(fault: FirstFault, wide: str | None) -> Iterator[str]:
    explained = f"rounding explains up to {fault.rounding_explains:.0e}"
    if fault.relative_error == float("inf"):
        yield "one side has NaN, infinity or a mask where the other has a number"
    elif fault.side:
        yield f"the {fault.side} is {fault.relative_error:.1e} relative from its {wide} rerun; {explained}"
    else:
        yield f"{fault.relative_error:.1e} relative in {wide}; {explained}"
    if fault.factor is not None:
        digits = 3 if abs(fault.factor - 1) >= 0.005 else 7
        yield f"{fault.factor_of} are {fault.factor:.{digits}f} times the baseline's"


def _source_lines(fault: FirstFault) -> Iterator[str]:
    origins = {"baseline": fault.baseline, "candidate": fault.candidate}
    known = {side: origin for side, origin in origins.items() if origin and fault.side in (None, side)}
    for texts in (
        {side: _code(origin) for side, origin in known.items()},
        {side: o.module for side, o in known.items()},
    ):
        if len(set(texts.values())) == 1:
            yield from filter(None, set(texts.values()))
        else:
            yield from (f"{side}: {text}" for side, text in texts.items() if text)


def _code(origin: Origin) -> str | None:
    return f"{origin.source}   {origin.code or ''}".rstrip() if origin.source else None

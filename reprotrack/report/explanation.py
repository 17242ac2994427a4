"""An explanation in words: the answer first, the fix last."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence

from reprotrack.report.comparison import change_text, count, labelled, one_line, verdict_text
from reprotrack.results.explanation import Cause, Change, Explanation, Noise, Operator, Proposal, Trial, Untested

_NAMES, _REMAINING, _KERNELS, _KERNEL_WIDTH = 6, 8, 3, 110


def explanation_text(explanation: Explanation) -> str:
    e = explanation
    cleared = [f"{count(len(e.cleared), 'difference')}: {_names(item.id for item in e.cleared)}"]
    seconds = sum(trial.seconds for trial in e.trial_log)
    lines = [
        one_line(f"{verdict_text(e.outcome)}  {e.baseline} → {e.candidate}"),
        one_line(e.summary),
        *labelled("Causes" if len(e.causes) > 1 else "Cause", _cause_lines(e.causes)),
        *labelled("Noise", _noise_lines(e.noise) if e.noise else ()),
        *labelled("Operator", _operator_lines(e.operator) if e.operator else ()),
        *labelled("Cleared", cleared if e.cleared else ()),
        *labelled("Remaining", _remaining_lines(e.remaining)),
        *labelled("Trials", [f"{e.trials} in {seconds:,.0f} s"] if e.trials else ()),
        *labelled("Note", e.notes),
        *labelled("Fix" if e.outcome in ("confirmed", "nondeterministic") else "Next", e.fix),
    ]
    return "\n".join(lines)


def proposal_text(proposal: Proposal) -> str:
    """Nothing is shortened or left out: the user agrees to what this shows."""
    budget = proposal.budget
    lines = [
        f"explain runs the recorded command as you, at most {count(budget.trials, 'time')} in {budget.seconds:,.0f} s.",
        *labelled("Command", map(shlex.join, proposal.commands)),
        *labelled("", ["and mixtures of their arguments"] * (len(proposal.commands) > 1)),
        *labelled("In", [proposal.cwd]),
        *labelled("Variables", (f"{name}={shlex.quote(value)}" for name, value in proposal.variables)),
        *labelled("Files", (f"{path} ← {source}" for path, source in proposal.files)),
        *labelled("Inside", proposal.settings),
        *labelled("Shield", ["writes go to a scratch folder", f"not shielded: {proposal.unshielded}"]),
    ]
    return "\n".join(lines)


def trial_text(trial: Trial) -> str:
    number, purpose, changes, stop_after = trial.number, trial.purpose, trial.changes, trial.stop_after
    what = {
        "control": "repeat",
        "search": "set back",
        "reverse": "other direction, with only",
        "remedy": "try",
        "operator": "trace operators",
    }[purpose]
    names = f" with {_names(changes)} set back" if purpose in ("control", "operator") else f" {_names(changes)}"
    length = "to the end" if stop_after is None else f"to step {stop_after}"
    return one_line(f"trial {number}: {what}{names if changes else ''}, {length}")


def _names(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_NAMES]) + (f" and {len(listed) - _NAMES:,} more" if len(listed) > _NAMES else "")


def _change(fact: Change) -> str:
    if fact.id.startswith(("file.", "code.")):
        sides = [side for side in ("baseline", "candidate") if getattr(fact, side) is not None]
        return f"{fact.id}  {'changed' if len(sides) != 1 else f'only in the {sides[0]}'}"
    return f"{fact.id}  {change_text(fact.baseline, fact.candidate)}"


def _cause_lines(causes: Sequence[Cause]) -> Iterator[str]:
    for cause in causes:
        yield _change(cause) + ("" if cause.step is None else f"   (from step {cause.step})")
        effects = cause.effects
        yield from (f"  its effect: {_change(effect)}" for effect in effects[:3])
        if effects[3:]:
            yield f"  and {_names(effect.id for effect in effects[3:])}"


def _noise_lines(noise: Noise) -> Iterator[str]:
    yield f"from step {noise.step}, {noise.phase}, {noise.site}: {noise.source}"
    if noise.remedies:
        yield f"reruns agree with: {', '.join(noise.remedies)}"


def _operator_lines(op: Operator) -> Iterator[str]:
    a, b = op.baseline, op.candidate
    name = a.name if a.name == b.name else f"{a.name} → {b.name}"
    what = {
        "output": "equal inputs, another output",
        "random": "it drew other random numbers",
        "operator": "another operator ran",
        "input": "it was given other values",
    }
    yield f"{name}({', '.join(op.inputs)}) in step {op.step}: {what[op.kind]}"
    if op.source:
        yield f"{'backward of' if op.backward else 'at'} {op.source}   {op.code or ''}"
    if op.differing is not None:
        ulp = "" if op.max_ulp is None else f", max {op.max_ulp:,} ULP"
        errors = f"(absolute {op.max_abs:.2g}, relative {op.max_rel:.2g})"
        yield f"{op.differing:,} of {op.total:,} values{ulp} {errors}"
    if op.nearer:
        nearer = "neither side" if op.nearer == "neither" else f"the {op.nearer}"
        yield f"{nearer} is nearer to float64 (error {a.error:.3g} → {b.error:.3g})"
    kernels = {"both": a} if a.kernels == b.kernels else {"baseline": a, "candidate": b}
    for side, found in kernels.items():
        yield from (f"kernel, {side}: {kernel[:_KERNEL_WIDTH]}" for kernel in found.kernels[:_KERNELS])


def _remaining_lines(remaining: Sequence[Untested]) -> Iterator[str]:
    yield from (f"{_change(item)}   {item.reason}" for item in remaining[:_REMAINING])
    if remaining[_REMAINING:]:
        yield f"and {_names(item.id for item in remaining[_REMAINING:])}"

"""A comparison in words: the answer first, the next command last."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from reprotrack.report.comparison_json import comparison_json
from reprotrack.results.comparison import (
    Comparison,
    Divergence,
    Location,
    Measurement,
    ReplicaMismatch,
    Subject,
    Suspect,
)
from reprotrack.schema.sites import Form

__all__ = ["change_text", "comparison_json", "comparison_text", "place_text", "size_text"]

_SUSPECTS, _LINES, _ARRAYS, _VALUE = 5, 6, 10, 40
_LIKELY = 0.1  # of the first suspect's score


def labelled(label: str, lines: Iterable[str]) -> Iterator[str]:
    """A label in the left column, beside the first line only."""
    for number, line in enumerate(lines):
        yield f"{'' if number else label:<9} {one_line(line)}".rstrip()


def one_line(text: str) -> str:
    """So that a user's value cannot pass for a line of the report."""
    return text.replace("\n", "\\n")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def place_text(at: Location) -> str:
    if at.phase == "array":
        return at.site
    parts = [f"step {at.step}", *dict.fromkeys((at.phase, at.label))]
    if at.call:
        parts.append(f"call {at.call + 1}")
    if at.no_grad:
        parts.append("without gradients")
    if at.rank:
        parts.append(f"rank {at.rank}")
    return ", ".join(parts)


def _form(form: Form) -> str:
    return f"{form.dtype}{list(form.shape)}"


def size_text(site: Measurement) -> str:
    found, forms = site.difference, f"{_form(site.baseline_form)} → {_form(site.candidate_form)}"
    retyped = site.baseline_form != site.candidate_form
    if found is None:
        return forms if retyped else "not measured: the values were not kept"
    if not found.differing and not retyped:
        return f"not measured: the {found.total:,} values kept as a sample are equal"
    parts = [f"{found.differing:,} of {found.total:,} {'sampled ' if site.sampled else ''}values"]
    if site.max_ulp is not None:
        mean = f", mean {found.mean_ulp or 0:,.1f}" * (found.differing > 1)
        parts.append(f"max {site.max_ulp:,} ULP{mean}")
    if found.differing > found.nonfinite:
        parts[-1] += f" (absolute {found.max_abs:.2g}, relative {found.max_rel:.2g})"
    if found.nonfinite:
        parts.append(f"{found.nonfinite:,} NaN or infinite")
    return (f"{forms}; " if retyped else "") + ", ".join(parts) + ("; lower bounds" if site.sampled else "")


def change_text(baseline: str | None, candidate: str | None, width: int = _VALUE) -> str:
    """Long values are cut around the place where they begin to differ."""
    same = next((at for at, (a, b) in enumerate(zip_longest(baseline or "", candidate or "")) if a != b), 0)
    shown = []
    for value in (baseline, candidate):
        text = "(absent)" if value is None else value or '""'
        if len(text) > width and same > width // 2:
            text = "…" + text[same - width // 4 :]
        shown.append(text if len(text) <= width else text[: width - 1] + "…")
    return " → ".join(shown)


def replica_text(mismatch: ReplicaMismatch) -> str:
    at = mismatch.at
    return f"rank {at.rank} disagrees with rank {mismatch.other_rank} at step {at.step}, {at.phase}, {at.label}"


def _state_text(first: Divergence) -> str:
    known = {"inputs": first.inputs_equal, "weights": first.weights_equal}
    equal = " and ".join(name for name, state in known.items() if state)
    other = " and ".join(name for name, state in known.items() if state is False)
    parts = [f"{equal} were identical"] * bool(equal) + [f"{other} differed"] * bool(other)
    return f"   ({'; '.join(parts)})" if parts else ""


def _growth_text(c: Comparison, first: Divergence) -> str:
    text = f"{c.steps_differing:,} of {count(c.steps_compared, 'step')} differ{'s' * (c.steps_differing == 1)}"
    losses = [p for p in c.growth if p.step >= first.step and None not in (p.baseline_loss, p.candidate_loss)]
    if not losses:
        return text
    last = losses[-1]
    values = f"{last.baseline_loss:.9g} → {last.candidate_loss:.9g}"
    if last.loss_ulp is None:
        return f"{text}; loss is {values} at step {last.step}"
    peak = max(losses, key=lambda point: point.loss_ulp or 0)
    if not last.loss_ulp and peak.loss_ulp:
        return f"{text}; loss was {peak.loss_ulp:,} ULP apart at step {peak.step} and is equal at step {last.step}"
    if not last.loss_ulp:
        return f"{text}; loss is still equal at step {last.step}"
    return f"{text}; loss is {last.loss_ulp:,} ULP apart by step {last.step} ({values})"


def _suspect_lines(lead: str, suspect: Suspect, limit: int | None) -> Iterator[str]:
    is_file = suspect.id.startswith(("file.", "code.")) and None not in (suspect.baseline, suspect.candidate)
    change = "changed" if is_file else change_text(suspect.baseline, suspect.candidate, _VALUE if limit else 400)
    yield f"{lead}{suspect.id}  {change}   {suspect.reason}"
    details = [f"{key}: {change_text(a, b)}" for key, a, b in suspect.keys] or [
        line[:160] for line in suspect.lines if limit is None or line.startswith(("+", "-"))
    ]
    yield from (f"     {line}" for line in details[:limit])
    if limit is not None and len(details) > limit > 0:
        yield f"     … {len(details) - limit:,} more"


def _difference_lines(c: Comparison, everything: bool) -> Iterator[str]:
    likely = [suspect for suspect in c.suspects[:_SUSPECTS] if suspect.score >= c.suspects[0].score * _LIKELY]
    shown = c.suspects if everything else likely
    lines = [
        line
        for number, suspect in enumerate(shown, 1)
        for line in _suspect_lines(f"{number}. ", suspect, None if everything else _LINES * (number <= 2))
    ]
    if c.first_divergence and not c.suspects and not (c.resume and c.resume.unrestored):
        which = "that could matter " if c.folded else ""
        lines.append(f"none: no fact {which}differs, which points to nondeterminism")
    hidden, folded = len(c.suspects) - len(shown), 0 if everything else len(c.folded)
    rest = [f"{hidden:,} less likely"] * bool(hidden)
    if folded and c.first_divergence:
        rest.append(f"{count(folded, 'other difference')} should not affect this site")
    if rest:
        lines.append(f"{'; '.join(rest)} (--all shows them)")
    yield from labelled("Suspects", lines)
    if everything:
        yield from labelled("Other", (line for item in c.folded for line in _suspect_lines("", item, None)))
    elif folded and not c.first_divergence:
        names = ", ".join(item.id for item in c.folded[:3]) + (", …" if folded > 3 else "")
        yield from labelled("Changed", [f"{count(folded, 'fact')}: {names} (--all shows them)"])


def _resume_lines(c: Comparison) -> Iterator[str]:
    if c.resume:
        yield f"the candidate began with the baseline's weights at step {c.resume.step}; steps are the baseline's"
        yield from (f"not restored: {item.state} ({item.reason})" for item in c.resume.unrestored)


def _ref(subject: Subject, other: Subject) -> str:
    return subject.name if subject.name != other.name else subject.folder


def _next(c: Comparison, refs: tuple[str, str] | None) -> list[str]:
    both = shlex.join(refs or (_ref(c.baseline, c.candidate), _ref(c.candidate, c.baseline)))
    if c.resume and c.resume.unrestored:
        states = ", ".join(dict.fromkeys(item.state for item in c.resume.unrestored))
        return [f"save and restore with the checkpoint: {states}"]
    if c.resume and c.resume.faithful and c.verdict == "inconclusive":
        return [f"reprotrack compare {both} --resumed   (accepts the missing first steps)"]
    if c.verdict == "diverged" and c.baseline.id and not c.resume:
        return [f"reprotrack explain {both}"]
    return []


def _run_lines(c: Comparison, everything: bool) -> Iterator[str]:
    yield from labelled("Resumed", _resume_lines(c))
    if first := c.first_divergence:
        yield from labelled("First at", [place_text(first) + _state_text(first)])
        sizes = [size_text(first)]
        if c.nearest_measured:
            sizes.append(f"nearest measured: {place_text(c.nearest_measured)}: {size_text(c.nearest_measured)}")
        yield from labelled("Size", sizes)
        yield from labelled("Growth", [_growth_text(c, first)])
        gaps = (f"only the {gap.side} has {place_text(gap.first)}" for gap in c.gaps)
        yield from labelled("Coverage", gaps)
    yield from labelled("Replicas", (f"in the {found.side}, {replica_text(found)}" for found in c.replicas))
    yield from _difference_lines(c, everything)


def _array_lines(c: Comparison, everything: bool) -> Iterator[str]:
    shown = c.differing_sites if everything else c.differing_sites[:_ARRAYS]
    lines = [f"{site.site}  {size_text(site)}" for site in shown]
    if hidden := len(c.differing_sites) - len(shown):
        lines.append(f"{hidden:,} more (--all shows them)")
    yield from labelled("Arrays", lines)
    if c.verdict == "diverged":
        yield from labelled("Coverage", (f"only the {gap.side} has {gap.first.site}" for gap in c.gaps))


def verdict_text(verdict: str) -> str:
    return verdict.upper().replace("_", " ")


def comparison_text(
    comparison: Comparison, *, everything: bool = False, refs: tuple[str, str] | None = None, links: Iterable[str] = ()
) -> str:
    """`refs` are the runs as the user named them, for the next command."""
    c = comparison
    lines = [one_line(f"{verdict_text(c.verdict)}  {c.baseline.name} → {c.candidate.name}")]
    if c.verdict != "diverged" or c.beyond_tolerance:
        steps = f" ({count(c.steps_compared, 'step')} compared)" if c.steps_compared else ""
        lines += labelled("Because", [c.reason + steps * (c.verdict != "diverged")])
    lines += _run_lines(c, everything) if c.baseline.id else _array_lines(c, everything)
    lines += [*labelled("Note", (note.text for note in c.notes)), *links, *labelled("Next", _next(c, refs))]
    return "\n".join(lines)

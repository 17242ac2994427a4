"""Changed values that turn up in the trace: the learning rate, the step, a shape, a dtype."""

from __future__ import annotations

import math
import re

from reprotrack.diff.ranking.evidence import Evidence

Values = tuple[str | None, str | None]

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,3})?(?![\w.])")
_DTYPE_SPELLINGS = {
    "float64": ("64", "double"),
    "float32": ("32",),
    "float16": ("16", "half"),
    "bfloat16": ("16",),
}


def numbers(value: str | None) -> list[float]:
    return [float(text) for text in _NUMBER.findall((value or "")[:2_000])]


def changed_numbers(values: Values) -> list[tuple[float, float]]:
    a, b = map(numbers, values)
    return [(x, y) for x, y in zip(a, b, strict=True) if x != y] if len(a) == len(b) else []


def same_change(left: Values, right: Values) -> bool:
    """Whether two facts went from and to the same values. Switches are too common for that to mean anything."""
    a, b = ([(value or "").strip("\"'").lower() for value in values] for values in (left, right))
    if a == b and not set(a) <= {"true", "false", "0", "1", "none", "null", ""}:
        return True
    return bool(set(changed_numbers(left)) & set(changed_numbers(right)) - {(0, 1), (1, 0)})


def coincidence(values: Values, evidence: Evidence, *, may_be_step: bool = True) -> tuple[float, str] | None:
    """How much the best match speaks for a change, from 0 to 1, and what it is."""
    first, rate, pairs = evidence.first, evidence.rate, changed_numbers(values)
    if rate and first.phase in ("parameter", "optimizer"):
        for a, b in pairs:
            if math.isclose(a, rate.baseline, rel_tol=1e-6) and math.isclose(b, rate.candidate, rel_tol=1e-6):
                return 1, "these are the learning rates in the trace"
            # A rate may be a multiple of a factor, or fall with the length of a warm-up.
            ratios = (a * rate.candidate, b * rate.baseline), (a * rate.baseline, b * rate.candidate)
            if any(x and math.isclose(x, y, rel_tol=1e-6) for x, y in ratios):
                return 0.4, "the learning rate changed by the same factor"
    if evidence.size == "dtype":
        forms = first.baseline_form, first.candidate_form
        spellings = [_DTYPE_SPELLINGS.get(form.dtype, (form.dtype,)) for form in forms]
        if all(any(word in (value or "") for word in words) for value, words in zip(values, spellings, strict=True)):
            return 0.8, "it matches the dtypes in the trace"
    if evidence.size == "shape":
        sizes = set(zip(first.baseline_form.shape, first.candidate_form.shape, strict=False))
        if any(pair in sizes for pair in pairs):
            return 0.8, "it matches the shapes in the trace"
        if any(a and b and (a * y == b * x or a * x == b * y) for a, b in pairs for x, y in sizes if x != y):
            return 0.55, "a size in the trace changed by the same factor"
    if evidence.late and may_be_step:
        before, after = ({number for number in numbers(value) if number > 0} for value in values)
        earliest = min(before ^ after, default=0)
        if earliest == first.step:
            return 0.5, f"{earliest:g} is the step at which the runs part"
        if earliest and abs(earliest - first.step) == 1:
            return 0.3, f"the runs part next to step {earliest:g}"
    return None

"""The result of ops as terminal text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from reprotrack.report.wording import aligned, count, labelled, one_line
from reprotrack.results.checks import DifferenceFigures
from reprotrack.results.ops import BackendState, CaseResult, GradedResult, OpsResult

_STATUS_WORDS = {"rounding": "rounding", "unclear": "UNCLEAR", "beyond": "LIKELY BUG", "unchecked": "not checked"}
_FIGURE_TITLES = ("values differing", "max ULP", "max abs", "max rel")
_DETAILED = 3  # cases shown in full without --all

_Row = tuple[str, ...]


def ops_text(ops: OpsResult, *, everything: bool = False) -> str:
    """Many cases get a line each, and only the worst are shown in full, unless `everything` is asked for."""
    cases = ops.operations
    started = [_backend_text(backend) for backend in ops.backends if backend.version]
    lines = [
        f"{ops.verdict.upper()}  {ops.reason}",
        *labelled("Input", [ops.source]),
        *labelled("Backends", [", ".join(started) or "none"]),
        *labelled("Skipped", _skipped(ops)),
        *labelled("Stopped", [f"{backend.name} {backend.died}" for backend in ops.backends if backend.died]),
        *labelled("Note", ops.notes),
    ]
    detailed: Sequence[CaseResult] = cases
    next_steps = []
    unclear = [case for case in cases if case.status == "unclear"]
    if len(cases) > _DETAILED and not everything:
        lines += ["", *aligned(_overview(cases))]
        beyond = [case for case in cases if case.status == "beyond"]
        detailed = [*beyond, *unclear][:_DETAILED]
        next_steps.append("add --all, or --op NAME, for every backend and pair")
    for case in detailed:
        lines += ["", _heading(case), *(f"  {line}" for line in _details(case))]
    if unclear:
        next_steps.append("add --dtype float64: rounding then shrinks, and a bug does not")
    if next_steps:
        lines += ["", *labelled("Next", next_steps)]
    return "\n".join(lines)


def _backend_text(backend: BackendState) -> str:
    tf32 = ", TF32" if backend.tf32 else ""
    return f"{backend.name} {backend.version} ({backend.device}{tf32})"


def _skipped(ops: OpsResult) -> Iterator[str]:
    for backend in ops.backends:
        if backend.skipped:
            yield f"{backend.name}: {backend.skipped}"
    refused_ops = defaultdict(list)
    for case in ops.operations:
        for skip in case.skipped:
            refused_ops[skip].append(case.op)
    for skip, names in refused_ops.items():
        yield f"{skip.backend} for {', '.join(dict.fromkeys(names))}: {skip.reason}"


def _overview(cases: Sequence[CaseResult]) -> list[_Row]:
    if any(case.pairs for case in cases):
        titles = ("Operation", "verdict", "furthest pair", *_FIGURE_TITLES, "nearest the reference")
        return [titles, *map(_row_of_furthest_pair, cases)]
    return [("Operation", "verdict", "against the reference", *_FIGURE_TITLES), *map(_row_of_one_backend, cases)]


def _row_of_furthest_pair(case: CaseResult) -> _Row:
    pair = max(case.pairs, key=lambda pair: pair.differing, default=None)
    names = " vs ".join(pair.backends) if pair and pair.differing else "-"
    return (_call_text(case), _STATUS_WORDS[case.status], names, *_figures(pair), _nearest_text(case))


def _row_of_one_backend(case: CaseResult) -> _Row:
    start = (_call_text(case), _STATUS_WORDS[case.status])
    if not case.results:
        return (*start, "-", *_figures(None))
    return (*start, case.results[0].backend, *_figures(case.results[0].error))


def _heading(case: CaseResult) -> str:
    operands = f"{case.dtype}{list(case.shape)}"
    return one_line(f"{_call_text(case)} of {operands}, {count(case.values, 'value')}: {_STATUS_WORDS[case.status]}")


def _details(case: CaseResult) -> Iterator[str]:
    rows = [("against the reference", *_FIGURE_TITLES, "mean abs", "of bound", ""), *map(_result_row, case.results)]
    rows += [(" vs ".join(pair.backends), *_figures(pair), "", "", "") for pair in case.pairs]
    yield from aligned(rows)
    if case.pairs:
        yield f"nearest the reference: {_nearest_text(case)}"
    for result in case.results:
        if result.problem:
            yield f"{result.backend}: {result.problem}"
        elif worst := result.example:
            yield (
                f"{result.backend}: {result.outside:,} outside the bound; at {list(worst.index)} it gave "
                f"{worst.value!r} for {worst.expected!r} ± {worst.bound:.1e}"
            )


def _result_row(result: GradedResult) -> _Row:
    mean = used = "-"
    if result.mean_abs is not None and result.bound_used is not None:
        mean = f"{result.mean_abs:.1e}"
        used = f"{100 * result.bound_used:.3g}%"
    return (result.backend, *_figures(result.error), mean, used, _STATUS_WORDS[result.status])


def _figures(apart: DifferenceFigures | None) -> _Row:
    if apart is None:
        return ("-",) * len(_FIGURE_TITLES)
    differing = f"{apart.differing:,}"
    if apart.nonfinite:
        differing += f" ({apart.nonfinite:,} not finite)"
    ulp = "-" if apart.max_ulp is None else f"{apart.max_ulp:,}"
    return differing, ulp, f"{apart.max_abs:.1e}", f"{apart.max_rel:.1e}"


def _call_text(case: CaseResult) -> str:
    if case.axis is None:
        return f"{case.op}({case.input})"
    return f"{case.op}({case.input}, axis={case.axis})"


def _nearest_text(case: CaseResult) -> str:
    if len(case.results) > 1 and len(case.nearest) == len(case.results):
        return "all alike"
    return ", ".join(case.nearest) or "-"

"""The JSON of ops as terminal text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from reprotrack.report.columns import columns
from reprotrack.report.comparison import count, labelled, one_line

_WORDS = {"rounding": "rounding", "unclear": "UNCLEAR", "beyond": "LIKELY BUG", "unchecked": "not checked"}
_DETAILED = 3  # cases shown in full without --all
_SIZES = ("values differing", "max ULP", "max abs", "max rel")


def _sizes(apart: dict[str, Any] | None) -> tuple[str, ...]:
    if apart is None:
        return ("-",) * len(_SIZES)
    ulp = "-" if apart["max_ulp"] is None else f"{apart['max_ulp']:,}"
    differing = f"{apart['differing']:,}" + (f" ({apart['nonfinite']:,} not finite)" if apart["nonfinite"] else "")
    return differing, ulp, f"{apart['max_abs']:.1e}", f"{apart['max_rel']:.1e}"


def _call(case: dict[str, Any]) -> str:
    axis = "" if case["axis"] is None else f", axis={case['axis']}"
    return f"{case['op']}({case['input']}{axis})"


def _nearest(case: dict[str, Any]) -> str:
    return "all alike" if 1 < len(case["nearest"]) == len(case["results"]) else ", ".join(case["nearest"]) or "-"


def _complaints(case: dict[str, Any]) -> Iterator[str]:
    for result in case["results"]:
        if result["problem"]:
            yield f"{result['backend']}: {result['problem']}"
        elif worst := result["example"]:
            yield (
                f"{result['backend']}: {result['outside']:,} outside the bound; at {worst['index']} it gave "
                f"{worst['value']!r} for {worst['expected']!r} ± {worst['bound']:.1e}"
            )


def _details(case: dict[str, Any]) -> list[str]:
    values = count(case["values"], "value")
    heading = f"{_call(case)} of {case['dtype']}{case['shape']}, {values}: {_WORDS[case['status']]}"
    rows: list[tuple[str, ...]] = [("against the reference", *_SIZES, "mean abs", "of bound", "")]
    for result in case["results"]:
        mean = "-" if result["mean_abs"] is None else f"{result['mean_abs']:.1e}"
        used = "-" if result["bound_used"] is None else f"{100 * result['bound_used']:.3g}%"
        rows.append((result["backend"], *_sizes(result["error"]), mean, used, _WORDS[result["status"]]))
    rows += [(" vs ".join(pair["backends"]), *_sizes(pair), "", "", "") for pair in case["pairs"]]
    nearest = [f"nearest the reference: {_nearest(case)}"] if case["pairs"] else []
    return ["", one_line(heading), *columns(rows), *(f"  {line}" for line in (*nearest, *_complaints(case)))]


def _overview(cases: list[dict[str, Any]]) -> list[str]:
    rows: list[tuple[str, ...]] = [("Operation", "verdict", "furthest pair", *_SIZES, "nearest the reference")]
    for case in cases:
        pair = max(case["pairs"], key=lambda pair: pair["differing"], default=None)
        names = " vs ".join(pair["backends"]) if pair and pair["differing"] else "-"
        rows.append((_call(case), _WORDS[case["status"]], names, *_sizes(pair), _nearest(case)))
    return ["", *columns(rows, indent="")]


def _overview_without_pairs(cases: list[dict[str, Any]]) -> list[str]:
    rows: list[tuple[str, ...]] = [("Operation", "verdict", "against the reference", *_SIZES)]
    for case in cases:
        result: dict[str, Any] = next(iter(case["results"]), {"backend": "-", "error": None})
        rows.append((_call(case), _WORDS[case["status"]], result["backend"], *_sizes(result["error"])))
    return ["", *columns(rows, indent="")]


def _skipped(ops: dict[str, Any]) -> Iterator[str]:
    yield from (f"{backend['name']}: {backend['skipped']}" for backend in ops["backends"] if backend["skipped"])
    refused = defaultdict(list)
    for case in ops["operations"]:
        for skip in case["skipped"]:
            refused[skip["backend"], skip["reason"]].append(case["op"])
    yield from (
        f"{backend} for {', '.join(dict.fromkeys(names))}: {reason}" for (backend, reason), names in refused.items()
    )


def ops_text(ops: dict[str, Any], *, everything: bool = False) -> str:
    cases = ops["operations"]
    ran = [f"{b['name']} {b['version']} ({b['device']}{', TF32' * b['tf32']})" for b in ops["backends"] if b["version"]]
    lines = [
        f"{ops['verdict'].upper()}  {ops['reason']}",
        *labelled("Input", [ops["source"]]),
        *labelled("Backends", [", ".join(ran) or "none"]),
        *labelled("Skipped", _skipped(ops)),
        *labelled("Stopped", [f"{b['name']} {b['died']}" for b in ops["backends"] if b["died"]]),
        *labelled("Note", ops["notes"]),
    ]
    detailed = cases
    if len(cases) > _DETAILED and not everything:
        lines += _overview(cases) if any(case["pairs"] for case in cases) else _overview_without_pairs(cases)
        detailed = [case for status in ("beyond", "unclear") for case in cases if case["status"] == status][:_DETAILED]
    lines += [line for case in detailed for line in _details(case)]
    steps = ["add --all, or --op NAME, for every backend and pair"] if len(detailed) < len(cases) else []
    if any(case["status"] == "unclear" for case in cases):
        steps.append("add --dtype float64: rounding then shrinks, and a bug does not")
    return "\n".join([*lines, *([""] if steps else []), *labelled("Next", steps)])

"""Runs every case on every backend, then judges the results."""

from __future__ import annotations

import itertools
import math
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from reprotrack.checks.child import Answer, Call, run_calls
from reprotrack.checks.ops.cases import Case, OpsPlan, make_cases
from reprotrack.checks.ops.formats import Format, Values
from reprotrack.checks.ops.judge import Judge, apart
from reprotrack.checks.ops.result import BackendState, CaseResult, OpsResult
from reprotrack.checks.ops.table import ALONG_AXIS, BACKENDS, DEFAULT_BACKENDS, REDUCTIONS
from reprotrack.checks.outcome import Verdict

BACKEND_SECONDS = 3600  # Jittor's first import compiles its core


def _write_cases(cases: Sequence[Case], folder: Path) -> list[dict[str, object]]:
    paths: dict[Values, str] = {}
    for values in (values for case in cases for values in case.inputs):
        if values not in paths:
            paths[values] = str(folder / f"input-{len(paths)}.npy")
            np.save(paths[values], values.stored, allow_pickle=False)
    return [
        {"op": c.op, "inputs": [paths[x] for x in c.inputs], "dtype": c.dtype, "axis": c.axis, "keepdim": c.keepdim}
        for c in cases
    ]


def _state(name: str, answer: Answer, cases: Sequence[Case]) -> BackendState:
    if not answer.get("ready"):
        return BackendState(name, skipped=answer.get("unavailable") or f"cannot start: {answer.problem}")
    done = len(answer.all("case"))
    died = f"in {cases[done].op}: {answer.problem}" if done < len(cases) else None
    return BackendState(name, **answer.get("ready"), died=died)


def _judge_case(case: Case, replies: Mapping[BackendState, Mapping[str, str]]) -> CaseResult:
    judge, results, judgements = Judge(case), {}, {}
    for backend, reply in replies.items():
        if "path" in reply:
            result = Values(np.load(reply["path"], allow_pickle=False), reply["dtype"])
            judgements[backend.name] = judge.judge(result, tf32=backend.tf32)
            if judgements[backend.name].problem is None:
                results[backend.name] = result
    return CaseResult(
        case.op,
        case.label,
        case.dtype,
        case.inputs[0].stored.shape,
        case.axis if case.op in (*REDUCTIONS, *ALONG_AXIS) else None,
        math.prod(judge.shape),
        judgements,
        {backend.name: reply["refusal"] for backend, reply in replies.items() if "refusal" in reply},
        {(a, b): apart(results[a], results[b]) for a, b in itertools.combinations(results, 2)},
    )


def _culprits(cases: Sequence[CaseResult], status: str) -> str:
    found = [f"{case.op} on {name}" for case in cases for name, one in case.judgements.items() if one.status == status]
    found = list(dict.fromkeys(found))
    return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")


def _verdict(
    plan: OpsPlan, named: Sequence[str], backends: Sequence[BackendState], cases: Sequence[CaseResult]
) -> tuple[Verdict, str]:
    if beyond := _culprits(cases, "beyond"):
        return "failed", f"beyond rounding, likely a bug: {beyond}"
    if unclear := _culprits(cases, "unclear"):
        return "inconclusive", f"too far off to clear, but rounding could do it: {unclear}"
    checked = [case for case in cases if case.status]
    for backend in backends:
        if backend.died:
            return "inconclusive", f"{backend.name} stopped {backend.died}"
    if not checked:
        return "inconclusive", "no value was checked"
    if missed := [name for name in named if not any(name in case.judgements for case in checked)]:
        return "inconclusive", f"asked for, but not checked: {', '.join(missed)}"
    if missed := [op for op in plan.operations if not any(case.op == op for case in checked)]:
        return "inconclusive", f"asked for, but not checked: {', '.join(missed)}"
    return "passed", "every result is within ordinary rounding of the reference"


def survey(
    plan: OpsPlan,
    backends: Sequence[str] = (),
    interpreters: Mapping[str, str] | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> OpsResult:
    """Backends that are named, or whose framework has an interpreter of its own, must run for a pass."""
    names, interpreters = list(backends or DEFAULT_BACKENDS), interpreters or {}
    cases, notes = make_cases(plan)
    with tempfile.TemporaryDirectory(prefix="reprotrack-") as folder:
        work = {"cases": _write_cases(cases, Path(folder)), "folder": folder, "tf32": plan.tf32}
        calls = [
            Call(
                "reprotrack.checks.ops.backends:run_cases",
                {"name": name, **work},
                python=interpreters.get(BACKENDS[name], sys.executable),
                timeout=BACKEND_SECONDS,
            )
            for name in names
        ]
        progress(f"running {len(cases)} case{'s' * (len(cases) != 1)} on {', '.join(names)}")
        answers = run_calls(calls, at_once=2)
        replies = {_state(name, answer, cases): answer.all("case") for name, answer in zip(names, answers, strict=True)}
        results = tuple(
            _judge_case(case, {backend: sent[number] for backend, sent in replies.items() if number < len(sent)})
            for number, case in enumerate(cases)
        )
    if any(case.dtype == "float64" for case in cases) and not Format("float64").reference_is_wider:
        notes.append("this platform has no type wider than float64, so its bounds are doubled")
    named = backends or [name for name in names if BACKENDS[name] in interpreters and not name.endswith("-cuda")]
    source = plan.file or f"generated input, seed {plan.seed}"
    return OpsResult(*_verdict(plan, named, list(replies), results), source, tuple(replies), results, tuple(notes))

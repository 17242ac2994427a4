"""Runs every case on every backend, grades the results, and decides the verdict."""

from __future__ import annotations

import itertools
import math
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from reprotrack.checks.ops.backends import BackendMissing, BackendReady, CaseReply, CaseRequest, run_cases
from reprotrack.checks.ops.cases import OpCase, OpsPlan, make_cases
from reprotrack.checks.ops.catalogue import DEFAULT_BACKENDS, FRAMEWORK_OF, WITH_AXIS, asks_for_cuda
from reprotrack.checks.ops.formats import FloatFormat, TypedArray
from reprotrack.checks.ops.grading import Grader, difference_between
from reprotrack.launch.isolated_call import CallOutcome, IsolatedCall, run_calls
from reprotrack.report.wording import count
from reprotrack.results.checks import CheckVerdict
from reprotrack.results.ops import (
    GRADES,
    BackendPair,
    BackendState,
    CaseResult,
    Grade,
    GradedResult,
    OpsResult,
    SkippedBackend,
)
from reprotrack.text import first_few

_BACKEND_MESSAGES = (BackendReady, BackendMissing, CaseReply)
_BACKEND_SECONDS = 3600  # Jittor's first import compiles its core
_CULPRITS_NAMED = 3


@dataclass(frozen=True)
class _BackendRun:
    state: BackendState
    replies: Sequence[CaseReply] = ()  # fewer than there are cases, if it died


def survey(
    plan: OpsPlan, backends: Sequence[str], interpreters: Mapping[str, str], progress: Callable[[str], None]
) -> OpsResult:
    """With no `backends`, the default ones run. `interpreters` are by framework.

    Backends that are named, or whose framework has an interpreter of its own, must run for a pass.
    """
    names = backends or DEFAULT_BACKENDS
    cases, notes = make_cases(plan)
    with tempfile.TemporaryDirectory(prefix="reprotrack-") as folder:
        requests = write_requests(cases, Path(folder))
        calls = []
        for name in names:
            work = partial(run_cases, name=name, cases=requests, folder=folder, tf32=plan.tf32)
            python = interpreters.get(FRAMEWORK_OF[name], sys.executable)
            calls.append(IsolatedCall(work, _BACKEND_MESSAGES, python=python, timeout=_BACKEND_SECONDS))
        progress(f"running {count(len(cases), 'case')} on {', '.join(names)}")
        outcomes = run_calls(calls, at_once=2)
        runs = [_backend_run(name, outcome, cases) for name, outcome in zip(names, outcomes, strict=True)]
        results = tuple(_grade_case(case, number, runs) for number, case in enumerate(cases))
    if any(case.dtype == "float64" for case in cases) and not FloatFormat("float64").reference_is_wider:
        notes.append("this platform has no type wider than float64, so its bounds are doubled")

    with_interpreter = [name for name in names if FRAMEWORK_OF[name] in interpreters and not asks_for_cuda(name)]
    states = tuple(run.state for run in runs)
    verdict, reason = _verdict(results, states, backends or with_interpreter, plan.operations)
    source = plan.file or f"generated input, seed {plan.seed}"
    return OpsResult(verdict, reason, source, states, results, tuple(notes))


def write_requests(cases: Sequence[OpCase], folder: Path) -> list[CaseRequest]:
    """Cases that share an operand share its file."""
    files: dict[TypedArray, str] = {}
    requests = []
    for case in cases:
        for array in case.inputs:
            if array not in files:
                files[array] = str(folder / f"input-{len(files)}.npy")
                np.save(files[array], array.stored, allow_pickle=False)
        input_files = tuple(files[array] for array in case.inputs)
        requests.append(CaseRequest(case.op, input_files, case.dtype, case.axis, case.keepdim))
    return requests


def _backend_run(name: str, outcome: CallOutcome, cases: Sequence[OpCase]) -> _BackendRun:
    if missing := outcome.last(BackendMissing):
        return _BackendRun(BackendState(name, skipped=missing.reason))
    ready = outcome.last(BackendReady)
    if ready is None:
        return _BackendRun(BackendState(name, skipped=f"cannot start: {outcome.problem}"))
    replies = outcome.all(CaseReply)
    died = None
    if len(replies) < len(cases):
        died = f"in {cases[len(replies)].op}: {outcome.problem}"
    return _BackendRun(BackendState(name, ready.version, ready.device, ready.tf32, died=died), replies)


def _grade_case(case: OpCase, number: int, runs: Sequence[_BackendRun]) -> CaseResult:
    grader = Grader(case)
    results: list[GradedResult] = []
    skipped: list[SkippedBackend] = []
    comparable: dict[str, TypedArray] = {}
    for run in runs:
        if number >= len(run.replies):
            continue
        backend = run.state.name
        reply = run.replies[number]
        if reply.refusal is not None:
            skipped.append(SkippedBackend(backend, reply.refusal))
            continue
        array = TypedArray(np.load(reply.file, allow_pickle=False), reply.dtype)
        graded = grader.grade(backend, array, tf32=run.state.tf32)
        results.append(graded)
        if graded.problem is None:
            comparable[backend] = array
    values = math.prod(grader.result_shape)
    return CaseResult(
        op=case.op,
        input=case.label,
        dtype=case.dtype,
        shape=case.inputs[0].shape,
        axis=case.axis if case.op in WITH_AXIS else None,
        values=values,
        status=_worst_grade(results, values),
        nearest=_nearest(results),
        results=tuple(results),
        skipped=tuple(skipped),
        pairs=_pairs(comparable),
    )


def _worst_grade(results: Sequence[GradedResult], values: int) -> Grade | Literal["unchecked"]:
    worst = max((result.status for result in results), key=GRADES.index, default=None)
    if worst is None or (worst == "rounding" and not values):
        return "unchecked"
    return worst


def _nearest(results: Sequence[GradedResult]) -> tuple[str, ...]:
    errors = {result.backend: result.mean_abs or 0 for result in results if result.status == "rounding"}
    least = min(errors.values(), default=0)
    return tuple(backend for backend, error in errors.items() if error == least)


def _pairs(arrays: Mapping[str, TypedArray]) -> tuple[BackendPair, ...]:
    return tuple(
        BackendPair.of(difference_between(arrays[one], arrays[other]), backends=(one, other))
        for one, other in itertools.combinations(arrays, 2)
    )


def _verdict(
    cases: Sequence[CaseResult], states: Sequence[BackendState], needed: Sequence[str], needed_ops: Sequence[str]
) -> tuple[CheckVerdict, str]:
    """`needed` are the backends, and `needed_ops` the operations, without which there is no pass."""
    if beyond := _culprits(cases, "beyond"):
        return "failed", f"beyond rounding, likely a bug: {beyond}"
    if unclear := _culprits(cases, "unclear"):
        return "inconclusive", f"too far off to clear, but rounding could do it: {unclear}"
    for state in states:
        if state.died:
            return "inconclusive", f"{state.name} stopped {state.died}"
    checked = [case for case in cases if case.status != "unchecked"]
    if not checked:
        return "inconclusive", "no value was checked"
    checked_backends = {result.backend for case in checked for result in case.results}
    checked_ops = {case.op for case in checked}
    missed_backends = [backend for backend in needed if backend not in checked_backends]
    missed_ops = [op for op in needed_ops if op not in checked_ops]
    if missed_backends or missed_ops:
        return "inconclusive", f"asked for, but not checked: {', '.join(missed_backends or missed_ops)}"
    return "passed", "every result is within ordinary rounding of the reference"


def _culprits(cases: Sequence[CaseResult], grade: Grade) -> str:
    """Such as "sum on cupy, exp on jax". Empty if no result has this grade."""
    found = [f"{case.op} on {result.backend}" for case in cases for result in case.results if result.status == grade]
    return first_few(found, _CULPRITS_NAMED)

"""Replays the first divergent step on both sides with every ATen call digested, and reads the two logs."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from reprotrack.observed.trial.tracer import LOG, MOST_CALLS
from reprotrack.results.comparison import Divergence
from reprotrack.results.explanation import Operator, OperatorSide, Side

Row = dict[str, Any]
Kind = Literal["output", "random", "operator", "input"]
# Runs one side with the tracer. Returns the folder of its log, and whether it gave the digests that it gives untraced.
Replay = Callable[[Side, dict[str, Any]], tuple[Path, bool]]

_SHOWN_INPUTS = 6


@dataclass(frozen=True)
class Traced:
    operator: Operator | None
    notes: tuple[str, ...] = ()
    faithful: bool = True


def find_operator(at: Divergence, replay: Replay, cwd: str, *, may_start_early: bool) -> Traced:
    """Takes two replays, or three where the first could not keep every output."""
    early = may_start_early and at.step == 0 and at.phase in ("init", "input", "watch")
    options = {"step": at.step, "trace": at.trace, "early": early}
    first, first_faithful = replay("baseline", {**options, "peer": None})
    if not (first / LOG).exists():
        return Traced(None, ("No operator is named: the step could not be traced.",))
    second, second_faithful = replay("candidate", {**options, "peer": str(first)})
    if not (second / LOG).exists():
        return Traced(None, ("No operator is named: the step could not be traced.",))
    baseline, candidate = _read(first), _read(second)
    mismatch = candidate["mismatch"]
    if mismatch and not mismatch["peer_kept"]:
        third, _ = replay("baseline", {**options, "peer": str(second)})
        again = _read(third)["mismatch"] if (third / LOG).exists() else None
        if again and again["peer_call"] == mismatch["call"]:
            mismatch = {**mismatch, "size": again.get("size"), "errors": again.get("errors", [])[::-1]}

    faithful = first_faithful and second_faithful
    notes = [] if faithful else ["Tracing changed the digests, so the operator is that of the traced runs."]
    operator = _judge(at, baseline["calls"], candidate["calls"], mismatch, cwd)
    if operator is None and len(candidate["calls"]) >= MOST_CALLS:
        notes = [f"No operator is named: the first {MOST_CALLS:,} calls of the step agree, and no more are traced."]
    elif operator is None and faithful:
        notes = ["No operator is named: the difference was there before torch computed anything from it."]
    elif operator is None:
        notes = ["No operator is named: tracing changed the digests, and the traced runs agree."]
    return Traced(operator, tuple(notes), faithful)


def _read(folder: Path) -> dict[str, Any]:
    return json.loads((folder / LOG).read_text(encoding="utf-8"))


def _judge(
    at: Divergence, baseline: list[Row], candidate: list[Row], mismatch: Row | None, cwd: str
) -> Operator | None:
    theirs, ours = _origin(baseline, candidate, at.baseline_digest), _origin(candidate, baseline, at.candidate_digest)
    if mismatch and (ours is None or mismatch["call"] <= ours["number"]):
        theirs, ours = baseline[mismatch["peer_call"]], candidate[mismatch["call"]]
        found = _operator(at, "random" if ours["random"] else "output", theirs, ours, cwd)
        return _with_errors(replace(found, **(mismatch.get("size") or {})), mismatch.get("errors"))
    if not (ours and theirs):
        return None
    return _operator(at, "input" if ours["name"] == theirs["name"] else "operator", theirs, ours, cwd)


def _origin(calls: list[Row], other: list[Row], digest: int) -> Row | None:
    """The first call, among those that the tensor `digest` came from, whose result the other run never had."""
    shared = {seen for call in other for seen in (*call["inputs"], *call["outputs"])}
    wanted, origin = {digest}, None
    for call in reversed(calls):
        if wanted.intersection(call["outputs"]).difference(call["inputs"]):
            wanted.update(set(call["inputs"]) - shared)
            origin = origin if call["view"] else call
    return origin


def _operator(at: Divergence, kind: Kind, a: Row, b: Row, cwd: str) -> Operator:
    forms = b["forms"]
    if kind == "input" and len(a["forms"]) == len(forms):
        forms = [y if x == y else f"{x} → {y}" for x, y in zip(a["forms"], forms, strict=True)]
    inputs = forms[:_SHOWN_INPUTS] + ["…"] * (len(forms) > _SHOWN_INPUTS)
    if kind == "input":
        scalars = [f"{x} → {y}" for x, y in zip(a["scalars"], b["scalars"], strict=False) if x != y]
        inputs += list(dict.fromkeys(scalars))[:_SHOWN_INPUTS]
    source = code = None
    if b["line"]:
        path, number, code = b["line"]
        source = f"{os.path.relpath(path, cwd) if Path(path).is_relative_to(cwd) else path}:{number}"
    baseline, candidate = (OperatorSide(row["name"], tuple(row.get("kernels", ()))) for row in (a, b))
    return Operator(at.step, kind, baseline, candidate, source, code or None, b["backward"], tuple(inputs))


def _with_errors(operator: Operator, errors: list[float] | None) -> Operator:
    if not errors or not all(map(math.isfinite, errors)):
        return operator
    a, b = errors
    return replace(
        operator,
        baseline=replace(operator.baseline, error=a),
        candidate=replace(operator.candidate, error=b),
        nearer="neither" if a == b else "baseline" if a < b else "candidate",
    )

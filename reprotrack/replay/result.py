"""What `explain` asks, reports while it works, and answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal["identical", "confirmed", "nondeterministic", "unexplained", "not_reproduced", "out_of_budget"]
Side = Literal["baseline", "candidate"]
Purpose = Literal["control", "search", "reverse", "remedy", "operator"]


@dataclass(frozen=True)
class Budget:
    """Every rerun counts, those for the operator included."""

    trials: int = 40
    seconds: float = 3600.0
    trial_seconds: float | None = None  # by default ten times what the recorded runs took, and at least five minutes
    steps: int | None = None  # only this many steps have to match; by default all that both runs have


DEFAULT_BUDGET = Budget()


@dataclass(frozen=True)
class Proposal:
    """All that any trial may run or set, for the user to accept. Secrets appear as the record spells them."""

    cwd: str
    commands: tuple[tuple[str, ...], ...]  # the candidate's, then the baseline's if it is another
    variables: tuple[tuple[str, str], ...]  # name and value, where this shell does not already have that value
    files: tuple[tuple[str, str], ...]  # the path that a trial sees, and the copy that it reads in its place
    settings: tuple[str, ...]  # what is set or imported inside the process
    unshielded: str  # what trials can still change
    budget: Budget


@dataclass(frozen=True)
class Change:
    """A fact that differs. None stands for a fact that one side lacks."""

    id: str
    category: str
    baseline: str | None
    candidate: str | None


@dataclass(frozen=True)
class Cause(Change):
    effects: tuple[Change, ...] = ()  # other facts that went back with it
    step: int | None = None  # the first step that differs when this alone is left as the candidate has it


@dataclass(frozen=True)
class Untested(Change):
    why: str = ""


@dataclass(frozen=True)
class Trial:
    number: int
    purpose: Purpose
    side: Side  # the run that was rebuilt
    changes: tuple[str, ...]  # the facts set to the other side's values, or the remedies applied
    stop_after: int | None  # None for a whole run
    result: str  # in words; empty while it runs
    seconds: float = 0.0


@dataclass(frozen=True)
class Noise:
    """Where a run disagrees with its own rerun."""

    side: Side
    step: int
    phase: str
    site: str
    kind: Literal["generator", "hash", "kernel", "unknown"]
    source: str  # in words
    remedies: tuple[str, ...] = ()  # the smallest set found that makes two reruns agree


@dataclass(frozen=True)
class Operator:
    """The first operator call that tells the runs apart. Pairs are (baseline, candidate)."""

    step: int
    # Equal inputs and another output; the same, from an operator that draws; another operator; other inputs.
    kind: Literal["output", "random", "operator", "input"]
    names: tuple[str, str]
    source: str | None  # "file:line" in the user's code
    code: str | None  # that line
    backward: bool
    inputs: tuple[str, ...]  # such as "float32[8, 16]"
    kernels: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    total: int | None = None
    differing: int | None = None
    max_ulp: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    errors: tuple[float, float] | None = None  # root mean square, against the same call in float64
    nearer: Side | Literal["neither"] | None = None


@dataclass(frozen=True)
class Explanation:
    outcome: Outcome
    summary: str  # one or two sentences
    baseline: str  # the runs' names
    candidate: str
    causes: tuple[Cause, ...] = ()  # empty unless the outcome is "confirmed"
    cleared: tuple[Change, ...] = ()
    remaining: tuple[Untested, ...] = ()
    trials: tuple[Trial, ...] = ()
    noise: Noise | None = None
    operator: Operator | None = None
    fix: tuple[str, ...] = ()  # what to do next, one action a line
    notes: tuple[str, ...] = ()
    interrupted: bool = False  # by Ctrl-C

    @property
    def answered(self) -> bool:
        return self.outcome in ("identical", "confirmed", "nondeterministic")


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    """The public JSON, which is also what report/ renders. docs/explain.md describes each field."""
    noise, operator = explanation.noise, explanation.operator
    return {
        "outcome": explanation.outcome,
        "summary": explanation.summary,
        "baseline": explanation.baseline,
        "candidate": explanation.candidate,
        "causes": [
            {**_change(cause), "step": cause.step, "effects": [_change(effect) for effect in cause.effects]}
            for cause in explanation.causes
        ],
        "cleared": [_change(change) for change in explanation.cleared],
        "remaining": [{**_change(change), "reason": change.why} for change in explanation.remaining],
        "trials": len(explanation.trials),
        "trial_log": [_trial(trial) for trial in explanation.trials],
        "noise": noise and _noise(noise),
        "operator": operator and _operator(operator),
        "fix": list(explanation.fix),
        "notes": list(explanation.notes),
        "interrupted": explanation.interrupted,
    }


def _change(change: Change) -> dict[str, Any]:
    return {"id": change.id, "category": change.category, "baseline": change.baseline, "candidate": change.candidate}


def _trial(trial: Trial) -> dict[str, Any]:
    return {
        "number": trial.number,
        "purpose": trial.purpose,
        "side": trial.side,
        "changes": list(trial.changes),
        "stop_after": trial.stop_after,
        "result": trial.result,
        "seconds": round(trial.seconds, 2),
    }


def _noise(noise: Noise) -> dict[str, Any]:
    return {
        "side": noise.side,
        "step": noise.step,
        "phase": noise.phase,
        "site": noise.site,
        "kind": noise.kind,
        "source": noise.source,
        "remedies": list(noise.remedies),
    }


def _operator(operator: Operator) -> dict[str, Any]:
    errors = operator.errors or (None, None)
    sides = {
        side: {"name": operator.names[index], "kernels": list(operator.kernels[index]), "error": errors[index]}
        for index, side in enumerate(("baseline", "candidate"))
    }
    return {
        "step": operator.step,
        "kind": operator.kind,
        "source": operator.source,
        "code": operator.code,
        "backward": operator.backward,
        "inputs": list(operator.inputs),
        **sides,
        "total": operator.total,
        "differing": operator.differing,
        "max_ulp": operator.max_ulp,
        "max_abs": operator.max_abs,
        "max_rel": operator.max_rel,
        "nearer": operator.nearer,
    }

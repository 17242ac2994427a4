"""What `explain` asks, reports while it works, and answers.

An Explanation is public as JSON, field for field. docs/explain.md describes it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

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
    reason: str = ""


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
class OperatorSide:
    """The call as one run made it."""

    name: str
    kernels: tuple[str, ...] = ()
    error: float | None = None  # root mean square, against the same call in float64


@dataclass(frozen=True)
class Operator:
    """The first operator call that tells the runs apart."""

    step: int
    # Equal inputs and another output; the same, from an operator that draws; another operator; other inputs.
    kind: Literal["output", "random", "operator", "input"]
    baseline: OperatorSide
    candidate: OperatorSide
    source: str | None  # "file:line" in the user's code
    code: str | None  # that line
    backward: bool
    inputs: tuple[str, ...]  # such as "float32[8, 16]"
    total: int | None = None
    differing: int | None = None
    max_ulp: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None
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
    trials: int = 0  # how many there are in the log
    trial_log: tuple[Trial, ...] = ()
    noise: Noise | None = None
    operator: Operator | None = None
    fix: tuple[str, ...] = ()  # what to do next, one action a line
    notes: tuple[str, ...] = ()
    interrupted: bool = False  # by Ctrl-C

    @property
    def answered(self) -> bool:
        return self.outcome in ("identical", "confirmed", "nondeterministic")

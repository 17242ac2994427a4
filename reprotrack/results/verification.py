"""What `verify` answers. A Verification is public as JSON, field for field; docs/verify.md describes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from reprotrack.results.comparison import Side
from reprotrack.results.trial import Trial

Judgement = Literal["identical", "rounding", "beyond_rounding", "undecided"]
FaultKind = Literal[
    "mathematics",  # the runs differ even without rounding
    "precision",  # one run's own result is further from its mathematics than its dtypes allow
]

EXIT_CODES = {"identical": 0, "rounding": 0, "beyond_rounding": 1, "undecided": 3}


@dataclass(frozen=True)
class Origin:
    """Where one run computes a site."""

    site: str  # that run's name for it
    module: str | None = None  # as torch prints it
    source: str | None = None  # "file:line" in the user's code
    code: str | None = None  # that line


@dataclass(frozen=True)
class FirstFault:
    """The first site at which more than rounding shows."""

    step: int
    phase: str
    site: str
    relative_error: float  # in the L2 norm
    rounding_explains: float  # the relative error that rounding could have caused there
    side: Side | None = None  # the run that loses precision, or whose record this machine does not repeat
    factor: float | None = None  # the candidate's values are this many times the baseline's
    factor_of: str | None = None  # which values, in words
    inside: str | None = None  # for an argument, the module whose code computed it
    between: tuple[str, ...] = ()  # for a gradient, the modules that it passed since the last one that agrees
    baseline: Origin | None = None
    candidate: Origin | None = None


@dataclass(frozen=True)
class Rounding:
    """What a judgement of "rounding" rests on. Each number is a relative error at a typical output."""

    baseline_format: str  # the coarsest that the run openly computes in: a dtype, or "TF32"
    candidate_format: str
    baseline_error: float  # against its own wide rerun
    candidate_error: float
    without_rounding: float  # between the two wide reruns
    smallest_fault: float  # other mathematics of this size would have shown
    smallest_kernel_fault: float  # and so would a kernel that is off by this much


@dataclass(frozen=True)
class Verification:
    judgement: Judgement
    summary: str  # one or two sentences
    baseline: str  # the runs' names
    candidate: str
    kind: FaultKind | None = None
    first: FirstFault | None = None
    steps_checked: int = 0
    first_step_checked: int = 0
    calls_checked: int | None = None  # of the outermost modules, if the only step was too long to check whole
    steps: int = 0  # that both runs have
    checked_to_the_end: bool = False  # of both scripts, with what they save last
    wide_dtype: str | None = None  # None if nothing was rerun
    rounding: Rounding | None = None
    notes: tuple[str, ...] = ()
    next: tuple[str, ...] = ()  # what to do, one action a line
    trials: int = 0
    trial_log: tuple[Trial, ...] = ()
    interrupted: bool = False  # by Ctrl-C

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.judgement]

"""What a probe writes down for `verify`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

from reprotrack.numerics.dtypes import DTYPES

FORWARDS_CALLS = True  # see origins.py

TF32 = "TF32"  # float32 whose products are taken with the precision of float16
BY_HAND = "backward"  # the path of what the recorder takes around a backward pass, until an optimizer has stepped
LOG_PATTERN = "probe-*.json"


def roundoff(number_format: str) -> float:
    """The largest relative error of one rounding to a dtype or to TF32. It is 0 for integers."""
    dtype = DTYPES.get("float16" if number_format == TF32 else number_format)
    return 2.0 ** -(dtype.mantissa + 1) if dtype and dtype.kind == "float" else 0.0


def coarser(one: str, other: str) -> str:
    return max(one, other, key=roundoff)


@dataclass(frozen=True)
class Summary:
    """A few numbers that stand for a tensor of any size. summaries.py says how they are made."""

    squares: float  # the sum, over the finite values
    nonfinite: int  # masks such as -1e9 count among them
    sketch: list[float]  # linear, and depends on each value's position
    bag: list[float]  # depends on the values alone, and adds up over the parts of a tensor


@dataclass
class Probed:
    """One value at one site."""

    trace: str
    step: int
    phase: str
    name: str
    path: str
    no_grad: bool
    call: int  # how often the site was seen earlier in the step
    outer_call: int  # how many outermost module calls had begun in the step
    shape: list[int]
    dtype: str
    summary: Summary
    inner: bool = False  # of a module inside another
    file: str = ""  # that a saved value went into
    # From an exact run:
    declared: str = ""  # the coarsest format that the script has openly computed in, on the way here
    unwidened: str = ""  # the coarsest dtype of any work so far that could not be done in the wide dtype
    inside: str = ""  # the module that made this call
    line: str = ""  # "FILE:NUMBER" in the user's code
    # From a run that follows:
    error: float | None = None  # the L2 distance from the native run's value; None if that had another shape
    drew: bool = False  # random numbers were drawn since the last value that was taken over
    chose: bool = False  # so was a discrete choice, such as a maximum, among values that rounding may reorder

    @property
    def content(self) -> int:
        """Equal for equal tensors, such as a frozen weight in each step."""
        return hash((self.dtype, *self.shape, self.summary.squares, self.summary.nonfinite, *self.summary.sketch))

    @property
    def key(self) -> str:
        """Equal for the same value in every rerun of one side, and unique within a trace."""
        return value_key(self.step, self.phase, self.name, self.path, self.no_grad, self.call)


def value_key(step: int, phase: str, name: str, path: str, no_grad: bool, call: int) -> str:
    return f"{step} {phase} {name} {path} {no_grad} {call}"


@dataclass(frozen=True)
class ModuleInfo:
    text: str  # as torch prints it, without its children
    line: str  # its `forward` if that is the user's, and else where the user's code built it


@dataclass
class ProbeLog:
    """Of one process."""

    values: list[Probed] = field(default_factory=list)
    modules: dict[str, ModuleInfo] = field(default_factory=dict)  # by name
    code: dict[str, str] = field(default_factory=dict)  # the text of each line that is named
    unwidened: list[str] = field(default_factory=list)  # in words
    cut_at_call: int | None = None  # the last step was ended after this many outermost calls


def write_log(folder: str, trace: str, log: ProbeLog) -> None:
    with open(os.path.join(folder, LOG_PATTERN.replace("*", trace)), "w", encoding="utf-8") as file:
        json.dump(asdict(log), file)


def read_log(path: str | os.PathLike[str]) -> ProbeLog:
    with open(path, encoding="utf-8") as file:
        fields = json.load(file)
    fields["values"] = [Probed(**{**value, "summary": Summary(**value["summary"])}) for value in fields["values"]]
    fields["modules"] = {name: ModuleInfo(**info) for name, info in fields["modules"].items()}
    return ProbeLog(**fields)

"""Where a tensor was seen, and in what form."""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple, Tuple

from reprotrack.backports import removeprefix

# What a run ships: values as they were saved, and at its end the state of each model and the files that it wrote.
RESULT_PHASES = ("saved", "final", "file")
# A differing digest in one of these phases is a divergence.
JUDGED_PHASES = (
    *("init", "input", "forward", "loss", "gradient", "parameter", "buffer", "optimizer", "watch"),
    *("saved", "final"),
)
# These are evidence about a divergence, never one themselves: an unseeded generator that nothing draws from, an
# option that changes no bit, or a log that holds the time must not make equal runs differ.
CONTEXT_PHASES = ("argument", "generator", "hyperparameter", "file")
PHASES = JUDGED_PHASES + CONTEXT_PHASES

NEVER_CALLED = "never called"  # the path of a final value whose module no site shows
# The "dtype" of a written file says how its bytes were hashed, and its shape is their number.
WHOLE_FILE, SAMPLED_FILE = "bytes", "sample"
# The path and the "dtype" of a second digest, of the values that were saved into the file. Its shape is their step.
SAVED_VALUES = "saved values"
MAIN_MODEL = "(model)"
# Each has a place for class weights. While that is empty, all modules of one class have one name.
WEIGHABLE_LOSSES = (
    *("CrossEntropyLoss", "NLLLoss", "BCELoss", "BCEWithLogitsLoss", "MultiLabelSoftMarginLoss", "MultiMarginLoss"),
)
# The "dtype" of a site whose 64 bits are a float64 (a learning rate) and not a digest.
PLAIN_VALUE = "value"

Identity = Tuple[str, str, str, bool]  # a site's phase, name, path and no_grad


class Site(NamedTuple):
    phase: str
    name: str  # module or parameter path
    path: str = ""  # within a nested input or output, such as "[0].logits"
    no_grad: bool = False  # validation and inference are counted apart from training
    detail: bool = False  # recorded in some steps only
    replicated: bool = False  # every rank should hold the same bits
    added: bool = False  # format 1 has no such site, so it plays no part against a record of that format
    file: str = ""  # where a saved value went, if that is known

    @property
    def identity(self) -> Identity:
        """What must be equal, with the step and the call number, for two runs' sites to be the same site."""
        return self[:4]

    @property
    def judged(self) -> bool:
        return self.phase not in CONTEXT_PHASES


class Form(NamedTuple):
    dtype: str  # torch's name without the prefix
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return prod(self.shape)


def sample_stride(numel: int, count: int) -> int:
    """A sample is elements 0, stride, 2 * stride... in row-major order.

    The stride shares no factor with the size, so a sample does not sit in one column.
    """
    stride = max(1, numel // max(1, count))
    while stride > 1 and gcd(stride, numel) > 1:
        stride -= 1
    return stride


def site_label(name: str, path: str, file: str = "") -> str:
    """A site with its path: `encoder[0].logits`, `fc.weight (backward)`, `best.pt (model.fc.weight)`."""
    if file:
        name, path = file, removeprefix(path, ".")
        return f"{name} ({path})" if path else name
    if not path or path.startswith(("[", ".")):
        return name + path
    return f"{name} ({path})"

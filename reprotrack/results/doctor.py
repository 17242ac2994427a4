"""What `doctor` answers. A DoctorResult is public as JSON, field for field. docs/checks.md describes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from reprotrack.results.checks import CheckVerdict, DifferenceFigures

# "ok" and "note" do not matter. A warning can change numbers or break later. What has failed is broken now.
Severity = Literal["ok", "note", "warning", "failed"]


@dataclass(frozen=True)
class DoctorFinding:
    id: str
    status: Severity
    matters: bool = field(init=False)  # follows from the status
    summary: str
    advice: str = "Nothing to do."

    def __post_init__(self) -> None:
        object.__setattr__(self, "matters", self.status in ("warning", "failed"))


@dataclass(frozen=True)
class StackVersions:
    torch: str | None
    torch_cuda: str | None  # the CUDA that torch was built for
    cupy: str | None
    driver: str | None
    driver_cuda: str | None  # the newest CUDA that the driver supports


@dataclass(frozen=True)
class ProbedDevice:
    device: str  # as torch names it
    name: str | None = None
    memory: int | None = None  # bytes
    capability: str | None = None
    error: float | None = None  # relative, of the test computation
    problem: str | None = None  # why there is no error to give


@dataclass(frozen=True)
class LibraryCopy:
    """One file of cuDNN, cuBLAS, the CUDA runtime or NCCL."""

    library: str
    version: str | None
    path: str
    origin: str  # wheel, conda, system, or the variable that leads there
    loaded_by: tuple[str, ...]  # frameworks
    works: bool | None  # None where it loads, but there is no GPU to make a handle on
    problem: str | None


@dataclass(frozen=True)
class ImportOrderRun:
    """The MLP after one order of imports, measured against the first order that ran."""

    modules: tuple[str, ...]
    device: str | None = None
    output: tuple[float, ...] = ()
    difference: DifferenceFigures | None = None
    libraries_added: tuple[str, ...] = ()
    libraries_missing: tuple[str, ...] = ()
    problem: str | None = None

    @property
    def label(self) -> str:
        return " then ".join(self.modules)

    @property
    def loads_other_files(self) -> bool:
        return bool(self.libraries_added or self.libraries_missing)


@dataclass(frozen=True)
class DoctorResult:
    verdict: CheckVerdict
    versions: StackVersions
    findings: tuple[DoctorFinding, ...]
    devices: tuple[ProbedDevice, ...]
    libraries: tuple[LibraryCopy, ...]
    import_orders: tuple[ImportOrderRun, ...]

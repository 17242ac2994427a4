"""What passes between the supervisor and a worker."""

from __future__ import annotations

from dataclasses import dataclass

from reprotrack.checks.soak.plan import SoakPlan, TripDigests
from reprotrack.results.soak import Fault


@dataclass(frozen=True)
class WorkerTask:
    plan: SoakPlan
    device: int  # a CUDA index, or CPU
    fault_folder: str
    supervisor_pid: int  # a worker that outlives it stops


@dataclass(frozen=True)
class WorkerReady:
    name: str
    uuid: str | None  # of a GPU
    platform: str  # digests can be compared only where this is equal


@dataclass(frozen=True)
class WorkerRefusal:
    """A ReprotrackError, such as a device that does not exist."""

    message: str
    slug: str


@dataclass(frozen=True)
class WorkerProgress:
    trips: int
    seconds: float
    max_error: float


@dataclass(frozen=True)
class WorkerNote:
    text: str


@dataclass(frozen=True)
class RoundDigests:
    """Sent once a round's first trip has been repeated."""

    round: int
    digests: TripDigests


@dataclass(frozen=True)
class FaultWasKept:
    folder: str


@dataclass(frozen=True)
class GpuCount:
    count: int


# A Fault is sent twice: at once, and again when the reruns have told more about it.
WORKER_MESSAGES = (WorkerReady, WorkerRefusal, WorkerProgress, WorkerNote, RoundDigests, Fault, FaultWasKept)

"""What is known of a run without opening its record."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class RunSummary:
    id: str  # the record's, not MLflow's
    name: str
    started: float
    status: str  # as in RunInfo; "damaged" for a folder that cannot be read
    folder: Path | None = None  # where the record is on this machine
    run_id: str | None = None  # MLflow's
    experiment_id: str | None = None

    # The rest is known only for runs that were read from the store.
    steps: int | None = None
    hash: str | None = None  # `Record.hash`; None unless the record is complete, so equal hashes mean identical
    environment_hash: str | None = None
    verdict: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)

    @property
    def ref(self) -> str:
        """A REF that means this run and no other."""
        return self.run_id or self.id

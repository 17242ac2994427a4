"""What all jobs of one audit share."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class AuditOptions:
    """What the user asked for, besides the suite."""

    bless: bool = False
    reason: str | None = None  # for the blessing
    platform: str | None = None  # in place of the device's model
    explain: bool = True


@dataclass(frozen=True)
class AuditContext:
    """It reaches a launcher's workers as a file, so it must hold no secret."""

    suite_name: str
    suite_file: str
    folder: str  # for logs and summaries
    stamp: str  # the time of the start, which ends each run's name
    parent_run_id: str | None  # None where the store could not be reached
    options: AuditOptions

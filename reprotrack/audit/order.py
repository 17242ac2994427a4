"""What every job of one audit shares. It reaches a launcher's workers as a file, so it holds no secret."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Order:
    suite: str  # its name
    suite_file: str
    folder: str  # for logs and summaries
    stamp: str  # ends each run's name
    parent: str | None  # the audit's run in MLflow; None where the store could not be reached
    bless: bool = False
    reason: str | None = None
    platform: str | None = None  # in place of the device's model
    explain: bool = True

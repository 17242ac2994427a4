"""What to record, and where."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprotrack.schema.run import DEFAULT_KEEP_BYTES


@dataclass(frozen=True)
class Plan:
    out: str | None = None  # the run folder; by default a new one under `home()`
    name: str | None = None
    baseline: str | None = None
    level: str = "default"
    keep_bytes: int = DEFAULT_KEEP_BYTES
    tags: dict[str, str] = field(default_factory=dict)

    # The rest is for reruns.

    # End the process, as if it had finished, once this step is written. The record gets the gap note "stopped-early".
    stop_after: int | None = None
    # Record only from the script's own Hydra job or `record()` block with this ordinal, not from start-up.
    only_block: int | None = None
    # A module whose `install(observer, argument)` runs in each Python process before any of the user's code.
    extension: str | None = None
    extension_argument: str = ""

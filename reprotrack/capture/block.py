"""What the recorder hands to the flusher."""

from __future__ import annotations

from reprotrack.numerics.digester import Entry
from reprotrack.numerics.recipe import Recipe


class Block:
    """One step's entries. The recorder only appends; the flusher takes from the front, so neither needs a lock."""

    __slots__ = ("ended", "entries", "flags", "keeps", "loss", "step")

    def __init__(self, step: int, flags: int) -> None:
        self.step, self.flags = step, flags
        self.entries: list[Entry] = []
        self.ended = 0.0  # on the monotonic clock
        self.loss: Recipe | None = None
        self.keeps = False  # otherwise only the loss has its bytes, for the row, and no tensor is stored

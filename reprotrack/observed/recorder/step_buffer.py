"""The steps recorded so far, on their way from the training thread to the flusher."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from reprotrack.observed.messages import say
from reprotrack.observed.recorder.coverage import Detail, Keeping
from reprotrack.observed.recorder.generators import Generators
from reprotrack.observed.torch.digester import Digester, Entries
from reprotrack.observed.torch.taps import DigestPlan, Tap
from reprotrack.schema.run import Note

_SAID_ALOUD = ("no-kernels", "mixed-devices")


class Block:
    """One step's entries. The recorder only appends; the flusher takes from the front, so neither needs a lock."""

    __slots__ = ("ended", "entries", "flags", "keeps", "loss", "step")

    def __init__(self, step: int, flags: int, keeps: bool) -> None:
        self.step, self.flags = step, flags
        self.keeps = keeps  # otherwise only the loss has its bytes, for the row, and no tensor is stored
        self.entries: Entries = []
        self.ended = 0.0  # on the monotonic clock
        self.loss: DigestPlan | None = None


class StepBuffer:
    def __init__(self, level: str, keep_bytes: int, on_step: Callable[[int], None]) -> None:
        self.level, self.detail = level, Detail(level)
        self._keeping = Keeping(keep_bytes)
        self.keep_all, self.keep_outputs = self._keeping.choose(0, keep_bytes)
        self.block = Block(0, self.detail.flags(0), self.keep_outputs)
        self.ended: deque[Block] = deque()
        self.noted: dict[str, Note] = {}
        self.unwritten_notes: deque[Note] = deque()
        self.digester = Digester(self._keeping.whole_limit, self.note)
        self.digester.room = keep_bytes
        self._generators, self._on_step = Generators(), on_step
        self._generators.read([], self.block.entries, "start")

    def add(self, pairs: Iterable[tuple[Tap, Any]]) -> None:
        self.digester.digest(pairs, self.keep_all, self.block.entries)

    def note(self, note: Note) -> None:
        if note.slug not in self.noted:
            self.noted[note.slug] = note
            self.unwritten_notes.append(note)
            if note.slug in _SAID_ALOUD:
                say(f"{note.text} [{note.slug}]")

    def choose_keeping(self) -> None:
        """Also called within a step, since one without an optimizer never ends."""
        self.keep_all, self.keep_outputs = self._keeping.choose(self.block.step, self.digester.room)

    def end_step(self) -> None:
        block = self.block
        self._generators.read(self.digester.gpus, block.entries)
        block.ended = time.monotonic()
        self.ended.append(block)
        step = block.step + 1
        self.keep_all, self.keep_outputs = self._keeping.choose(step, self.digester.room)
        self.block = Block(step, self.detail.flags(step), self.keep_outputs)
        self._on_step(block.step)

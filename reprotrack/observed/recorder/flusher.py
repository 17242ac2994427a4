"""Moves the recorder's entries to the trace file, off the training thread."""

from __future__ import annotations

import struct
import time
from collections import deque

from reprotrack.observed.recorder.step_buffer import Block, StepBuffer
from reprotrack.observed.torch.digester import Entries
from reprotrack.schema.trace_format import ENDS_STEP
from reprotrack.schema.trace_writer import TraceWriter

INTERVAL = 0.25

_LOSS_FORMATS = {"float64": "d", "float32": "f", "float16": "e"}


def _loss_value(dtype: str, data: bytes | None) -> float | None:
    if data and dtype == "bfloat16":
        dtype, data = "float32", b"\0\0" + data
    return struct.unpack(_LOSS_FORMATS[dtype], data)[0] if data and dtype in _LOSS_FORMATS else None


class Flusher:
    def __init__(self, tape: StepBuffer, writer: TraceWriter, started: float) -> None:
        self._tape, self._writer = tape, writer
        self._origin = time.monotonic() - (time.time() - started)
        self._waiting: deque[tuple[Block, Entries, bool]] = deque()  # for the GPU
        self._last_open: Block | None = None
        self._next_segment = time.monotonic() + 1

    def flush(self, *, everything: bool = False) -> bool:
        """Writes what is ready, and says whether that was all."""
        tape = self._tape
        open_block = tape.block
        for _ in range(len(tape.ended)):
            block = tape.ended.popleft()
            self._waiting.append((block, block.entries, True))
        # A step is normally written whole. One that lasts is written in pieces, so that a kill loses little.
        if (everything or open_block is self._last_open) and not open_block.ended and open_block.entries:
            piece = open_block.entries[:]
            del open_block.entries[: len(piece)]
            self._waiting.append((open_block, piece, False))
        self._last_open = open_block

        while self._waiting:
            block, entries, ends = self._waiting[0]
            if not tape.digester.settle(entries):
                break
            self._waiting.popleft()
            self._append(block, entries, ends)
        while tape.unwritten_notes:
            self._writer.note(tape.unwritten_notes.popleft())
        now = time.monotonic()
        due = now > self._next_segment
        if due:  # ever rarer, so that a long run has about a hundred files
            self._next_segment = now + max(1, (now - self._origin) / 8)
        self._writer.flush(tensors=due)
        return not self._waiting

    def _append(self, block: Block, entries: Entries, ends: bool) -> None:
        recipes, digests, kept = tuple(entries[::3]), entries[1::3], entries[2::3]
        loss = None
        if block.loss and block.loss in recipes:
            loss = _loss_value(block.loss.form.dtype, kept[recipes.index(block.loss)])
        self._writer.append(
            block.step,
            recipes,
            digests,
            kept if block.keeps else (),
            flags=block.flags | ends * ENDS_STEP,
            seconds=(block.ended or time.monotonic()) - self._origin,
            loss=loss,
        )

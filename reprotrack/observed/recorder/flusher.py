"""Moves the recorder's entries to the trace file, off the training thread."""

from __future__ import annotations

import struct
import time
from collections import deque
from typing import NamedTuple

from reprotrack.observed.recorder.step_buffer import BufferedStep, StepBuffer
from reprotrack.observed.torch.digester import Entries
from reprotrack.schema.trace_writer import TraceWriter

_LOSS_FORMATS = {"float64": "d", "float32": "f", "float16": "e"}


def _loss_value(dtype: str, data: bytes | None) -> float | None:
    if not data:
        return None
    if dtype == "bfloat16":  # the upper half of a float32
        return struct.unpack("f", b"\0\0" + data)[0]
    if dtype in _LOSS_FORMATS:
        return struct.unpack(_LOSS_FORMATS[dtype], data)[0]
    return None


class _StepPiece(NamedTuple):
    step: BufferedStep
    entries: Entries
    ends_step: bool


class Flusher:
    """Writes entries in the order in which they were made, and none before the GPU has delivered its digest.

    A step is normally written whole. One that outlasts two flushes is written in pieces, so that a kill loses little.
    """

    def __init__(self, steps: StepBuffer, writer: TraceWriter, started: float) -> None:
        self._steps = steps
        self._writer = writer
        self._started = time.monotonic() - (time.time() - started)  # the run's start, on the monotonic clock
        self._waiting: deque[_StepPiece] = deque()
        self._open_at_last_flush: BufferedStep | None = None
        self._next_segment = time.monotonic() + 1

    def flush(self, *, everything: bool = False) -> bool:
        """Writes what is ready, and says whether that was all."""
        self._take_pieces(everything)
        while self._waiting and self._steps.digester.settle(self._waiting[0].entries):
            self._write(self._waiting.popleft())
        while self._steps.unwritten_notes:
            self._writer.note(self._steps.unwritten_notes.popleft())
        now = time.monotonic()
        segment_is_due = now > self._next_segment
        if segment_is_due:  # ever rarer, so that a long run has about a hundred files of kept tensors
            self._next_segment = now + max(1, (now - self._started) / 8)
        self._writer.flush(tensors=segment_is_due)
        return not self._waiting

    def _take_pieces(self, everything: bool) -> None:
        # The training thread goes on meanwhile. Taking the open step first means that every earlier one has ended.
        open_step = self._steps.current
        for _ in range(len(self._steps.ended)):
            step = self._steps.ended.popleft()
            self._waiting.append(_StepPiece(step, step.entries, True))
        lasts = open_step is self._open_at_last_flush
        if (everything or lasts) and not open_step.ended and open_step.entries:
            entries = open_step.entries[:]
            del open_step.entries[: len(entries)]
            self._waiting.append(_StepPiece(open_step, entries, False))
        self._open_at_last_flush = open_step

    def _write(self, piece: _StepPiece) -> None:
        step, entries, ends_step = piece
        plans = tuple(entries[::3])
        digests = entries[1::3]
        kept = entries[2::3]
        loss = None
        if step.loss and step.loss in plans:
            loss = _loss_value(step.loss.form.dtype, kept[plans.index(step.loss)])
        flags = step.flags
        if ends_step:
            flags |= step.ending
        seconds = (step.ended or time.monotonic()) - self._started
        if not step.keeps:
            kept = []
        self._writer.append(step.number, plans, digests, kept, flags=flags, seconds=seconds, loss=loss)

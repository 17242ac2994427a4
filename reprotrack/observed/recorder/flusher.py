"""Moves the recorder's entries to the trace file, off the training thread."""

from __future__ import annotations

import struct
from collections import deque
from typing import NamedTuple

from reprotrack.observed.mocks import monotonic, wall_clock
from reprotrack.observed.recorder.row_sketches import RowSketcher, RowSketches, UnwrittenRow
from reprotrack.observed.recorder.step_buffer import BufferedStep, StepBuffer
from reprotrack.observed.torch.digester import Entries, part_sketches
from reprotrack.schema.trace_writer import TraceWriter, fit_a_row

_LOSS_FORMATS = {"float64": "d", "float32": "f", "float16": "e"}
_AT_ONCE = 1 << 16  # items of entries that are sketched together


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
        self._started = monotonic() - (wall_clock() - started)  # the run's start, on the monotonic clock
        self._sketcher = RowSketcher(steps.keeping.budget)
        self._waiting: deque[_StepPiece] = deque()
        self._open_at_last_flush: BufferedStep | None = None

    def flush(self, *, everything: bool = False) -> bool:
        """Writes what is ready, and says whether that was all."""
        self._take_pieces(everything)
        while ready := self._take_ready():
            sketches = self._sketcher.sketch(self._steps.digester.sketcher, [row for _, row in ready])
            for (piece, row), of_row in zip(ready, sketches):
                self._write(piece, row, of_row)
        while self._steps.unwritten_notes:
            self._writer.note(self._steps.unwritten_notes.popleft())
        self._writer.flush()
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

    def _take_ready(self) -> list[tuple[_StepPiece, UnwrittenRow]]:
        """The next pieces that the GPU has finished, cut so that each is one row."""
        ready = []
        items = 0
        while self._waiting and items < _AT_ONCE and self._steps.digester.settle(self._waiting[0].entries):
            step, entries, ends_step = piece = self._waiting.popleft()
            row = UnwrittenRow(step.number, tuple(entries[::4]), entries[2::4] if step.keeps else (), entries[3::4])
            if fit_a_row(row.plans, row.kept):
                ready.append((piece, row))
                items += len(entries)
            else:
                part_sketches(entries)
                cut = len(row.plans) // 2 * 4
                self._waiting.appendleft(_StepPiece(step, entries[cut:], ends_step))
                self._waiting.appendleft(_StepPiece(step, entries[:cut], False))
        return ready

    def _write(self, piece: _StepPiece, row: UnwrittenRow, sketches: RowSketches) -> None:
        step, entries, ends_step = piece
        loss = None
        if step.loss and step.loss in row.plans:
            loss = _loss_value(step.loss.form.dtype, entries[4 * row.plans.index(step.loss) + 2])
        flags = step.flags
        if ends_step:
            flags |= step.ending
        self._writer.append(
            step.number,
            row.plans,
            entries[1::4],
            row.kept,
            flags=flags,
            seconds=(step.ended or monotonic()) - self._started,
            loss=loss,
            block=sketches.block,
            sketches=sketches.own,
        )

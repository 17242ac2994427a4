"""The side trace: what was computed or saved outside the recorded threads.

Which worker gets which task is chance, so this work has no order. Each process appends its digests to a log as it
goes, since a pool's workers are killed without warning. When the run has ended, the logs are merged into one bag.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path

from reprotrack.errors import swallowing
from reprotrack.observed.claims import CLAIMS
from reprotrack.observed.recorder.digest_bag import Bag, Digested, within_budget
from reprotrack.schema.run import Note
from reprotrack.schema.sites import RESULT_PHASES, Form, Site
from reprotrack.schema.trace_format import SIDE
from reprotrack.schema.trace_writer import Slot, TraceWriter

_LOST = Note("unrecorded-process", "a worker was ended before all its work was recorded", gap=True, added=True)


class SideLog:
    """One process's log. Each line is one write, so threads can share it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CLAIMS / f"side-{os.urandom(8).hex()}.log"

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def promise(self) -> None:
        """Announces a `deliver`. If that never comes, the record has a gap."""
        self._append("promise", None)

    def deliver(self, contents: Iterable[Digested]) -> None:
        lines = [(*digested[:3], (digested.kept or b"").hex(), (digested.sketch or b"").hex()) for digested in contents]
        self._append("digests", lines)

    def note(self, note: Note) -> None:
        self._append("note", vars(note))

    def _append(self, kind: str, content: object) -> None:
        """A pool's worker can outlive the run, whose end takes the folder of the logs away."""
        with swallowing(FileNotFoundError), self._path.open("ab", buffering=0) as file:
            file.write(json.dumps([kind, content]).encode() + b"\n")


def write_side_trace(folder: Path, run_id: str, room: int, *, has_other_traces: bool) -> bool:
    """Says whether it holds anything that was computed. Written files alone make no trace."""
    bag = Bag()
    notes: set[Note] = set()
    for path in (folder / CLAIMS).glob("side-*.log"):
        _read_log(path, bag, notes)
    contents = within_budget(bag.contents(), room)
    if not (notes or any(has_other_traces or digested.site.judged for digested in contents)):
        return False
    writer = TraceWriter(folder, SIDE, run_id)
    for note in sorted(notes, key=lambda note: note.text):
        writer.note(note)
    slots = tuple(Slot(digested.site, digested.form) for digested in contents)
    digests = [digested.digest for digested in contents]
    sketches = {place: bytes(digested.sketch) for place, digested in enumerate(contents) if digested.sketch}
    writer.append(0, slots, digests, [digested.kept for digested in contents], flags=0, sketches=sketches)
    writer.close()
    return any(digested.site.phase not in RESULT_PHASES for digested in contents)


def _read_log(path: Path, bag: Bag, notes: set[Note]) -> None:
    owed = 0
    with path.open("rb") as file:
        for line in file:
            try:
                kind, content = json.loads(line)
            except ValueError:  # it was cut short
                notes.add(_LOST)
                continue
            if kind == "promise":
                owed += 1
            elif kind == "note":
                notes.add(Note(**content))
            else:
                owed -= 1
                for site, (dtype, shape), digest, kept, sketch in content:
                    values = bytes.fromhex(kept) or None, bytearray.fromhex(sketch) or None
                    bag.add(Digested(Site(*site), Form(dtype, tuple(shape)), digest, *values))
    if owed:
        notes.add(_LOST)

"""One process's recorder. Everything here runs on the thread that trains."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from reprotrack.observed.recorder.module_capture import Call, ModuleCapture
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.optimizer_capture import OptimizerCapture
from reprotrack.observed.recorder.step_buffer import StepBuffer
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Site

if TYPE_CHECKING:
    from reprotrack.observed.fingerprint.fact_watcher import FactWatcher
    from reprotrack.observed.recorder.watched_values import Piece

# Where an optimizer steps, what these leave out still shows in the parameters. Elsewhere they are gaps.
_BLIND_SPOTS = ("unreadable-tensor", "other-thread", "compiled-function", "too-deep", "cuda-graph")


class Recorder:
    """`calls` and `learning` exist once `has_torch`: a script may watch values first, or never load torch."""

    def __init__(self, level: str, keep_bytes: int, witness: FactWatcher, on_step: Callable[[int], None]) -> None:
        self.tape = StepBuffer(level, keep_bytes, on_step)
        self.note = self.tape.note
        self.thread = get_ident()
        self.stopped = self.has_torch = False
        self._witness = witness
        self._watched: dict[str, Tap] = {}
        if hasattr(sys.modules.get("torch"), "nn"):
            self.use_torch(sys.modules["torch"])

    def use_torch(self, torch: Any) -> None:
        self.tape.digester.use_torch(torch)
        self.calls = ModuleCapture(torch, self.tape, self._witness)
        self.learning = OptimizerCapture(torch, self.tape, self.calls, self._witness)
        self.has_torch = True

    @property
    def trained(self) -> bool:
        return self.has_torch and self.learning.trained

    @property
    def running(self) -> str | None:
        """The name of the module call in progress."""
        return self.calls.running.name if self.has_torch and self.calls.running else None

    def observed(self) -> dict[str, str]:
        """Facts that only the recorder sees. For any thread."""
        seen = self.tape.digester.seen.copy()
        names = {
            "observed.device": {device for device, _ in seen},
            "observed.dtype": {dtype for _, dtype in seen},
            "observed.modules": self.calls.parts.classes.copy() if self.has_torch else set(),
        }
        return {fact_id: ", ".join(sorted(values)) for fact_id, values in names.items() if values}

    def enter_outer(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        calls = self.calls
        part = calls.known.get(key_of(module)) or calls.parts.discover(module, None)
        if self.learning.unstepped and part.model:
            self.learning.record_unstepped()
        return calls.enter_outer(part, args, kwargs)

    def manual_step(self) -> None:
        if self.has_torch:
            self.learning.manual_step()
        else:
            self.tape.end_step()

    def watch(self, name: str, pieces: Iterable[Piece]) -> None:
        tape = self.tape
        if name not in self._watched:
            self._watched[name] = Tap(Site("watch", name))
        tape.choose_keeping()
        for path, piece in pieces:
            tap = self._watched[name].part(path)
            if isinstance(piece, tuple):
                form, data = piece
                tape.digester.digest_buffer(tap, form, data, tape.keep_outputs, tape.block.entries)
            else:
                tape.digester.digest(((tap, piece),), tape.keep_outputs, tape.block.entries)

    def finish(self) -> None:
        if self.has_torch and not self.stopped:
            try:
                self.learning.record_unstepped()
            except Exception:
                self.note(Note("recorder-failed", "its final parameters could not be read", gap=True))
        self.stopped = True
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        if self.has_torch and counters.get("stats", {}).get("unique_graphs"):
            slug = "compiled" if "OptimizedModule" in self.calls.parts.wrappers else "compiled-function"
            self.note(Note(slug, "not recorded: modules inside code that torch.compile compiled"))
        if not self.trained:
            blind = (note for note in self.tape.noted.values() if note.slug in _BLIND_SPOTS)
            self.tape.unwritten_notes += [Note(note.slug, note.text, gap=True) for note in blind]

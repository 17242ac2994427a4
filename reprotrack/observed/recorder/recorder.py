"""One process's recorder."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from reprotrack.errors import swallowed
from reprotrack.observed.fingerprint.fact_watcher import FactWatcher
from reprotrack.observed.patching import MissingName
from reprotrack.observed.recorder.module_capture import ModuleCall, ModuleCapture
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.optimizer_capture import OptimizerCapture
from reprotrack.observed.recorder.step_buffer import StepBuffer
from reprotrack.observed.recorder.watched_values import WatchedBytes, WatchedPiece
from reprotrack.observed.torch.compat import has_compiled_graphs
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Site

# Where an optimizer steps, what these leave out still shows in the parameters. Elsewhere they are gaps.
_BLIND_SPOTS = ("unreadable-tensor", "other-thread", "compiled-function", "too-deep", "cuda-graph")


class Recorder:
    """Digests what the script computes into `steps`, from where another thread writes it.

    - One thread is recorded at a time, `thread`: several would interleave differently in each run.
    - `modules` and `optimizers` exist only once `has_torch`. A script may watch values first, or never load torch.
    - Once `stopped`, nothing more is added. What was left out for any reason is told by a note.
    """

    def __init__(self, level: str, keep_bytes: int, fact_watcher: FactWatcher, on_step: Callable[[int], None]) -> None:
        self.steps = StepBuffer(level, keep_bytes, on_step)
        self.note = self.steps.note
        self.thread = threading.get_ident()
        self.stopped = False
        self.has_torch = False
        self._fact_watcher = fact_watcher
        self._watched: dict[str, Tap] = {}
        self._moving = threading.RLock()

    def use_torch(self, torch: Any) -> None:
        self.steps.digester.use_torch(torch)
        self.modules = ModuleCapture(torch, self.steps, self._fact_watcher)
        self.optimizers = OptimizerCapture(torch, self.steps, self.modules, self._fact_watcher)
        self.has_torch = True

    @property
    def trained(self) -> bool:
        return self.has_torch and self.optimizers.trained

    @property
    def in_module_call(self) -> bool:
        return self.has_torch and self.modules.running is not None

    def move_to_this_thread(self, *, trains: bool) -> bool:
        """Between module calls, the main thread or one that trains takes over. So does any, from one that has ended."""
        caller = threading.get_ident()
        with self._moving:
            if not self.in_module_call:  # one is in progress under DataParallel, or with two models at work
                is_main = caller == threading.main_thread().ident
                if trains or is_main or self.thread not in sys._current_frames():
                    self.thread = caller
                    return True
        self.note(Note("other-thread", "not recorded: modules called from a second thread", gap=trains))
        return False

    def observed_facts(self) -> dict[str, str]:
        """The values of the facts that only the recorder sees. For any thread."""
        seen = self.steps.digester.seen.copy()
        names = {
            "observed.device": {device for device, _ in seen},
            "observed.dtype": {dtype for _, dtype in seen},
        }
        if self.has_torch:
            names["observed.modules"] = self.modules.names.classes.copy()
        return {fact_id: ", ".join(sorted(values)) for fact_id, values in names.items() if values}

    def enter_outer(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModuleCall:
        modules = self.modules
        named = modules.known.get(key_of(module)) or modules.names.discover(module, None)
        if self.optimizers.updated_by_hand and named.model:
            self.optimizers.record_update_by_hand()
        return modules.enter_outer(named, args, kwargs)

    def end_marked_step(self) -> None:
        if self.has_torch:
            self.optimizers.end_marked_step()
        else:
            self.steps.end_step()

    def watch(self, name: str, pieces: Iterable[WatchedPiece]) -> None:
        steps = self.steps
        if name not in self._watched:
            self._watched[name] = Tap(Site("watch", name))
        steps.choose_what_to_keep()
        for path, value in pieces:
            tap = self._watched[name].part(path)
            if isinstance(value, WatchedBytes):
                steps.digester.digest_buffer(tap, value.form, value.data, steps.keep_outputs, steps.current.entries)
            else:
                steps.digester.digest(((tap, value),), steps.keep_outputs, steps.current.entries)

    def stop(self, problem: str) -> None:
        """Ends the recording early, with a gap."""
        if not self.stopped:
            self.stopped = True
            self.note(Note("recorder-failed", problem, gap=True))

    def note_early_end(self, step: int) -> None:
        self.note(Note("stopped-early", f"it was stopped after step {step}", gap=True))

    def finish(self) -> None:
        if self.has_torch:
            self._record_last_update()
            self._note_compiled_code()
        self.stopped = True
        if not self.trained:
            for note in list(self.steps.noted.values()):
                if note.slug in _BLIND_SPOTS:
                    self.steps.unwritten_notes.append(Note(note.slug, note.text, gap=True))

    def _record_last_update(self) -> None:
        if self.stopped:
            return
        try:
            self.optimizers.record_update_by_hand()
        except Exception as error:
            swallowed(error)
            self.stop("its final parameters could not be read")

    def _note_compiled_code(self) -> None:
        """A compiled model is seen from outside. Of a compiled function, not even the outermost module is."""
        try:
            if not has_compiled_graphs():
                return
        except MissingName as error:
            swallowed(error)
            self.note(Note("compiled-function", f"it is unknown whether torch.compile hid any modules: {error}"))
            return
        slug = "compiled" if self.modules.names.met_compiled_model else "compiled-function"
        self.note(Note(slug, "not recorded: modules inside code that torch.compile compiled"))

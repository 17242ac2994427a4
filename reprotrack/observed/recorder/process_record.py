"""One process's trace and facts, from its first tensor to its end."""

from __future__ import annotations

import _thread
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from reprotrack.errors import swallowing
from reprotrack.observed import claims
from reprotrack.observed.messages import describe, not_recording, say
from reprotrack.observed.recorder.flusher import INTERVAL, Flusher
from reprotrack.observed.recorder.recorder import Recorder
from reprotrack.observed.run_folder import read_identity
from reprotrack.schema.facts import facts_path, write_facts
from reprotrack.schema.run import Note
from reprotrack.schema.trace_writer import TraceWriter

if TYPE_CHECKING:
    from reprotrack.observed.fingerprint.fact_watcher import FactWatcher
    from reprotrack.observed.observer import Observer

_FACTS_WAIT = 30


class _Background:
    """Repeats `work`, which returns the pause before its next turn.

    The thread is not one of `threading`'s, so a script that counts or joins its threads does not meet it.
    """

    def __init__(self, work: Callable[[], float | None]) -> None:
        self._stop, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._stop.acquire()
        self._running.acquire()
        _thread.start_new_thread(self._loop, (work,))

    def _loop(self, work: Callable[[], float | None]) -> None:
        try:
            while (pause := work()) is not None and not self._stop.acquire(timeout=pause):
                pass
        finally:
            self._running.release()

    def stop(self, seconds: float = -1) -> bool:
        self._stop.release()
        return self._running.acquire(timeout=seconds)


def write_lone_facts(folder: Path, witness: FactWatcher) -> None:
    """For a command that computed nothing, so that its record still says what ran."""
    if not facts_path(folder, "0").exists():
        witness.begin()
        write_facts(facts_path(folder, "0"), witness.collect(folder))


class ProcessRecord:
    def __init__(self, observer: Observer, witness: FactWatcher, key: str) -> None:
        self._observer, self._witness, self._folder, self.key = observer, witness, observer.folder, key
        run_id, started = read_identity(self._folder)
        self._writer = TraceWriter(self._folder, key, run_id)
        self._broken = False
        self._began = time.monotonic()
        self._earlier_error = getattr(sys, "last_value", None)
        witness.begin()
        plan = observer.plan
        self.recorder = Recorder(plan.level, plan.keep_bytes, witness, self._step_ended)
        self._flusher = Flusher(self.recorder.tape, self._writer, started)
        self._flushing, self._collecting = _Background(self._flush), _Background(self._collect)
        if (process := sys.modules.get("multiprocessing.process")) and process.parent_process():
            # multiprocessing ends a forked child without running atexit.
            sys.modules["multiprocessing.util"].Finalize(None, observer.close, exitpriority=0)

    @classmethod
    def claim(cls, observer: Observer) -> ProcessRecord | None:
        read_identity(observer.folder)  # a rank may get here before the one that makes the folder
        key = claims.claim(observer.folder, observer.ancestors)
        return cls(observer, observer.witness, key) if key and observer.witness else None

    def close(self) -> None:
        recorder = self.recorder
        recorder.finish()
        error = getattr(sys, "last_value", None)
        if error is not None and error is not self._earlier_error and self._observer.launched:
            recorder.note(Note("exception", f"it ended with {describe(error)}"))
        self._flushing.stop()
        # After a device-side assert this fails, and the digests that the GPU never wrote stay out of the trace.
        with swallowing(Exception):
            recorder.tape.digester.synchronize()
        whole = False
        with self._writing():
            whole = self._live() and self._flusher.flush(everything=True)
        if self._collecting.stop(_FACTS_WAIT) or not facts_path(self._folder, self.key).exists():
            self._collect()
        with self._writing():
            if whole and self._live():
                self._writer.close()
            elif self._live():
                self._writer.flush(tensors=True)
        self._writer.abandon()
        claims.mark_closed(self._folder, self.key, trained=recorder.trained)

    def disown(self) -> None:
        self.recorder.stopped = True
        self._writer.abandon()

    def _live(self) -> bool:
        if not self._broken and self._writer.deleted:  # this was a helper, and the real run has started
            self._broken = self.recorder.stopped = True
        return not self._broken

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._broken:
                not_recording(
                    f"cannot write to {self._folder} from step {self.recorder.tape.block.step} on: {describe(error)}"
                )
            self._broken = self.recorder.stopped = True

    def _flush(self) -> float | None:
        with self._writing():
            if self._live():
                self._flusher.flush()
        return None if self._broken else INTERVAL

    def _collect(self) -> float | None:
        try:
            for fact_id, value in self.recorder.observed().items():
                self._witness.note(fact_id, value)
            facts = self._witness.collect(self._folder)
            if self._live():
                write_facts(facts_path(self._folder, self.key), facts)
        except Exception as error:
            if not self._broken:
                say(f"WARNING: the facts of this run could not be written: {describe(error)} [no-facts]")
            if not facts_path(self._folder, self.key).exists():
                self._broken = self.recorder.stopped = True
            return None
        return min(300, max(2, time.monotonic() - self._began))

    def _step_ended(self, step: int) -> None:
        for callback in self._observer.on_step:
            callback(step)
        if self._observer.stop_after is not None and step >= self._observer.stop_after:
            self.recorder.note(Note("stopped-early", f"it was stopped after step {step}", gap=True))
            self._observer.exit()

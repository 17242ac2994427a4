"""Which thread is recorded. Only one is: several would interleave differently in each run."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from reprotrack.schema.run import Note

if TYPE_CHECKING:
    from reprotrack.observed.observer import Observer
    from reprotrack.observed.recorder.recorder import Recorder

_lock = threading.RLock()


def admit(observer: Observer, module: Any = None, *, trains: bool = False) -> Recorder | None:
    """The recorder, if the calling thread may use it from now on."""
    ident = threading.get_ident()
    is_main = ident == threading.main_thread().ident
    if not is_main and module is not None and next(module.parameters(), None) is None:
        return None  # a prefetching thread's transforms; what they make is seen as an input
    recorder = observer.recorder or observer.start(trains=trains)
    if recorder is None or recorder.thread == ident:
        return recorder
    with _lock:
        if recorder.running:  # as under DataParallel, or with two models at work
            gap = trains
        elif trains or is_main or recorder.thread not in sys._current_frames():
            recorder.thread = ident
            return recorder
        else:
            gap = False
    recorder.note(Note("other-thread", "not recorded: modules called from a second thread", gap=gap))
    return None

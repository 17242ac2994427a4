"""Records what a process computes or saves outside its recorded thread, for the side trace."""

from __future__ import annotations

import _thread
import time
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from reprotrack.errors import swallowing
from reprotrack.numerics.digest import joint_digest
from reprotrack.observed.recorder.any_values import ValueFinder
from reprotrack.observed.recorder.coverage import KeepPolicy
from reprotrack.observed.recorder.digest_bag import Digested
from reprotrack.observed.recorder.loose_digests import LooseDigester, Receiver
from reprotrack.observed.recorder.side_trace import SideLog
from reprotrack.observed.recorder.training_state import parameters_of
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Form, Site

_POLL_SECONDS = 0.002
_EXACT_DIGITS = 3  # later steps of an optimizer share a site with their neighbours


class SideWork:
    """For any thread. A site's name must not depend on what else the worker has done, so it goes by class alone."""

    def __init__(self, folder: Path, keep_bytes: int, steps: weakref.WeakKeyDictionary[Any, int]) -> None:
        """`steps` counts each optimizer's, for the whole process."""
        self._steps = steps
        keeping = KeepPolicy(keep_bytes)
        self._log = SideLog(folder)
        self._room = keeping.for_results
        self.digester = LooseDigester(keeping.whole_limit, self.note)
        self._noted: set[Note] = set()
        self._polling = _thread.allocate_lock()

    def note(self, note: Note) -> None:
        if note not in self._noted:
            self._noted.add(note)
            self._log.note(note)

    def add_value(self, phase: str, name: str, value: object) -> None:
        finder = ValueFinder(value, modules=False)
        if finder.missed:
            self.note(Note("unreadable-value", f"not recorded: {finder.missed} from {name}", gap=True, added=True))
        site = Site(phase, name, no_grad=True, added=True)  # no parameter that follows is known to show it
        self.add((site._replace(path=found.path), found.value) for found in finder.found)

    def add(self, values: Iterable[tuple[Site, Any]]) -> None:
        self._submit(values, self._deliver, self._room)

    def add_digested(self, contents: list[Digested]) -> None:
        if contents:
            self._log.promise()
            self._log.deliver(contents)

    def stepped(self, optimizer: Any) -> None:
        """One digest stands for all the parameters after the step."""
        step = self._steps.get(optimizer, 0)
        self._steps[optimizer] = step + 1
        unit = 10 ** max(0, len(str(step)) - _EXACT_DIGITS)
        path = f"its step {step}" if unit == 1 else f"its steps from {step - step % unit}"
        site = Site("parameter", type(optimizer).__name__, path, added=True)
        parameters = [(site, tensor) for tensor in parameters_of(optimizer)]
        self._submit(parameters, partial(self._deliver_as_one, site), 0)

    def close(self) -> None:
        self.digester.wait()

    def discard(self) -> None:
        self.close()
        self._log.discard()

    def _submit(self, values: Iterable[tuple[Site, Any]], receiver: Receiver, room: int) -> None:
        self._log.promise()
        is_delivered = self.digester.submit(values, receiver, room=room, sketch=room > 0)
        if not is_delivered and self._polling.acquire(blocking=False):
            _thread.start_new_thread(self._poll, ())

    def _poll(self) -> None:
        """A worker may be killed as soon as its task is done, so its GPU's digests cannot wait for its next call."""
        with swallowing(Exception):
            while True:
                while not self.digester.settle():
                    time.sleep(_POLL_SECONDS)
                self._polling.release()
                if self.digester.settle() or not self._polling.acquire(blocking=False):
                    return

    def _deliver(self, contents: list[Digested]) -> None:
        self._room -= sum(len(digested.kept or b"") for digested in contents)
        self._log.deliver(contents)

    def _deliver_as_one(self, site: Site, contents: list[Digested]) -> None:
        self._log.deliver([Digested(site, Form("state", ()), digest_of_all(contents))])


def digest_of_all(contents: list[Digested]) -> int:
    return joint_digest([digested.digest for digested in contents])

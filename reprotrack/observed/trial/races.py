"""Notes the chance that no seed controls: threads, processes, the network and the date. It can also end one race."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from reprotrack.observed.origins import origin, reprotrack_is_at_work
from reprotrack.observed.patching import Patches, look_up
from reprotrack.observed.trial.sightings import Sighting, SightingLog, is_called_from

if TYPE_CHECKING:
    from reprotrack.observed.patching import OnImport

FORWARDS_CALLS = True  # see origins.py

_REMEDY = "submission-order"
_AUDIT_EVENTS = {
    "threads": ("_thread.start_new_thread", "_thread.start_joinable_thread"),
    "processes": ("os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"),
    "network": ("socket.connect",),
    "temporary-names": ("tempfile.mkstemp", "tempfile.mkdtemp"),
}
_ENTROPY_DEVICES = ("/dev/urandom", "/dev/random")


class Races:
    """With the remedy "submission-order", results taken as they complete come as they were submitted."""

    def __init__(self, remedies: Collection[str], sightings: SightingLog, patches: Patches) -> None:
        self._in_order = _REMEDY in remedies
        self._sightings = sightings
        self._patches = patches
        self._numbers: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # of futures, as they were made

    def install(self, on_import: OnImport) -> None:
        for source, events in _AUDIT_EVENTS.items():
            for event in events:
                self._patches.listen(event, partial(self._started, source))
        self._patches.listen("open", self._opened)
        on_import("threading", self._watch_threads)
        on_import("multiprocessing.process", self._watch_processes)
        on_import("multiprocessing.pool", self._watch_pools)
        on_import("concurrent.futures", self._watch_futures)

    def note_dates(self) -> None:
        """Call it as the process ends. `datetime.now` cannot be watched, so holding the class counts as a use."""
        datetime = sys.modules.get("datetime")
        if datetime is None:
            return
        holders = {id(datetime), id(getattr(datetime, "datetime", datetime))}
        for module in list(sys.modules.values()):
            names = vars(module) if type(module) is type(sys) else {}
            is_users = isinstance(names.get("__file__"), str) and origin(names["__file__"]) == "user"
            if is_users and not holders.isdisjoint(map(id, list(names.values()))):
                self._sightings.note(Sighting("date"))

    def _started(self, source: str, *_args: object, **_kwargs: object) -> None:
        # tqdm's thread only redraws the bar.
        if not reprotrack_is_at_work() and not is_called_from("tqdm._monitor"):
            self._sightings.sight(source)

    def _opened(self, path: object, *_args: object) -> None:
        if isinstance(path, str) and path in _ENTROPY_DEVICES:
            self._started("entropy-device")

    def _watch_threads(self, module: Any) -> None:
        """Not every version of Python raises the audit event."""
        self._patches.observe(look_up(module, "Thread"), "start", before=partial(self._started, "threads"))

    def _watch_processes(self, module: Any) -> None:
        """Spawning one raises no audit event."""
        self._patches.observe(look_up(module, "BaseProcess"), "start", before=partial(self._started, "processes"))

    def _watch_pools(self, module: Any) -> None:
        def imap_unordered(original: Any, pool: Any, /, *args: object, **kwargs: object) -> object:
            if self._sightings.sight(_REMEDY) and self._in_order:
                return pool.imap(*args, **kwargs)
            return original(pool, *args, **kwargs)

        self._patches.intercept(look_up(module, "Pool"), "imap_unordered", imap_unordered)

    def _watch_futures(self, module: Any) -> None:
        numbers = count()

        def made(_result: object, future: object) -> None:
            self._numbers[future] = next(numbers)

        if self._in_order:
            self._patches.observe(look_up(module, "Future"), "__init__", after=made)
        self._patches.intercept(module, "as_completed", self._as_completed)

    def _as_completed(self, original: Any, /, fs: Iterable[object], timeout: float | None = None) -> object:
        def one_by_one() -> Iterator[object]:
            for future in sorted(set(fs), key=lambda future: self._numbers.get(future, 0)):
                yield from original([future], timeout)

        if self._sightings.sight(_REMEDY) and self._in_order:
            return one_by_one()
        return original(fs, timeout)

"""Tells a slow store from a large upload, by the time that requests take beyond what their size explains."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.store.location import is_local, public_uri

T = TypeVar("T")

SERVER_SECONDS = 4.0
LOCAL_SECONDS = 60.0  # a local store is slow only while other runs write to it

REQUEST_SECONDS = 0.15
METRICS_PER_SECOND = 1000
BYTES_PER_SECOND = 5 << 20

# A command asks several times, and should wait for a hanging store only once.
_SHUNNED_SECONDS = 20.0
_shunned: dict[str, float] = {}


class Patience:
    """One thread makes requests inside `waiting`; another asks whether it is `spent`."""

    def __init__(self) -> None:
        self.abandoned = False  # nobody waits any more, so no further request starts
        self._lock = threading.Lock()
        self._used = 0.0  # as a share of the limit
        self._pending: tuple[float, float] | None = None  # when the request became late, and its store's limit

    @contextmanager
    def waiting(self, uri: str, expected: float) -> Iterator[None]:
        if self.abandoned:
            raise too_slow(uri)
        with self._lock:
            self._pending = time.monotonic() + expected, _limit(uri)
        try:
            yield
        finally:
            with self._lock:
                self._used += self._lateness()
                self._pending = None

    def renew(self) -> None:
        """Forgets the requests that are over. One that still hangs keeps counting."""
        with self._lock:
            self._used = 0.0

    @property
    def spent(self) -> bool:
        with self._lock:
            return self._used + self._lateness() > 1

    def _lateness(self) -> float:
        return max(0.0, time.monotonic() - self._pending[0]) / self._pending[1] if self._pending else 0.0


def waiting(patience: Patience | None, uri: str, expected: float) -> AbstractContextManager[None]:
    return patience.waiting(uri, expected) if patience else nullcontext()


def within_patience(work: Callable[[Patience], T], uri: str) -> T:
    """Runs `work`, but walks away from it when the store is slow. For what a command can do without."""
    if time.monotonic() < _shunned.get(uri, 0):
        raise too_slow(uri)
    patience = Patience()
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work(patience))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([result], 0.05).done:
        if patience.spent:
            patience.abandoned = True
            _shunned[uri] = time.monotonic() + _SHUNNED_SECONDS
            raise too_slow(uri)
    return result.result()


def too_slow(uri: str) -> ReprotrackError:
    return ReprotrackError(
        f"the MLflow store {public_uri(uri)} is too slow. REPROTRACK_UPLOAD_WAIT=SECONDS waits longer.", "store-slow"
    )


def _limit(uri: str) -> float:
    with swallowing(ValueError):
        seconds = float(os.environ.get("REPROTRACK_UPLOAD_WAIT", ""))
        if not math.isnan(seconds):
            return max(seconds, 0.001)
    return LOCAL_SECONDS if is_local(uri) else SERVER_SECONDS

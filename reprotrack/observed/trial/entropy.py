"""Stands in for the chance that a script takes from the system.

A generator that the script leaves unseeded is seeded from the trial's `draw`. Trials with one draw therefore differ by
their knobs alone, so luck cannot pass for a cause, and trials with two draws show the noise. A remedy gives its source
the same seed in every draw. Each use is appended to a file as a line "REMEDY<tab>FILE:LINE".
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection
from functools import partial, update_wrapper
from itertools import count
from types import FunctionType
from typing import Any

from xxhash import xxh32_intdigest

from reprotrack.observed.origins import direct_caller, file_of, origin, users_frame

FORWARDS_CALLS = True  # see origins.py

SIGHTINGS = "entropy.txt"
_CLOCKS = ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns")
_ENTROPY_MODULES = ("secrets", "uuid", "random")


def _wrap(owner: object, name: str, handler: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    def wrapper(*args: Any, **options: Any) -> Any:
        return handler(original, *args, **options)

    # Only a function binds as a method when a class stores it, and a stand-in must do as the original does.
    setattr(owner, name, update_wrapper(wrapper if isinstance(original, FunctionType) else _Unbound(wrapper), original))


def _called_from(module: str) -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


class _Unbound(partial):
    def __get__(self, *_: object) -> _Unbound:
        return self

    def __reduce__(self) -> str:
        return self.__name__  # type: ignore[attr-defined]


class Entropy:
    def __init__(self, draw: int, remedies: Collection[str], folder: str) -> None:
        self._draw, self._remedies, self._path = draw, remedies, os.path.join(folder, SIGHTINGS)
        self._seen: set[str] = set()
        self._counters: dict[object, count[int]] = {}
        self._unseeded: dict[str, Callable[[], bool]] = {}  # remedy: whether its generator was drawn from

    def install(self, observer: Any) -> None:
        observer.on_import("random", self._python)
        observer.on_import("numpy.random", self._numpy)
        observer.on_import("torch", self._torch)
        observer.on_close.append(self._look_at_globals)
        if self._draw > 1 or self._remedies:  # the search has no use for these, so its trials go without
            for name in _CLOCKS:
                _wrap(time, name, partial(self._clock, 10**6 if name.endswith("_ns") else 1e-3))
            _wrap(os, "getpid", partial(self._clock, 0))
            _wrap(os, "urandom", self._urandom)

    def _sighted(self, remedy: str) -> str:
        """Returns the script's function. Seeds are counted by it, so a generator made elsewhere does not shift them."""
        from opcode import opname

        frame = users_frame()
        # What a library sets up for itself while it is imported is not the script's.
        if frame is None or opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME":
            return ""
        self._note(f"{remedy}\t{frame.f_code.co_filename}:{frame.f_lineno}")
        return frame.f_code.co_name

    def _note(self, line: str) -> None:
        if line not in self._seen:
            self._seen.add(line)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.write(descriptor, os.fsencode(line + "\n"))
            os.close(descriptor)

    def _fresh(self, remedy: str, place: str = "") -> int:
        """32 bits, which every generator takes as a seed."""
        number = next(self._counters.setdefault((remedy, place), count()))
        draw = 0 if remedy in self._remedies else self._draw
        return xxh32_intdigest(ascii((remedy, place, number, draw)).encode())

    def _global(self, remedy: str, seed: Callable[[int], object], state: Callable[[], object]) -> None:
        seed(self._fresh(remedy))
        first = state()
        self._unseeded[remedy] = lambda: state() != first

    def _look_at_globals(self, *remedies: str) -> None:
        for remedy in remedies or list(self._unseeded):
            if (drawn := self._unseeded.pop(remedy, None)) and drawn():
                self._note(f"{remedy}\t")

    def _seed(self, remedy: str, original: Any, /, *args: Any, **options: Any) -> Any:
        """Stands in for a function that seeds a global generator."""
        self._look_at_globals(remedy)
        if next(iter((*args, *options.values())), None) is None:
            return original(self._fresh(remedy, self._sighted(remedy)))
        return self._given_seed(original, *args, **options)

    def _given_seed(self, original: Any, /, *args: Any, **options: Any) -> Any:
        if isinstance(next(iter((*args, *options.values())), None), int | float):
            self._sighted("fixed-seeds")
            if "fixed-seeds" in self._remedies:
                return original(0)
        return original(*args, **options)

    def _python(self, random: Any) -> None:
        seed = random.seed
        self._global("seed-python", seed, random.getstate)
        if "seed-python" in self._remedies:
            os.register_at_fork(after_in_child=partial(seed, 0))  # Python reseeds a child from the system
        _wrap(random, "seed", partial(self._seed, "seed-python"))
        _wrap(random.Random, "seed", self._own_python_generator)
        _wrap(random, "_urandom", self._urandom)

    def _own_python_generator(self, original: Any, generator: Any, /, a: Any = None, version: int = 2) -> None:
        # Processes that shared tempfile's names would try each other's files.
        if a is None and not _called_from("tempfile"):
            a = self._fresh("seed-own-generators", self._sighted("seed-own-generators"))
        original(generator, a, version)

    def _numpy(self, random: Any) -> None:
        self._global("seed-numpy", random.seed, lambda: (random.get_state()[1].tobytes(), random.get_state()[2]))
        _wrap(random, "seed", partial(self._seed, "seed-numpy"))
        _wrap(random, "default_rng", self._given_seed)
        # Where every numpy generator that is given no seed gets its entropy.
        _wrap(random.bit_generator, "randbits", self._own_numpy_generator)

    def _own_numpy_generator(self, original: Any, bits: int) -> int:
        return self._fresh("seed-own-generators", self._sighted("seed-own-generators"))

    def _torch(self, torch: Any) -> None:
        manual_seed = torch.manual_seed
        self._global("seed-torch", manual_seed, lambda: torch.get_rng_state().tolist())
        _wrap(torch, "manual_seed", partial(self._seed, "seed-torch"))
        _wrap(torch, "seed", lambda _: self._seed("seed-torch", manual_seed).initial_seed())

    def _clock(self, tick: float, original: Any) -> Any:
        """Libraries keep the real clock, so their time-outs still work."""
        if origin(file_of(direct_caller())) == "user":
            self._sighted("fixed-clock")
            if "fixed-clock" in self._remedies:
                return 10**9 + tick * next(self._counters.setdefault("clock", count())) if tick else 4321
        return original()

    def _urandom(self, original: Any, size: int) -> bytes:
        if origin(file_of(direct_caller(*_ENTROPY_MODULES))) == "user":
            place = self._sighted("fixed-entropy")
            if "fixed-entropy" in self._remedies:
                return b"".join(self._fresh("fixed-entropy", place).to_bytes(4, "big") for _ in range(0, size, 4))[
                    :size
                ]
        return original(size)

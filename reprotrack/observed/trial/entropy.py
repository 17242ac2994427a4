"""Stands in for the chance that a script takes from the system."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh32_intdigest

from reprotrack.observed.origins import direct_caller, file_of, origin, users_frame
from reprotrack.observed.patching import Patches, look_up
from reprotrack.observed.trial.orders import FIRST_DRAW, append_line, read_lines

if TYPE_CHECKING:
    from reprotrack.observed.patching import OnImport

FORWARDS_CALLS = True  # see origins.py

_SIGHTINGS_FILE = "entropy.txt"
_CLOCKS = ("time", "perf_counter", "monotonic")  # each also with "_ns"
_FIXED_TIME = 10**9
_FIXED_PID = 4321
_PASS_ENTROPY_ON = ("secrets", "uuid", "random")  # modules of Python that read it for their caller


class Sighting(NamedTuple):
    """A use of chance."""

    remedy: str  # which would end it
    place: str  # "FILE:LINE"; empty for a global generator, which is drawn from in many places


def read_sightings(folder: os.PathLike[str]) -> tuple[Sighting, ...]:
    """Those of all a trial's processes, in the order in which they came."""
    lines = read_lines(os.path.join(folder, _SIGHTINGS_FILE))
    return tuple(Sighting(*line.split("\t", 1)) for line in lines if "\t" in line)


class Entropy:
    """Seeds every generator that the script leaves unseeded, from the trial's draw.

    Trials with one draw therefore differ by their knobs alone, so luck cannot pass for a cause, and trials with two
    draws show the noise. A remedy, known here by its name, gives its source the same values in every draw.

    Invariants:
    - A seed that the script gives is kept, unless the remedy "fixed-seeds" is tried.
    - The clock, the process id and the system's entropy stay real, unless their remedy is tried. Even then libraries
      keep the real ones, so that their time-outs and locks work.
    """

    def __init__(self, draw: int, remedies: Collection[str], folder: str, patches: Patches) -> None:
        self._draw = draw
        self._remedies = remedies
        self._path = os.path.join(folder, _SIGHTINGS_FILE)
        self._patches = patches
        self._noted: set[Sighting] = set()
        self._seeds_given: Counter[tuple[str, str]] = Counter()  # by remedy and function of the script
        self._ticks = 0
        # By remedy, for each global generator that the script has not seeded: whether it has been drawn from.
        self._unseeded: dict[str, Callable[[], bool]] = {}

    def install(self, on_import: OnImport) -> None:
        on_import("random", self._seed_python)
        on_import("numpy.random", self._seed_numpy)
        on_import("torch", self._seed_torch)
        if self._draw == FIRST_DRAW and not self._remedies:
            return  # only the search for noise has a use for the rest
        for clock in _CLOCKS:
            self._patches.intercept(time, clock, partial(self._read_clock, 1e-3))
            self._patches.intercept(time, f"{clock}_ns", partial(self._read_clock, 10**6))
        self._patches.intercept(os, "getpid", self._read_pid)
        self._patches.intercept(os, "urandom", self._read_entropy)

    def note_unseeded_globals(self) -> None:
        """Call it as the process ends."""
        for remedy in list(self._unseeded):
            self._note_if_drawn_from(remedy)

    # The libraries.

    def _seed_python(self, random: Any) -> None:
        seed = look_up(random, "seed")
        self._seed_global("seed-python", seed, random.getstate)
        if "seed-python" in self._remedies:
            os.register_at_fork(after_in_child=partial(seed, 0))  # Python reseeds a child from the system
        self._patches.intercept(random, "seed", partial(self._reseed_global, "seed-python"))
        self._patches.intercept(random.Random, "seed", self._seed_python_generator)
        self._patches.intercept(random, "_urandom", self._read_entropy)

    def _seed_python_generator(self, original: Any, generator: object, /, a: object = None, version: int = 2) -> None:
        # Processes that shared tempfile's names would try each other's files.
        if a is None and not _is_called_from("tempfile"):
            a = self._seed_for_script("seed-own-generators")
        original(generator, a, version)

    def _seed_numpy(self, random: Any) -> None:
        def state() -> tuple[bytes, int]:
            _, words, position, *_ = random.get_state()
            return words.tobytes(), position

        self._seed_global("seed-numpy", look_up(random, "seed"), state)
        self._patches.intercept(random, "seed", partial(self._reseed_global, "seed-numpy"))
        self._patches.intercept(random, "default_rng", self._pass_seed)
        # Where every numpy generator that is given no seed gets its entropy.
        self._patches.intercept(
            look_up(random, "bit_generator"),
            "randbits",
            lambda original, bits: self._seed_for_script("seed-own-generators"),
        )

    def _seed_torch(self, torch: Any) -> None:
        manual_seed = look_up(torch, "manual_seed")
        self._seed_global("seed-torch", manual_seed, lambda: torch.get_rng_state().tolist())
        self._patches.intercept(torch, "manual_seed", partial(self._reseed_global, "seed-torch"))
        self._patches.intercept(
            torch, "seed", lambda original: self._reseed_global("seed-torch", manual_seed).initial_seed()
        )

    # Seeds.

    def _seed_global(self, remedy: str, seed: Callable[[int], object], state: Callable[[], object]) -> None:
        seed(self._next_seed(remedy))
        first = state()
        self._unseeded[remedy] = lambda: state() != first

    def _reseed_global(self, remedy: str, original: Any, /, *args: object, **kwargs: object) -> Any:
        """Stands in for a function that seeds a global generator."""
        self._note_if_drawn_from(remedy)
        if _first_argument(args, kwargs) is None:
            return original(self._seed_for_script(remedy))
        return self._pass_seed(original, *args, **kwargs)

    def _pass_seed(self, original: Any, /, *args: object, **kwargs: object) -> Any:
        if isinstance(_first_argument(args, kwargs), int | float):
            self._sight("fixed-seeds")
            if "fixed-seeds" in self._remedies:
                return original(0)
        return original(*args, **kwargs)

    def _seed_for_script(self, remedy: str) -> int:
        return self._next_seed(remedy, self._sight(remedy))

    def _next_seed(self, remedy: str, function: str = "") -> int:
        """32 bits, which every generator takes. They are counted by function, so that one elsewhere shifts none."""
        number = self._seeds_given[remedy, function]
        self._seeds_given[remedy, function] += 1
        draw = 0 if remedy in self._remedies else self._draw
        return xxh32_intdigest(ascii((remedy, function, number, draw)).encode())

    # The clock and the system's entropy.

    def _fixes_clock(self) -> bool:
        if origin(file_of(direct_caller())) != "user":
            return False
        self._sight("fixed-clock")
        return "fixed-clock" in self._remedies

    def _read_clock(self, tick: float, original: Callable[[], float]) -> float:
        if not self._fixes_clock():
            return original()
        now = _FIXED_TIME + tick * self._ticks
        self._ticks += 1  # a script may divide by a duration
        return now

    def _read_pid(self, original: Callable[[], int]) -> int:
        return _FIXED_PID if self._fixes_clock() else original()

    def _read_entropy(self, original: Callable[[int], bytes], size: int) -> bytes:
        if origin(file_of(direct_caller(*_PASS_ENTROPY_ON))) != "user":
            return original(size)
        function = self._sight("fixed-entropy")
        if "fixed-entropy" not in self._remedies:
            return original(size)
        words = [self._next_seed("fixed-entropy", function).to_bytes(4, "big") for _ in range(0, size, 4)]
        return b"".join(words)[:size]

    # Sightings.

    def _sight(self, remedy: str) -> str:
        """Notes the line of the script that is running, and returns the name of its function."""
        frame = users_frame()
        if frame is None or _is_importing(frame):  # what a library sets up for itself is not the script's
            return ""
        self._note(Sighting(remedy, f"{frame.f_code.co_filename}:{frame.f_lineno}"))
        return frame.f_code.co_name

    def _note_if_drawn_from(self, remedy: str) -> None:
        was_drawn_from = self._unseeded.pop(remedy, None)
        if was_drawn_from and was_drawn_from():
            self._note(Sighting(remedy, ""))

    def _note(self, sighting: Sighting) -> None:
        if sighting not in self._noted:
            self._noted.add(sighting)
            append_line(self._path, "\t".join(sighting))


def _first_argument(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return next(iter((*args, *kwargs.values())), None)


def _is_importing(frame: FrameType) -> bool:
    from opcode import opname

    return opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


def _is_called_from(module: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None

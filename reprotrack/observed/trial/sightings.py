"""Where a trial's script took chance from. All its processes write to one file in the trial's shared folder."""

from __future__ import annotations

import os
import sys
from collections import Counter
from types import FrameType
from typing import NamedTuple

from reprotrack.observed.origins import users_frame
from reprotrack.observed.trial.orders import append_line, read_lines

FORWARDS_CALLS = True  # see origins.py

_FILE = "sightings.txt"
_VALUES_OF_A_PLACE = 2  # enough to tell one value from several


class Sighting(NamedTuple):
    """A use of chance."""

    source: str  # the name of the remedy that would end it, where there is one
    place: str = ""  # "FILE:LINE"; empty for a global generator, which is drawn from in many places
    value: str = ""  # of a seed that the script gave


def read_sightings(folder: os.PathLike[str]) -> tuple[Sighting, ...]:
    """In the order in which they came."""
    lines = read_lines(os.path.join(folder, _FILE))
    return tuple(Sighting(*line.split("\t", 2)) for line in lines if "\t" in line)


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class SightingLog:
    """Notes each sighting of one process once."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, _FILE)
        self._noted: set[Sighting] = set()
        self._values: Counter[tuple[str, str]] = Counter()

    def sight(self, source: str, value: str = "") -> FrameType | None:
        """Notes the line of the script that is running, and returns its frame. None if the script is not at work."""
        frame = users_frame()
        if frame is None or _is_importing_below(frame):  # what a library sets up for itself is not the script's
            return None
        self.note(Sighting(source, place_of(frame), value))
        return frame

    def note(self, sighting: Sighting) -> None:
        where = sighting.source, sighting.place
        if sighting not in self._noted and self._values[where] < _VALUES_OF_A_PLACE:
            self._noted.add(sighting)
            self._values[where] += 1
            append_line(self._path, "\t".join(sighting))


def _is_importing_below(outer: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outer:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def is_called_from(module: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None

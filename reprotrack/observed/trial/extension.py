"""Carries out a Recipe in each Python process of a trial, before any of the user's code."""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from typing import Any

from reprotrack.errors import swallowing
from reprotrack.observed.torch.settings import apply_setting, pin_settings
from reprotrack.observed.trial import trackers
from reprotrack.observed.trial.entropy import Entropy

FORWARDS_CALLS = True  # see origins.py

# Files in the trial's shared folder.
ORDERS = "orders.json"
STOP = "stop"
RECIPE_FIELDS = ("settings", "imports", "listings", "draw", "remedies", "random_hash", "trace")

_SCRIPT_STARTS = ("cpython.run_file", "cpython.run_module", "cpython.run_command")


def install(observer: Any, folder: str) -> None:
    with open(os.path.join(folder, ORDERS), encoding="utf-8") as file:
        orders = json.load(file)
    if orders["random_hash"] and (seed := os.environ.pop("PYTHONHASHSEED", None)):
        os.putenv("PYTHONHASHSEED", seed)  # child processes still inherit it
    if orders["imports"]:
        sys.addaudithook(partial(_import_first, orders["imports"]))
    if orders["overlay"]:
        from reprotrack.observed.trial.overlay import Overlay
        from reprotrack.observed.trial.redirect import Redirection

        Redirection(Overlay(**orders["overlay"])).install(observer.on_import)
    if orders["listings"]:
        from reprotrack.observed.trial.listings import order_listings

        order_listings(orders["listings"])
    trackers.install(observer.on_import, folder)
    Entropy(orders["draw"], orders["remedies"], folder).install(observer)
    if orders["settings"]:
        observer.on_import("torch", partial(_pin, observer, orders["settings"]))
    if orders["trace"]:
        from reprotrack.observed.trial.tracer import Tracer

        Tracer(observer, folder, **orders["trace"])
    observer.on_step.append(partial(_stop_if_told, observer, os.path.join(folder, STOP)))


def _stop_if_told(observer: Any, path: str, step: int) -> None:
    if os.access(path, os.F_OK):
        observer.stop_after = step


def _import_first(names: list[str], event: str, _: object) -> None:
    """At this event the script's folder is on sys.path, and the script has not begun."""
    while event in _SCRIPT_STARTS and names:
        with swallowing(ImportError):  # as in a launcher; the trial's record shows the order that came out
            __import__(names.pop(0))


def _pin(observer: Any, timetables: dict[str, list[tuple[int, str]]], torch: Any) -> None:
    values = {name: timetable[0][1] for name, timetable in timetables.items()}
    pin_settings(torch, values)

    def follow_timetable(ended: int) -> None:
        for name, timetable in timetables.items():
            for step, value in timetable:
                if step == ended + 1:
                    values[name] = value
                    apply_setting(torch, name, value)

    observer.on_step.append(follow_timetable)

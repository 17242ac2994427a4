"""Finds the weights that a checkpoint should have set, and that were left as they were drawn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from reprotrack.diff.ranking.changes import WEIGHTS_SUFFIXES
from reprotrack.explainer.advice import not_tried
from reprotrack.results.comparison import Divergence
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Entry
from reprotrack.text import first_few


class UnloadedWeights(NamedTuple):
    names: Sequence[str]
    checkpoints: Sequence[str]

    @property
    def text(self) -> str:
        names, files = first_few(self.names), first_few(self.checkpoints)
        return f"The script read {files}, yet the seed decides {names}: not loaded from it, or drawn again afterwards."

    @property
    def fix(self) -> str:
        return not_tried(f"load {first_few(self.names)} too, unless they are meant to be new: check the missing keys")


def unloaded_weights(first: Record, second: Record, at: Divergence) -> UnloadedWeights | None:
    """For two runs that are known to differ by a seed alone, and that part at `at`."""
    if at.phase != "init":
        return None
    checkpoints = [name.removeprefix("file.") for name in first.facts if _is_shared_checkpoint(name, first, second)]
    ours, theirs = _initial_weights(first, at), _initial_weights(second, at)
    shared = [name for name in ours if name in theirs]
    drawn = [name for name in shared if ours[name].digest != theirs[name].digest]
    # Such a file may hold data. Vectors are often constants, but an equal matrix shows that weights were loaded.
    equal_matrix = any(len(ours[name].form.shape) > 1 for name in set(shared) - set(drawn))
    loaded = equal_matrix or any(name.startswith("resume.model.") for name in first.facts)
    if checkpoints and drawn and loaded:
        return UnloadedWeights(drawn, checkpoints)
    return None


def _is_shared_checkpoint(name: str, first: Record, second: Record) -> bool:
    if not (name.startswith("file.") and name.lower().endswith(WEIGHTS_SUFFIXES)):
        return False
    return name in second.facts and first.facts[name].value == second.facts[name].value


def _initial_weights(record: Record, at: Divergence) -> dict[str, Entry]:
    return {
        entry.site.name: entry for entry in record.all_traces[at.trace].entries(at.step) if entry.site.phase == "init"
    }

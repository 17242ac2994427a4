"""Keeps a wide run on the track of a native one."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from reprotrack.observed.trial.probe.log import Probed
from reprotrack.observed.trial.probe.spool import SpoolReader
from reprotrack.observed.trial.probe.summaries import Summariser
from reprotrack.observed.trial.probe.widening import Widening

if TYPE_CHECKING:
    from torch import Tensor

FORWARDS_CALLS = True  # see origins.py

_SAME_VALUE = 0.1  # relative distance at which a recomputed output is still taken for an earlier one


class Follower:
    """At each site it measures how far the native value is from the wide one, and then goes on with the native value.

    So an error is that of one module on the very inputs that it had, or of one update from the very gradients. Nothing
    piles up over layers and steps, and neither a chaotic model nor Adam can blow it up.
    """

    def __init__(self, spool: SpoolReader, widening: Widening, summariser: Summariser) -> None:
        self._spool = spool
        self._shadows = widening.shadows
        self._calls = widening.calls
        self._summariser = summariser
        self._outputs: dict[tuple[str, str], list[Probed]] = defaultdict(list)  # of this step, by name and path
        self._chose_in_step = False

    def begin_step(self) -> None:
        self._outputs.clear()
        self._chose_in_step = False

    def follow(self, probed: Probed, tensor: Tensor) -> None:
        calls = self._calls
        probed.drew, probed.chose = calls.drew, calls.chose
        self._chose_in_step |= calls.chose
        if probed.phase == "gradient":  # it depends on the whole pass
            probed.chose = self._chose_in_step
        calls.drew = calls.chose = False
        native = self._spool.get(probed.key, like=tensor)
        if native is None:
            return
        exact = self._shadows.read(tensor)
        probed.error = self._summariser.distance(native, exact, has_nonfinite=probed.summary.nonfinite > 0)
        self._shadows.assign(tensor, native)
        if probed.phase == "forward":
            self._outputs[probed.name, probed.path].append(probed)

    def follow_recomputed(self, name: str, path: str, tensor: Any) -> None:
        """Activation checkpointing calls a module again in the backward pass, where it is no site."""
        for probed in reversed(self._outputs[name, path]):
            native = self._spool.get(probed.key, like=tensor)
            if native is None:
                continue
            distance = self._summariser.distance(native, self._shadows.read(tensor))
            if distance <= _SAME_VALUE * math.sqrt(probed.summary.squares):
                self._shadows.assign(tensor, native)
                return

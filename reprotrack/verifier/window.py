"""Which steps to check."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from reprotrack.results.comparison import Comparison
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Trace

DEFAULT_STEPS = 8
_SHORT_RUN = 12  # steps; it is checked whole, with its final weights and what it saves
_FROM_THE_START = 32  # a divergence before this step may stem from state that differed sooner, such as Adam's
_WITHIN_REACH = 64  # steps
_RATES_READ = 2000  # steps, spread over a longer run
_SAME_RATE = 1e-6


class Window(NamedTuple):
    first: int
    last: int | None  # None runs the scripts to their end

    def holds(self, step: int) -> bool:
        return self.last is None or step <= self.last


def choose_window(comparison: Comparison, baseline: Record, candidate: Record, steps: int | None) -> Window:
    """It holds the first divergence. Without `steps`, it also reaches a near step whose learning rates part."""
    divergence = comparison.first_divergence
    parting = min(divergence.step, max(0, baseline.steps - 1)) if divergence else 0
    first = parting if parting >= _FROM_THE_START else 0
    last = max(first + (steps or DEFAULT_STEPS) - 1, parting + (0 if steps else 2))
    if steps is None:
        later = step_where_rates_part(baseline, candidate)
        if later is not None and later < first + _WITHIN_REACH:
            last = max(last, later + 1)
        last = max(last, first + _SHORT_RUN) if max(baseline.steps, candidate.steps) <= first + _SHORT_RUN else last
    return Window(first, None if last >= max(baseline.steps, candidate.steps) - 1 else last)


def step_where_rates_part(baseline: Record, candidate: Record) -> int | None:
    """A step whose learning rates stand in another ratio than the first step's. Rounding cannot cause that."""
    ours, theirs = (next(iter(record.traces.values()), None) for record in (baseline, candidate))
    if ours is None or theirs is None or ours.whole_steps != theirs.whole_steps:
        return None
    first_ratio = None
    for step in range(0, ours.whole_steps, math.ceil(ours.whole_steps / _RATES_READ) or 1):
        rates = _largest_rate(ours, step), _largest_rate(theirs, step)
        if not any(rates):
            continue
        ratio = math.atan2(*rates)  # it takes a rate of 0 too
        if first_ratio is None:
            first_ratio = ratio
        elif not math.isclose(ratio, first_ratio, rel_tol=_SAME_RATE):
            return step
    return None


def _largest_rate(trace: Trace, step: int) -> float:
    digests, _ = trace.digests(step)
    sites = (site for layout in trace.layouts(step) for site, _ in trace.layout(layout))
    places = [place for place, site in enumerate(sites) if (site.phase, site.path) == ("hyperparameter", "lr")]
    return max((struct.unpack("<d", digests[place].tobytes())[0] for place in places), default=0.0)

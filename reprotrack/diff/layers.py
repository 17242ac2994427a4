"""How the error grows from layer to layer, in steps whose tensors can be measured one by one."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from reprotrack.diff.align import TracePair
from reprotrack.diff.pairing import StepPair
from reprotrack.diff.sizes import BatchSizes
from reprotrack.results.comparison import Divergence, LayerError, LayerErrors
from reprotrack.schema.trace_format import DETAILED

_PHASES = ("forward", "gradient", "parameter")
_SITES = 200  # of each phase
_TRIED_STEPS = 24


def layer_errors(traces: TracePair, first: Divergence) -> tuple[LayerErrors, ...]:
    """In the earliest such step from the first divergence on, and in the latest that is found."""
    later = np.arange(first.step, traces.computed_steps.stop)
    if not len(later):
        return ()
    # Past the opening steps, tensors have sketches of their own in ever fewer of the steps that have inner outputs.
    summaries, _ = traces.summaries(first.step, traces.computed_steps.stop)
    is_detailed = summaries["flags"] & DETAILED != 0
    round_steps = [later[later % (100 << power) == 0] for power in range(_TRIED_STEPS)]
    tried = {int(step) for steps in (later, later[is_detailed], *round_steps) for step in (*steps[:2], *steps[-2:])}
    earliest = _first_measurable(traces, sorted(tried))
    if earliest is None:
        return ()
    latest = _first_measurable(traces, sorted((step for step in tried if step > earliest.step), reverse=True))
    return (earliest, latest) if latest else (earliest,)


def _first_measurable(traces: TracePair, steps: Iterable[int]) -> LayerErrors | None:
    return next(filter(None, (_in_step(traces.step(number)) for number in steps)), None)


def _in_step(step: StepPair) -> LayerErrors | None:
    """None unless most of the differing tensors have an error of their own."""
    pairs = _layer_pairs(step)
    wanted = np.zeros_like(step.alone.unequal)
    wanted[0, pairs] = step.unequal[pairs]
    sizes = BatchSizes(step.alone)
    sizes.measure(l2=wanted, ulp=np.zeros_like(wanted))
    layers = []
    unmeasured = 0
    for pair, error in zip(pairs, sizes.l2.take((0, pairs)).listed(), strict=True):
        at = step.locate(step.baseline.entry(step.pairing.in_baseline[pair]))
        if not step.unequal[pair]:
            layers.append(LayerError(at.phase, at.label, 0.0))
        elif error and error.source != "phase":
            layers.append(LayerError(at.phase, at.label, error.relative))
        else:
            unmeasured += 1
    if sum(layer.relative_error != 0 for layer in layers) <= unmeasured:
        return None
    return LayerErrors(step.number, tuple(layers))


def _layer_pairs(step: StepPair) -> list[int]:
    """Of each phase, the first call of every site. Validation, and what a backward pass repeats, are left out."""
    slots = step.baseline.outline.slots[step.pairing.in_baseline]
    is_first_call = step.baseline.outline.calls[step.pairing.in_baseline] == 0
    chosen = []
    for phase in _PHASES:
        pairs = step.in_phase(phase)
        pairs = pairs[is_first_call[pairs] & step.judged[pairs]]
        is_repeat = slots["no_grad"][pairs] if phase == "forward" else slots["detail"][pairs]
        if not is_repeat.all():
            pairs = pairs[~is_repeat]
        chosen += pairs[np.linspace(0, len(pairs) - 1, min(len(pairs), _SITES)).astype(int)].tolist()
    return chosen

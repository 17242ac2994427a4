"""Recognises a run that restarted from another's checkpoint, and names what it did not restore."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from reprotrack.diff.align import TracePair
from reprotrack.diff.context import differing_generators, differing_options, differing_rate
from reprotrack.diff.steps import StepReader
from reprotrack.results.comparison import Divergence, Unrestored
from reprotrack.schema.record import Record

# With several optimizers a step may record only some parameters, so a model's state spans a few steps.
_SPAN = 4
_TRIES = 64


def _state_after(reader: StepReader, step: int, phase: str) -> dict[tuple[str, str], int]:
    state: dict[tuple[str, str], int] = {}
    for number in range(max(0, step - _SPAN + 1), step + 1):
        state |= reader[number].latest(phase)
    return state


def restart_step(baseline: Record, candidate: Record) -> int | None:
    """The baseline's step that begins with the weights that the candidate began with, if it is not step 0."""
    key = next((key for key in baseline.traces if key in candidate.traces), None)
    if key is None or not (len(baseline.traces[key].steps) and len(candidate.traces[key].steps)):
        return None
    a, b = StepReader(baseline.traces[key]), StepReader(candidate.traces[key])
    fresh, loaded = a[0].latest("init"), b[0].latest("init")
    trained = {site.name for site in a.trace.sites if site.phase == "parameter"}
    probe = next((name for name in loaded if name[0] in trained and fresh.get(name) != loaded[name]), None)
    if probe is None:
        return None
    matches = []
    for step in islice(a.trace.steps_holding(loaded[probe]), _TRIES):
        state = _state_after(a, step, "parameter")
        if probe in state and all(state.get(name, digest) == digest for name, digest in loaded.items()):
            matches.append(step + 1)
    # Weights can stand still for a while (a learning rate of 0, another optimizer's turn); the data tells which step.
    inputs = b[0].latest("input")
    same_data = (step for step in matches if step < len(a) and a[step].latest("input") == inputs)
    return next(same_data, matches[0] if matches else None)


def unrestored(candidate: Record, pair: TracePair, first: Divergence) -> Iterator[Unrestored]:
    """Looks at the step that diverged, since what differs later may be its effect."""
    for generator in differing_generators(pair, first.step):
        if generator.moved:
            yield Unrestored("generator", f"the {generator.name} generator is in use and in another state")
    if first.inputs_equal is False:
        yield Unrestored("data order", f"step {first.step} got another batch")
    for name in _empty_optimizers(candidate):
        yield Unrestored("optimizer", f"{name} began with no state")
    if group := differing_options(pair, first.step):
        yield Unrestored("optimizer", f"{group} has other options")
    later = range(first.step, min(pair.end, first.step + 1_000))
    if rate := next(filter(None, (differing_rate(pair, step) for step in later)), None):
        values = f"{rate.candidate:.6g} in place of {rate.baseline:.6g}"
        in_optimizer = rate.step == pair.offset and _only_scheduler_restored(candidate)
        reason = f"the learning rate at step {rate.step} is {values}"
        yield Unrestored("optimizer" if in_optimizer else "scheduler", reason)
    buffers, loaded = _state_after(pair.a, pair.offset - 1, "buffer"), pair.b[0].latest("init")
    if stale := next((name for name, digest in loaded.items() if buffers.get(name, digest) != digest), None):
        yield Unrestored("buffers", f"{stale[0]} did not begin with the value it had at the checkpoint")


def _only_scheduler_restored(record: Record) -> bool:
    """The present learning rate is saved with the optimizer, and loading a scheduler does not set it."""
    schedulers, optimizers = (
        {fact.value for fact in record.facts.values() if fact.id.startswith(f"resume.{part}.")}
        for part in ("scheduler", "optimizer")
    )
    return schedulers == {"restored"} and "empty" in optimizers


def _empty_optimizers(record: Record) -> Iterator[str]:
    for fact in record.facts.values():
        name = fact.id.removeprefix("resume.optimizer.")
        if name != fact.id and fact.value == "empty" and "@" not in name:
            momentum = record.facts.get(f"observed.optimizer.{name}.momentum")
            if name != "SGD" or (momentum and momentum.value not in ("0", "0.0")):  # plain SGD has no state to lose
                yield name

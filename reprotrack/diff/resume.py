"""Recognises a run that restarted from another's checkpoint, and names what it did not restore."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from reprotrack.diff.align import TracePair, trace_pairs
from reprotrack.diff.context import differing_generators, differing_options, differing_rate
from reprotrack.diff.steps import DigestsByName, StepReader
from reprotrack.results.comparison import Divergence, LostState, Unrestored
from reprotrack.schema.record import Record
from reprotrack.schema.run import Note

# With several optimizers a step may record only some parameters, so a model's state spans a few steps.
_STEPS_OF_A_STATE = 4
_CHECKPOINTS_TRIED = 64
_STEPS_SEARCHED_FOR_RATES = 1_000


def resume_offset(baseline: Record, candidate: Record, *, resumed: bool) -> tuple[int, Note | None]:
    """The baseline's step to set against the candidate's step 0. A note tells why a likely restart is not taken as one.

    A fresh run that loads a leftover checkpoint by mistake looks like a restart too, and must diverge at step 0.
    """
    step = restart_step(baseline, candidate)
    if step is None:
        if restart_step(candidate, baseline):
            return 0, Note("resume", "The baseline began with weights from the candidate's run: swap the two.")
        if resumed:
            unmatched = "The candidate's first weights are those of no later step of the baseline"
            return 0, Note("resume", f"{unmatched}, so both count from 0.")
        return 0, None
    began = f"The candidate began with the weights that the baseline had after step {step - 1}"
    if step >= _whole_steps(baseline):
        return 0, Note("resume", f"{began}, its last. Did it load the baseline's checkpoint?")
    if _whole_steps(baseline) == _whole_steps(candidate) and not resumed:
        return 0, Note("resume", f"{began}, yet ran as many steps. --resumed compares it from step {step} on.")
    return step, None


def _whole_steps(record: Record) -> int:
    return max(trace.whole_steps for trace in record.traces.values())


def restart_step(baseline: Record, candidate: Record) -> int | None:
    """The baseline's step that begins with the weights that the candidate began with, if it is not step 0."""
    pairs = trace_pairs(baseline, candidate)
    if not pairs or not pairs[0].shared_steps:
        return None
    reader = pairs[0].baseline
    start = pairs[0].candidate[0]
    steps = list(_steps_beginning_with(reader, start.latest("init")))
    # Weights can stand still for a while (a learning rate of 0, another optimizer's turn); the data tells which step.
    for step in steps:
        if step < len(reader) and reader[step].latest("input") == start.latest("input"):
            return step
    return steps[0] if steps else None


def first_weights(record: Record) -> DigestsByName:
    """Those that its first trace began with."""
    trace = next(iter(record.traces.values()), None)
    if trace is None or not len(trace.steps):
        return {}
    return StepReader(trace)[0].latest("init")


def _steps_beginning_with(reader: StepReader, loaded: DigestsByName) -> Iterator[int]:
    """Searches the trace for one of these weights, and checks the others only where that one is found."""
    fresh = reader[0].latest("init")
    trained = {site.name for site in reader.trace.sites if site.phase == "parameter"}
    changed = [
        (name, path) for name, path in loaded if name in trained and fresh.get((name, path)) != loaded[name, path]
    ]
    if not changed:
        return
    probe = changed[0]
    for step in islice(reader.trace.steps_holding(loaded[probe]), _CHECKPOINTS_TRIED):
        state = _state_after(reader, step, "parameter")
        if probe in state and not _contradicted(loaded, state):
            yield step + 1


def _state_after(reader: StepReader, step: int, phase: str) -> DigestsByName:
    state: DigestsByName = {}
    for number in range(max(0, step - _STEPS_OF_A_STATE + 1), step + 1):
        state |= reader[number].latest(phase)
    return state


def _contradicted(loaded: DigestsByName, state: DigestsByName) -> list[str]:
    """The names of the loaded tensors that have another digest in this state."""
    return [name for (name, path), digest in loaded.items() if state.get((name, path), digest) != digest]


def not_restored(candidate: Record, traces: TracePair, first: Divergence) -> Iterator[Unrestored]:
    """Looks at the step that diverged, since what differs later may be its effect."""
    for generator in differing_generators(traces, first.step):
        if generator.moved and not generator.equal_at_start:
            yield Unrestored("generator", f"the {generator.name} generator is in use and in another state")
    if first.inputs_equal is False:
        yield Unrestored("data order", f"step {first.step} got another batch")
    for name in _optimizers_without_state(candidate):
        yield Unrestored("optimizer", f"{name} began with no state")
    if group := differing_options(traces, traces.offset):
        yield Unrestored("optimizer", f"{group} has other options")
    if lost_rate := _lost_rate(candidate, traces, first):
        yield lost_rate
    buffers = _state_after(traces.baseline, traces.offset - 1, "buffer")
    if stale := _contradicted(traces.candidate[0].latest("init"), buffers):
        yield Unrestored("buffers", f"{stale[0]} did not begin with the value it had at the checkpoint")


def _lost_rate(candidate: Record, traces: TracePair, first: Divergence) -> Unrestored | None:
    for step in range(first.step, min(traces.end, first.step + _STEPS_SEARCHED_FOR_RATES)):
        rate = differing_rate(traces, step)
        if rate is None:
            continue
        reason = f"the learning rate at step {step} is {rate.candidate:.6g} in place of {rate.baseline:.6g}"
        state = _holder_of_the_rate(candidate, at_once=step <= traces.offset + 1)
        return Unrestored(state, reason) if state else None
    return None


def _holder_of_the_rate(record: Record, *, at_once: bool) -> LostState | None:
    """None where the restart kept the schedule, so that something else changed the rate later."""
    schedulers = set(_resume_facts(record, "scheduler").values())
    if "fresh" in schedulers:
        return "scheduler"
    if not at_once:
        return None
    # The present learning rate is saved with the optimizer, and loading a scheduler does not set it.
    if schedulers and "empty" in _resume_facts(record, "optimizer").values():
        return "optimizer"
    return "scheduler" if schedulers else "learning rate"


def _optimizers_without_state(record: Record) -> Iterator[str]:
    for name, value in _resume_facts(record, "optimizer").items():
        of_another_process = "@" in name
        if value == "empty" and not of_another_process and _keeps_state(record, name):
            yield name


def _keeps_state(record: Record, optimizer: str) -> bool:
    if optimizer != "SGD":
        return True
    momentum = record.facts.get("observed.optimizer.SGD.momentum")
    return momentum is not None and momentum.value not in ("0", "0.0")


def _resume_facts(record: Record, kind: str) -> dict[str, str | None]:
    """How each optimizer or each scheduler began, by its name."""
    prefix = f"resume.{kind}."
    return {fact.id.removeprefix(prefix): fact.value for fact in record.facts.values() if fact.id.startswith(prefix)}

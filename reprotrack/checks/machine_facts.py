"""The facts that go to MLflow with a check's result."""

from __future__ import annotations

from reprotrack.launch.isolated_call import IsolatedCall, run_call
from reprotrack.launch.isolated_main import Channel
from reprotrack.observed.fingerprint.machine import machine_facts
from reprotrack.schema.facts import Fact


def _send_facts(channel: Channel) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()
    for fact in machine_facts():
        channel.send(fact)


def facts_with_torch() -> list[Fact]:
    """Of a process that has torch and the GPU started. If those are broken, of this one, which has neither."""
    outcome = run_call(IsolatedCall(_send_facts, sends=(Fact,)))
    if outcome.problem:
        return machine_facts()
    return outcome.all(Fact)

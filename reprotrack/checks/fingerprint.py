"""The facts that go to MLflow with a check's result."""

from __future__ import annotations

import msgspec

from reprotrack.checks.child import Call, run_calls
from reprotrack.checks.child_main import Channel
from reprotrack.observed.fingerprint.machine import machine_facts
from reprotrack.schema.facts import Fact


def with_torch(channel: Channel) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()
    channel.send(facts=msgspec.to_builtins(machine_facts()))


def fingerprint() -> list[Fact]:
    """Of a process that has torch and the GPU started; of this one, which has neither, if those are broken."""
    (answer,) = run_calls([Call(f"{__name__}:with_torch")])
    return machine_facts() if answer.problem else msgspec.convert(answer.get("facts"), list[Fact])

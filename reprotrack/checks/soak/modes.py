"""The three ways to run a soak: plainly, against a planted fault, and on a kept one."""

from __future__ import annotations

import math
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reprotrack.checks.soak.kept_fault import KeptFault, read_fault
from reprotrack.checks.soak.plan import TRIPS_PER_ROUND, BitFlip, SoakPlan, first_differing_site
from reprotrack.checks.soak.supervisor import ShowProgress, SupervisedWorker, Supervisor
from reprotrack.errors import ReprotrackError
from reprotrack.results.soak import Fault, SoakResult


def _check(plan: SoakPlan) -> None:
    if problem := plan.sizes.problem():
        raise ReprotrackError(f"{problem}.", "bad-option")
    if not math.isfinite(plan.minutes * 60):
        raise ReprotrackError(f"-t {plan.minutes} is not a time. Give minutes, or 0 for ever.", "bad-option")


def soak(plan: SoakPlan, out: Path, show_progress: ShowProgress) -> SoakResult:
    """A fault's tensors are kept under `out`."""
    _check(plan)
    return Supervisor(plan, "soak", out, show_progress).run()


def self_test(plan: SoakPlan, show_progress: ShowProgress) -> SoakResult:
    """Passes only if each device is clean for two trips, and the bit flipped in the third is traced to its block."""
    _check(plan)
    chance = random.Random(plan.seed)
    site = chance.randrange(1, len(plan.sizes.sites))  # not the input, which the next trip would use again
    flip = BitFlip(trip=2, site=site, element=chance.randrange(math.prod(plan.sizes.shape)))
    plan = replace(plan, minutes=0, trips=flip.trip + 1, flip=flip)
    with tempfile.TemporaryDirectory(prefix="reprotrack-") as scratch:
        result = Supervisor(plan, "self_test", Path(scratch), show_progress).run()
    result = replace(result, faults=tuple(replace(fault, kept=None) for fault in result.faults))

    direction, block = plan.sizes.sites[site]
    planted = ("mismatch", flip.trip, direction, block, False)
    caught = sum((each.kind, each.trip, each.direction, each.block, each.lasting) == planted for each in result.faults)
    flipped = f"one bit flipped in block {block} ({direction})"
    if result.interrupted or result.verdict == "inconclusive":
        return replace(result, verdict="inconclusive", reason="the self-test did not run to its end")
    if caught == len(result.devices):
        return replace(result, verdict="passed", reason=f"{flipped} was caught, and its block named")
    if caught < len(result.faults):
        return replace(result, reason=f"a fault other than the planted one: {result.reason}")
    return replace(result, verdict="failed", reason=f"{flipped} was not caught")


def replay(plan: SoakPlan, folder: Path, show_progress: ShowProgress) -> SoakResult:
    """One round on the kept tensors. On the same platform, the bits must also be those of the healthy trips."""
    kept = read_fault(folder)
    plan = replace(plan, sizes=kept.sizes, seed=kept.seed, trips=TRIPS_PER_ROUND, replay=str(folder))
    _check(plan)
    supervisor = Supervisor(plan, "replay", folder, show_progress)
    result = supervisor.run()
    if result.verdict != "passed":
        return result
    faults = _faults_against(kept, supervisor.workers)
    if faults:
        return replace(result, verdict="failed", reason=f"{faults[0].device}: {faults[0].message}", faults=faults)
    if not kept.faulty and not result.rounds_compared:
        return replace(result, verdict="inconclusive", reason="two devices disagreed: name both with -i to replay that")
    notes = [
        f"{worker.state.device}: not compared with the kept digests, which came from {kept.platform}"
        for worker in supervisor.workers
        if worker.platform != kept.platform
    ]
    return replace(result, reason="the fault did not come back", notes=(*result.notes, *notes))


def _faults_against(kept: KeptFault, workers: Sequence[SupervisedWorker]) -> tuple[Fault, ...]:
    faults = []
    for worker in workers:
        if worker.platform != kept.platform or not kept.healthy:
            continue
        site = first_differing_site(kept.healthy, worker.first_digests)
        if site is None:
            continue
        came_back = worker.first_digests == kept.faulty
        message = "it gave the faulty bits again" if came_back else "it gave other bits than before"
        direction, block = kept.sizes.sites[site]
        fault = Fault("mismatch", worker.state.device, message, kept.round)
        faults.append(replace(fault, direction=direction, block=block, lasting=True))
    return tuple(faults)

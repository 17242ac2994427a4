"""The three ways to run a soak: plainly, against a planted fault, and on a kept one."""

from __future__ import annotations

import math
import random
import tempfile
from dataclasses import replace
from pathlib import Path

from reprotrack.checks.soak.kept import read_fault
from reprotrack.checks.soak.plan import TRIPS_PER_ROUND, Flip, SoakPlan
from reprotrack.checks.soak.result import Fault, SoakResult, first_difference
from reprotrack.checks.soak.supervise import Progress, Supervisor
from reprotrack.errors import ReprotrackError


def _check(plan: SoakPlan) -> None:
    if problem := plan.sizes.problem():
        raise ReprotrackError(f"{problem}.", "bad-option")
    if not math.isfinite(plan.minutes * 60):
        raise ReprotrackError(f"-t {plan.minutes} is not a time. Give minutes, or 0 for ever.", "bad-option")


def soak(plan: SoakPlan, out: Path, progress: Progress | None = None) -> SoakResult:
    _check(plan)
    return Supervisor(plan, out, progress).run()


def self_test(plan: SoakPlan, progress: Progress | None = None) -> SoakResult:
    """Passes only if each device is clean for two trips, and the bit flipped in the third is traced to its block."""
    _check(plan)
    sites, choose = plan.sizes.sites, random.Random(plan.seed)
    flip = Flip(trip=2, site=choose.randrange(1, len(sites)), element=choose.randrange(math.prod(plan.sizes.shape)))
    with tempfile.TemporaryDirectory(prefix="reprotrack-") as scratch:
        result = Supervisor(replace(plan, minutes=0, trips=flip.trip + 1, flip=flip), Path(scratch), progress).run()
    direction, block = sites[flip.site]
    planted = ("mismatch", flip.trip, direction, block, False)
    caught = [
        fault
        for fault in result.faults
        if (fault.kind, fault.trip, fault.direction, fault.block, fault.lasting) == planted
    ]
    result = replace(result, mode="self_test", faults=tuple(replace(fault, kept=None) for fault in result.faults))
    where = f"one bit flipped in block {block} ({direction})"
    if result.interrupted or result.verdict == "inconclusive":
        return replace(result, verdict="inconclusive", reason="the self-test did not run to its end")
    if len(caught) == len(result.devices):
        return replace(result, verdict="passed", reason=f"{where} was caught, and its block named")
    if len(caught) < len(result.faults):
        return replace(result, reason=f"a fault other than the planted one: {result.reason}")
    return replace(result, verdict="failed", reason=f"{where} was not caught")


def replay(plan: SoakPlan, folder: Path, progress: Progress | None = None) -> SoakResult:
    """One round on the kept tensors. On the same platform, the bits must also be those of the healthy trips."""
    kept = read_fault(folder)
    plan = replace(plan, sizes=kept.sizes, seed=kept.seed, trips=TRIPS_PER_ROUND, replay=str(folder))
    _check(plan)
    supervisor = Supervisor(plan, folder, progress)
    result = replace(supervisor.run(), mode="replay")
    if result.verdict != "passed":
        return result
    faults, notes = [], list(result.notes)
    for device, platform, digests in supervisor.first_rounds:
        if platform != kept.platform:
            notes.append(f"{device}: not compared with the kept digests, which came from {kept.platform}")
        elif kept.healthy and (site := first_difference(list(kept.healthy), digests)) is not None:
            message = (
                "it gave the faulty bits again" if tuple(digests) == kept.faulty else "it gave other bits than before"
            )
            direction, block = kept.sizes.sites[site]
            faults.append(Fault("mismatch", device, message, kept.round, None, direction, block, lasting=True))
    if faults:
        return replace(result, verdict="failed", reason=f"{faults[0].device}: {faults[0].message}", faults=(*faults,))
    if not (kept.faulty or result.rounds_compared):
        return replace(result, verdict="inconclusive", reason="two devices disagreed: name both with -i to replay that")
    return replace(result, reason="the fault did not come back", notes=(*notes,))

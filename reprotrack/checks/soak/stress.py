"""Runs round after round on one device, and looks into the first trip that goes wrong."""

from __future__ import annotations

import itertools
import math
import os
import time
from dataclasses import replace
from pathlib import Path

import psutil
from safetensors import SafetensorError

from reprotrack.checks.soak.device import identify
from reprotrack.checks.soak.kept_fault import TENSORS_FILE, KeptFault, bad_replay, write_fault
from reprotrack.checks.soak.messages import FaultWasKept, RoundDigests, WorkerNote, WorkerProgress, WorkerTask
from reprotrack.checks.soak.plan import RERUNS, TOLERANCE, TRIPS_PER_ROUND, device_label, first_differing_site
from reprotrack.checks.soak.workload import Trip, Workload
from reprotrack.errors import swallowed
from reprotrack.launch.isolated_main import Channel
from reprotrack.observed.torch.tensors import tensor_difference
from reprotrack.results.soak import Fault, FaultKind

_REPORT_SECONDS = 0.25


class StressTest:
    """A round's first trip must be within the tolerance, and every later one must have the first one's bits.

    A trip counts as checked only once another has given the same bits. The test ends at the first fault. Otherwise it
    ends only right after a progress report, so the supervisor always has the final count.
    """

    def __init__(self, channel: Channel, task: WorkerTask, work: Workload) -> None:
        self._channel = channel
        self._task = task
        self._plan = task.plan
        self._work = work
        self._round = 0
        self._trips_checked = 0
        self._max_error = 0.0
        self._start_time = self._report_time = time.monotonic()

    def run(self) -> None:
        for round_number in itertools.count():
            self.prepare(round_number)
            if not self._run_round():
                return

    def prepare(self, round_number: int) -> None:
        """Puts the round's weights and input on the device."""
        self._round = round_number
        if self._plan.replay is None:
            self._work.draw(self._plan.seed, round_number)
            return
        try:
            self._work.load(os.path.join(self._plan.replay, TENSORS_FILE))
        except (SafetensorError, ValueError, OSError) as error:
            raise bad_replay(self._plan.replay, f"{TENSORS_FILE} cannot be used: {error}") from error

    def keep(self, fault: KeptFault) -> None:
        """Saves the fault with the tensors that are on the device."""
        folder = Path(self._task.fault_folder)
        try:
            folder.mkdir(parents=True)
            write_fault(folder, fault)
            self._work.save(str(folder / TENSORS_FILE))
        except (OSError, SafetensorError) as error:
            swallowed(error)
            self._channel.send(WorkerNote(f"the tensors could not be kept in {folder}: {error}"))
        else:
            self._channel.send(FaultWasKept(self._task.fault_folder))

    def _run_round(self) -> bool:
        """Returns whether to go on."""
        first = self._work.trip()
        if not first.within_tolerance:
            self._investigate(first, first, 0)
            return False
        self._max_error = max(self._max_error, first.error)
        flip = self._plan.flip
        for number in range(1, TRIPS_PER_ROUND):
            trip = self._work.trip(first, flip if flip and flip.trip == number else None)
            if trip is not first:
                self._report()
                self._investigate(first, trip, number)
                return False
            self._trips_checked += 1
            if number == 1:  # the first trip is now checked too
                self._trips_checked += 1
                self._channel.send(RoundDigests(self._round, first.digests))
            if self._is_report_due():
                self._report()
                if self._should_stop():
                    return False
        return True

    def _has_all_trips(self) -> bool:
        return self._plan.trips is not None and self._trips_checked >= self._plan.trips

    def _is_report_due(self) -> bool:
        is_first_repeat = self._trips_checked == 2
        return is_first_repeat or self._has_all_trips() or time.monotonic() - self._report_time > _REPORT_SECONDS

    def _should_stop(self) -> bool:
        is_orphan = not psutil.pid_exists(self._task.supervisor_pid)
        return self._has_all_trips() or self._channel.asked_to_stop() or is_orphan

    def _report(self) -> None:
        self._report_time = time.monotonic()
        self._channel.send(WorkerProgress(self._trips_checked, self._report_time - self._start_time, self._max_error))

    def _investigate(self, first: Trip, latest: Trip, number: int) -> None:
        """`latest` is trip `number`. It differs from `first`, or it is `first` and past the tolerance.

        Reruns from fresh weights and input tell a passing fault, which is one trip that all the others contradict, from
        a lasting one. They may show that it was the first trip that was wrong.
        """
        # At once, since a failing device may not survive the reruns.
        self._channel.send(self._describe(latest, number, first_differing_site(first.digests, latest.digests)))

        healthy = self._steady_rerun()
        first_was_never_repeated = number <= 1
        if healthy and first_was_never_repeated and (first is latest or healthy.digests == latest.digests):
            wrong, number = first, 0
        elif healthy and healthy.digests == first.digests:
            wrong = latest
        else:
            wrong, healthy = latest, None

        fault = replace(self._measure(wrong, number, against=healthy or first), lasting=healthy is None)
        self._channel.send(fault)
        if self._plan.replay is None:
            plan = self._plan
            platform = identify(self._work.input.device).platform
            agreed = healthy.digests if healthy else ()
            self.keep(KeptFault(plan.sizes, plan.seed, self._round, fault.message, platform, wrong.digests, agreed))

    def _steady_rerun(self) -> Trip | None:
        """None unless the reruns agree with each other and are within the tolerance."""
        self.prepare(self._round)
        rerun = self._work.trip()
        steady = all(self._work.trip(rerun) is rerun for _ in range(RERUNS - 1))
        if steady and rerun.within_tolerance:
            return rerun
        return None

    def _measure(self, wrong: Trip, number: int, *, against: Trip) -> Fault:
        site = first_differing_site(wrong.digests, against.digests)
        if site is None and math.isnan(wrong.error):
            site = self._work.first_nonfinite_site()
        fault = self._describe(wrong, number, site)
        if wrong is against:
            return fault
        halves = [tensor_difference(good, bad) for good, bad in zip(against.halves, wrong.halves, strict=True)]
        return replace(
            fault,
            differing=sum(half.differing for half in halves),
            max_ulp=max(half.max_ulp or 0 for half in halves),
            max_abs=max(half.max_abs for half in halves),
        )

    def _describe(self, wrong: Trip, number: int, site: int | None) -> Fault:
        kind, message = _symptom(wrong)
        fault = Fault(kind, device_label(self._task.device), message, self._round, number)
        if site is None:
            return fault
        direction, block = self._plan.sizes.sites[site]
        return replace(fault, direction=direction, block=block)


def _symptom(wrong: Trip) -> tuple[FaultKind, str]:
    if math.isnan(wrong.error):
        return "nonfinite", "the round trip gave NaN or infinity"
    if not wrong.within_tolerance:
        return "tolerance", f"the round trip is off by {wrong.error:.3g}, more than {TOLERANCE:g}"
    return "mismatch", "the same work gave other bits"

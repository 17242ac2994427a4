"""Starts a worker for each device, follows them, and decides the verdict."""

from __future__ import annotations

import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from reprotrack.checks.soak.kept_fault import KeptFault
from reprotrack.checks.soak.messages import (
    WORKER_MESSAGES,
    FaultWasKept,
    GpuCount,
    RoundDigests,
    WorkerNote,
    WorkerProgress,
    WorkerReady,
    WorkerRefusal,
    WorkerTask,
)
from reprotrack.checks.soak.peers import PeerMismatch, Peers
from reprotrack.checks.soak.plan import CPU, TOLERANCE, SoakPlan, TripDigests, device_label
from reprotrack.checks.soak.sensors import Sensors
from reprotrack.checks.soak.worker import count_gpus, keep_round, soak_device
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.launch.isolated_call import POLL_SECONDS, IsolatedCall, RunningCall, run_call, started
from reprotrack.results.checks import CheckVerdict
from reprotrack.results.soak import Fault, FaultKind, SoakedDevice, SoakMode, SoakProgress, SoakResult

ShowProgress = Callable[[SoakProgress], None]

HANG_SECONDS = 600
_HANG_TRIPS = 20  # the time of this many trips, where that is longer
_SENSOR_SECONDS = 1
_LAST_REPORT_SECONDS = 2  # what Ctrl-C waits for healthy workers
_KILL_SIGNALS = (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM))


class SupervisedWorker:
    """What the supervisor knows of one worker."""

    def __init__(self, task: WorkerTask, call: RunningCall) -> None:
        self.task = task
        self.call = call
        self.state = SoakedDevice(device_label(task.device))
        self.platform = ""  # known once it is ready
        self.sensors: Sensors | None = None
        self.fault: Fault | None = None
        self.first_digests: TripDigests = ()
        self.uncompared_rounds: list[RoundDigests] = []
        self.silent_seconds = 0.0
        self.ended = False

    def fail(self, kind: FaultKind, message: str) -> None:
        """The first fault stands."""
        if self.fault is None:
            self.fault = Fault(kind, self.state.device, message)

    def is_hung(self) -> bool:
        if not self.state.trips:  # a CPU's first trips can take any time
            return self.task.device != CPU and self.silent_seconds > HANG_SECONDS
        return self.silent_seconds > max(HANG_SECONDS, _HANG_TRIPS * self.state.seconds / self.state.trips)

    def read_sensors(self) -> None:
        if self.sensors:
            self.state = self.sensors.read_into(self.state)
            if self.state.ecc_uncorrected:
                self.fail("ecc", f"its memory had {self.state.ecc_uncorrected} uncorrected ECC errors")


class Supervisor:
    """Runs one soak.

    Each device has a worker process, so that a crash or a hang of one is seen from outside. Workers find the faults of
    their own trips. The supervisor adds those that a worker cannot see: its death, its silence, ECC errors, and digests
    that differ from those of its peers.

    - The clock starts when every worker is ready or has ended.
    - The first fault stops all workers, but the faulty one may finish its reruns and keep its tensors.
    - A pass needs a repeated trip on every device. A worker that was killed from outside is no fault, and no pass.
    - Ctrl-C still gives a result.
    """

    def __init__(self, plan: SoakPlan, mode: SoakMode, out: Path, show_progress: ShowProgress) -> None:
        self.workers: list[SupervisedWorker] = []
        self._plan = plan
        self._mode = mode
        self._out = out
        self._show_progress = show_progress
        self._peers: dict[str, Peers] = {}  # by platform
        self._mismatch: PeerMismatch | None = None
        self._notes: list[str] = []
        self._why_cut_short: str | None = None
        self._start_time: float | None = None
        self._interrupted = False

    def run(self) -> SoakResult:
        with ExitStack() as calls:
            try:
                for device in self._plan.devices or _every_gpu():
                    self._start_worker(device, calls)
                self._follow()
            except KeyboardInterrupt:
                self._interrupted = True
                with swallowing(KeyboardInterrupt):
                    self._wind_up()
            for worker in self.workers:
                worker.read_sensors()
        if self._mismatch and self._plan.replay is None:
            with swallowing(KeyboardInterrupt):
                self._keep(self._mismatch)
        return self._result()

    @property
    def _faults(self) -> tuple[Fault, ...]:
        return tuple(worker.fault for worker in self.workers if worker.fault)

    @property
    def _states(self) -> tuple[SoakedDevice, ...]:
        return tuple(worker.state for worker in self.workers)

    @property
    def _running(self) -> list[SupervisedWorker]:
        return [worker for worker in self.workers if not worker.ended]

    def _start_worker(self, device: int, calls: ExitStack) -> None:
        label = device_label(device).replace(":", "")
        fault_folder = self._out / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{len(self.workers)}-{label}"
        task = WorkerTask(self._plan, device, str(fault_folder), os.getpid())
        call = IsolatedCall(partial(soak_device, task=task), WORKER_MESSAGES, env={"NVIDIA_TF32_OVERRIDE": "0"})
        self.workers.append(SupervisedWorker(task, calls.enter_context(started(call))))

    def _follow(self) -> None:
        next_sample = 0.0
        while self._running:
            self._poll()
            if self._start_time is None:
                continue
            elapsed = time.monotonic() - self._start_time
            if elapsed >= next_sample:
                next_sample = elapsed + _SENSOR_SECONDS
                self._sample(elapsed)
            time_is_up = self._plan.seconds is not None and elapsed >= self._plan.seconds
            if time_is_up or self._why_cut_short or self._faults:
                self._ask_to_stop()

    def _sample(self, elapsed: float) -> None:
        for worker in self.workers:
            worker.read_sensors()
        planned = None if self._plan.trips else self._plan.seconds
        self._show_progress(SoakProgress(elapsed, planned, self._states))

    def _wind_up(self) -> None:
        self._ask_to_stop()
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        while any(worker.fault or time.monotonic() < deadline for worker in self._running):
            self._poll()

    def _ask_to_stop(self) -> None:
        for worker in self.workers:
            worker.call.ask_to_stop()

    def _poll(self) -> None:
        time.sleep(POLL_SECONDS)
        for worker in self._running:
            self._poll_worker(worker)
        if self._start_time is None and all(worker.platform for worker in self._running):
            self._start_time = time.monotonic()
            self._form_peers()
        if self._start_time is not None:
            self._compare_rounds()

    def _poll_worker(self, worker: SupervisedWorker) -> None:
        exit_code = worker.call.exit_code  # first, so that no message can come after those that are read here
        worker.silent_seconds += POLL_SECONDS  # not by the clock, which also runs while we are all suspended
        for message in worker.call.receive():
            worker.silent_seconds = 0
            self._take(worker, message)
        if exit_code is not None:
            worker.ended = True
            self._judge_ending(worker, exit_code)
        elif worker.is_hung():
            worker.fail("hang", f"no trip ended for {worker.silent_seconds:.0f} s")
            worker.call.end()
            worker.ended = True

    def _take(self, worker: SupervisedWorker, message: object) -> None:
        match message:
            case WorkerRefusal() if not self._faults:
                raise ReprotrackError(message.message, message.slug)
            case WorkerRefusal(message=text) | WorkerNote(text):  # a refusal must not hide a fault
                self._notes.append(text)
            case WorkerReady(name, uuid, platform):
                worker.platform = platform
                worker.state = replace(worker.state, name=name)
                worker.sensors = Sensors(uuid)
                worker.read_sensors()
            case WorkerProgress(trips, seconds, max_error):
                checked = trips * self._plan.sizes.trip_bytes
                worker.state = replace(
                    worker.state, trips=trips, bytes_checked=checked, seconds=seconds, max_error=max_error
                )
            case RoundDigests():
                worker.first_digests = worker.first_digests or message.digests
                worker.uncompared_rounds.append(message)
            case Fault():
                worker.fault = message
            case FaultWasKept(folder) if worker.fault:
                worker.fault = replace(worker.fault, kept=folder)

    def _judge_ending(self, worker: SupervisedWorker, exit_code: int) -> None:
        problem = worker.call.problem()
        # The signal that interrupted us may have reached it too.
        ended_with_us = self._interrupted and (not worker.platform or exit_code == -signal.SIGTERM)
        if problem is None or ended_with_us:
            return
        device = worker.state.device
        if worker.fault:
            self._notes.append(f"after the fault, the worker for {device} ended too: {problem}")
        elif -exit_code in _KILL_SIGNALS:
            advice = f"if memory ran out, try -bs {max(1, self._plan.sizes.batch_size // 2)}"
            self._why_cut_short = f"the worker for {device} was killed from outside; {advice}"
        elif not worker.platform:
            raise ReprotrackError(f"cannot start on {device}: {problem}. Run `reprotrack doctor`.", "soak-cannot-start")
        else:
            worker.fail("crash", problem)

    def _form_peers(self) -> None:
        workers_on = Counter(worker.platform for worker in self.workers if worker.platform)
        self._peers = {platform: Peers(count) for platform, count in workers_on.items() if count > 1}
        alone = [worker.state.device for worker in self.workers if worker.platform not in self._peers]
        if alone and len(self.workers) > 1:
            self._notes.append(f"{', '.join(alone)}: compared with no other device, as only one model gives equal bits")

    def _compare_rounds(self) -> None:
        for number, worker in enumerate(self.workers):
            rounds, worker.uncompared_rounds = worker.uncompared_rounds, []
            if worker.platform not in self._peers:
                continue
            for reported in rounds:
                mismatch = self._peers[worker.platform].add(number, reported.round, reported.digests)
                if mismatch and not self._mismatch:
                    self._mismatch = mismatch
                    self._blame(mismatch)

    def _blame(self, mismatch: PeerMismatch) -> None:
        direction, block = self._plan.sizes.sites[mismatch.site]
        if mismatch.healthy:
            message = "it repeats its own bits, but the other devices agree on different ones"
        else:
            message = "devices of one model each repeat their own bits but disagree; a third would tell which is wrong"
        for number in mismatch.suspects:
            worker = self.workers[number]
            if worker.fault is None:
                fault = Fault("disagreement", worker.state.device, message, mismatch.round)
                worker.fault = replace(fault, direction=direction, block=block, lasting=True)

    def _keep(self, mismatch: PeerMismatch) -> None:
        worker = self.workers[mismatch.suspects[0]]
        if worker.fault is None or worker.fault.kind != "disagreement":
            return
        fault = KeptFault(
            sizes=self._plan.sizes,
            seed=self._plan.seed,
            round=mismatch.round,
            message=worker.fault.message,
            platform=worker.platform,
            faulty=mismatch.faulty,
            healthy=mismatch.healthy,
        )
        outcome = run_call(IsolatedCall(partial(keep_round, task=worker.task, fault=fault), WORKER_MESSAGES))
        for message in outcome.messages:
            self._take(worker, message)
        if outcome.problem:
            self._notes.append(f"the tensors could not be kept: {outcome.problem}")

    def _verdict(self) -> tuple[CheckVerdict, str]:
        if self._faults:
            return "failed", f"{self._faults[0].device}: {self._faults[0].message}"
        if self._why_cut_short:
            return "inconclusive", self._why_cut_short
        if not self.workers or not all(state.trips for state in self._states):
            return "inconclusive", "stopped before a trip was repeated, so nothing was checked"
        is_endless = not self._plan.seconds and not self._plan.trips  # Ctrl-C is then the only way for it to end
        if self._interrupted and not is_endless:
            return "inconclusive", "stopped early; no fault so far"
        return "passed", "every repeat gave the same bits"

    def _result(self) -> SoakResult:
        verdict, reason = self._verdict()
        notes = list(self._notes)
        for state in self._states:
            if errors := state.ecc_corrected:
                notes.append(f"{state.device}: ECC corrected {errors} memory errors; watch whether that grows")
        sizes = self._plan.sizes
        return SoakResult(
            verdict=verdict,
            reason=reason,
            mode=self._mode,
            interrupted=self._interrupted,
            seed=self._plan.seed,
            batch_size=sizes.batch_size,
            blocks=sizes.blocks,
            channels=sizes.channels,
            size=sizes.size,
            tolerance=TOLERANCE,
            devices=self._states,
            rounds_compared=sum(peers.rounds_compared for peers in self._peers.values()),
            faults=self._faults,
            notes=tuple(dict.fromkeys(notes)),
        )


def _every_gpu() -> Sequence[int]:
    """At least GPU 0, whose worker then says what is wrong."""
    gpus = run_call(IsolatedCall(count_gpus, sends=(GpuCount,))).last(GpuCount)
    if gpus and gpus.count:
        return range(gpus.count)
    return [0]

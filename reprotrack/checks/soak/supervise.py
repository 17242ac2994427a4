"""Starts a worker for each device, follows them, and decides the verdict."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from reprotrack.checks.child import POLL_SECONDS, Call, Child, Message, run_calls
from reprotrack.checks.outcome import Verdict
from reprotrack.checks.soak.peers import Disagreement, Peers
from reprotrack.checks.soak.plan import CPU, SoakPlan, device_label
from reprotrack.checks.soak.result import DeviceState, Fault, SoakResult
from reprotrack.checks.soak.sensors import Sensors
from reprotrack.errors import ReprotrackError, swallowing

Progress = Callable[[float, SoakPlan, tuple[DeviceState, ...]], None]  # the first is the seconds so far

HANG_SECONDS = 600  # or twenty trips, where that is longer
_WORKER = "reprotrack.checks.soak.worker"
_LAST_REPORT_SECONDS = 2  # what Ctrl-C waits for healthy workers


class _Worker:
    def __init__(self, index: int, child: Child, arguments: dict[str, object]) -> None:
        self.index, self.child, self.arguments = index, child, arguments
        self.state = DeviceState(device_label(index))
        self.platform: str | None = None  # known once it is ready
        self.sensors: Sensors | None = None
        self.fault: Fault | None = None
        self.digests: list[int] = []  # of its first round
        self.rounds: list[tuple[int, list[int]]] = []  # not yet compared with its peers
        self.silent = 0.0
        self.ended = False

    def fail(self, fault: Fault) -> None:
        self.fault = self.fault or fault

    def hung(self) -> bool:
        if not self.state.trips:  # a CPU's first trips can take any time
            return self.index != CPU and self.silent > HANG_SECONDS
        return self.silent > max(HANG_SECONDS, 20 * self.state.seconds / self.state.trips)


class Supervisor:
    """For one soak."""

    def __init__(self, plan: SoakPlan, out: Path, progress: Progress | None = None) -> None:
        self._plan, self._out, self._progress = plan, out, progress
        self._workers: list[_Worker] = []
        self._peers: dict[str | None, Peers] = {}
        self._disagreement: Disagreement | None = None
        self._notes: list[str] = []
        self._cut_short: str | None = None
        self._started: float | None = None
        self._interrupted = False

    @property
    def first_rounds(self) -> list[tuple[str, str | None, list[int]]]:
        """Each device, its platform, and the digests of its first round."""
        return [(worker.state.device, worker.platform, worker.digests) for worker in self._workers]

    def run(self) -> SoakResult:
        with contextlib.ExitStack() as children:
            try:
                for number, index in enumerate(self._plan.devices or _every_gpu()):
                    self._start(children, number, index)
                self._follow(self._plan.minutes * 60 if self._plan.minutes > 0 else None)
            except KeyboardInterrupt:
                self._interrupted = True
                with swallowing(KeyboardInterrupt):
                    self._wind_up()
            self._read_sensors()
        if self._disagreement and self._plan.replay is None:
            with swallowing(KeyboardInterrupt):
                self._keep(self._disagreement)
        return self._result()

    def _start(self, children: contextlib.ExitStack, number: int, index: int) -> None:
        plan = self._plan
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{number}-{device_label(index).replace(':', '')}"
        arguments: dict[str, object] = {
            "index": index,
            "sizes": asdict(plan.sizes),
            "seed": plan.seed,
            "replay": plan.replay,
            "folder": str(self._out / name),
            "parent": os.getpid(),
        }
        work = {"trips": plan.trips, "flip": plan.flip and asdict(plan.flip)}
        call = Call(f"{_WORKER}:soak", {**arguments, **work}, env={"NVIDIA_TF32_OVERRIDE": "0"})
        self._workers.append(_Worker(index, children.enter_context(Child(call)), arguments))

    def _follow(self, duration: float | None) -> None:
        sampled = 0.0
        while not all(worker.ended for worker in self._workers):
            self._poll()
            now = time.monotonic()
            if self._started is None:
                continue
            if now - sampled >= 1:
                sampled = now
                self._read_sensors()
                if self._progress:
                    self._progress(now - self._started, self._plan, tuple(worker.state for worker in self._workers))
            time_is_up = duration is not None and now - self._started >= duration
            if time_is_up or self._cut_short or any(worker.fault for worker in self._workers):
                self._ask_to_stop()

    def _wind_up(self) -> None:
        """A worker that has found a fault is given the time to rerun and to keep its tensors."""
        self._ask_to_stop()
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        while any(not worker.ended and (worker.fault or time.monotonic() < deadline) for worker in self._workers):
            self._poll()

    def _ask_to_stop(self) -> None:
        for worker in self._workers:
            worker.child.ask_to_stop()

    def _poll(self) -> None:
        time.sleep(POLL_SECONDS)
        running = [(worker, worker.child.exit_code) for worker in self._workers if not worker.ended]
        for worker, exit_code in running:
            worker.silent += POLL_SECONDS  # not by the clock, which also runs while we are all suspended
            for message in worker.child.receive():
                worker.silent = 0
                self._take(worker, message)
            if exit_code is not None:
                self._end(worker, exit_code)
            elif worker.hung():
                worker.fail(Fault("hang", worker.state.device, f"no trip ended for {worker.silent:.0f} s"))
                worker.child.kill()
                worker.ended = True
        if self._started is None and all(worker.platform or worker.ended for worker in self._workers):
            self._started = time.monotonic()
            self._form_peers()
        if self._started is not None:
            self._compare_rounds()

    def _take(self, worker: _Worker, message: Message) -> None:
        if "refused" in message:
            if not any(other.fault for other in self._workers):
                raise ReprotrackError(*message["refused"])
            self._notes.append(message["refused"][0])
        elif "ready" in message:
            worker.platform, worker.sensors = message["ready"]["platform"], Sensors(message["ready"]["uuid"])
            worker.state = replace(worker.state, name=message["ready"]["name"], reading=worker.sensors.read())
        elif "progress" in message:
            trips, seconds, max_error = message["progress"]
            worker.state = replace(worker.state, trips=trips, seconds=seconds, max_error=max_error)
        elif "digests" in message:
            worker.digests = worker.digests or message["digests"]
            worker.rounds.append((message["round"], message["digests"]))
        elif "fault" in message:
            worker.fault = Fault(**message["fault"])
        elif "kept" in message and worker.fault:
            worker.fault = replace(worker.fault, kept=message["kept"])
        elif "note" in message:
            self._notes.append(message["note"])

    def _end(self, worker: _Worker, exit_code: int) -> None:
        worker.ended = True
        problem, device = worker.child.problem(), worker.state.device
        ended_with_us = self._interrupted and (worker.platform is None or -exit_code == signal.SIGTERM)
        if problem is None or ended_with_us:
            return
        if worker.fault:
            self._notes.append(f"after the fault, the worker for {device} ended too: {problem}")
        elif -exit_code in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
            smaller = max(1, self._plan.sizes.batch_size // 2)
            self._cut_short = f"the worker for {device} was killed from outside; if memory ran out, try -bs {smaller}"
        elif worker.platform is None:
            raise ReprotrackError(f"cannot start on {device}: {problem}. Run `reprotrack doctor`.", "soak-cannot-start")
        else:
            worker.fail(Fault("crash", device, problem))

    def _form_peers(self) -> None:
        platforms = [worker.platform for worker in self._workers if worker.platform]
        self._peers = {
            platform: Peers(platforms.count(platform)) for platform in platforms if platforms.count(platform) > 1
        }
        alone = [worker.state.device for worker in self._workers if worker.platform not in self._peers]
        if alone and len(self._workers) > 1:
            self._notes.append(f"{', '.join(alone)}: compared with no other device, as only one model gives equal bits")

    def _compare_rounds(self) -> None:
        for number, worker in enumerate(self._workers):
            rounds, worker.rounds = worker.rounds, []
            for round_number, digests in rounds if worker.platform in self._peers else ():
                found = self._peers[worker.platform].add(number, round_number, digests)
                if found and not self._disagreement:
                    self._disagreement = found
                    self._blame(found)

    def _blame(self, found: Disagreement) -> None:
        direction, block = self._plan.sizes.sites[found.site]
        message = (
            "it repeats its own bits, but the other devices agree on different ones"
            if found.healthy
            else "devices of one model each repeat their own bits but disagree; a third would tell which is wrong"
        )
        for worker in (self._workers[number] for number in found.suspects):
            worker.fail(Fault("disagreement", worker.state.device, message, found.round, None, direction, block, True))

    def _keep(self, found: Disagreement) -> None:
        worker = self._workers[found.suspects[0]]
        if worker.fault is None or worker.fault.kind != "disagreement":
            return
        faulty = found.faulty if found.healthy else []
        fault = {
            "round_number": found.round,
            "message": worker.fault.message,
            "faulty": faulty,
            "healthy": found.healthy,
        }
        (answer,) = run_calls([Call(f"{_WORKER}:keep_round", {**worker.arguments, "fault": fault})])
        for message in answer.messages:
            self._take(worker, message)
        if answer.problem:
            self._notes.append(f"the tensors could not be kept: {answer.problem}")

    def _read_sensors(self) -> None:
        for worker in self._workers:
            if worker.sensors:
                worker.state = replace(worker.state, reading=worker.sensors.read())
                if count := worker.state.reading.ecc_uncorrected:
                    worker.fail(Fault("ecc", worker.state.device, f"its memory had {count} uncorrected ECC errors"))

    def _verdict(self, states: tuple[DeviceState, ...], faults: tuple[Fault, ...]) -> tuple[Verdict, str]:
        if faults:
            return "failed", f"{faults[0].device}: {faults[0].message}"
        if self._cut_short:
            return "inconclusive", self._cut_short
        if not states or not all(state.trips for state in states):
            return "inconclusive", "stopped before a trip was repeated, so nothing was checked"
        # Ctrl-C is the only way for an endless soak to end.
        if self._interrupted and (self._plan.minutes > 0 or self._plan.trips):
            return "inconclusive", "stopped early; no fault so far"
        return "passed", "every repeat gave the same bits"

    def _result(self) -> SoakResult:
        states = tuple(worker.state for worker in self._workers)
        faults = tuple(worker.fault for worker in self._workers if worker.fault)
        for state in states:
            if count := state.reading.ecc_corrected:
                self._notes.append(f"{state.device}: ECC corrected {count} memory errors; watch whether that grows")
        compared = sum(peers.compared for peers in self._peers.values())
        notes = tuple(dict.fromkeys(self._notes))
        return SoakResult(
            *self._verdict(states, faults), self._plan, states, faults, notes, self._interrupted, compared
        )


def _every_gpu() -> range:
    """At least GPU 0, whose worker then says what is wrong."""
    (answer,) = run_calls([Call(f"{_WORKER}:count_gpus")])
    return range(answer.get("count") or 1)

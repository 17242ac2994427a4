"""The process that stresses one device."""

from __future__ import annotations

import itertools
import math
import os
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError

from reprotrack.checks.child_main import Channel
from reprotrack.checks.soak.kept import TENSORS, KeptFault, bad_replay, write_fault
from reprotrack.checks.soak.plan import CPU, RERUNS, TOLERANCE, TRIPS_PER_ROUND, Flip, Sizes, device_label
from reprotrack.checks.soak.result import Fault, FaultKind, first_difference
from reprotrack.checks.soak.trip import Trip, Workload, make_deterministic
from reprotrack.errors import ReprotrackError
from reprotrack.observed.torch.tensors import tensor_difference

# Tensors of the input's size that are alive at once: at the least, and with room for convolution workspaces and reruns.
_FEWEST_TENSORS, _AMPLE_TENSORS = 7, 14
_REPORT_SECONDS = 0.25


def _open_device(index: int) -> torch.device:
    if index == CPU:
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        raise ReprotrackError(
            "torch sees no GPU. Use -i -1 to test the CPU, or run `reprotrack doctor` to learn why.", "no-gpu"
        )
    if index >= count:
        raise ReprotrackError(f"there is no GPU {index}. Use -i with 0 to {count - 1}, or -1 for the CPU.", "no-gpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _out_of_memory(sizes: Sizes, device: torch.device, free: int) -> ReprotrackError:
    fits = (free - sizes.weight_bytes) // (_AMPLE_TENSORS * sizes.sample_bytes)
    batch_size = min(fits, sizes.batch_size // 2)
    way_out = f"Try -bs {batch_size}" if batch_size > 0 else "Try -bs 1 with a smaller --size or --channels"
    return ReprotrackError(
        f"batch size {sizes.batch_size} does not fit in the {free / 2**30:.1f} GiB free on {device}. {way_out}.",
        "out-of-memory",
    )


def _identity(device: torch.device) -> dict[str, str | None]:
    if device.type == "cpu":
        name = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
        return {"name": name, "uuid": None, "platform": f"{name}, torch {torch.__version__}"}
    gpu = torch.cuda.get_device_properties(device)
    libraries = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    platform = f"{gpu.name}, {gpu.multi_processor_count} multiprocessors, {libraries}"
    return {"name": gpu.name, "uuid": f"GPU-{getattr(gpu, 'uuid', '')}", "platform": platform}


@dataclass
class _Soak:
    channel: Channel
    work: Workload
    index: int
    seed: int
    replay: str | None
    folder: str
    parent: int

    def prepare(self, round_number: int) -> None:
        if self.replay is None:
            self.work.draw(self.seed, round_number)
            return
        try:
            self.work.load(os.path.join(self.replay, TENSORS))
        except (SafetensorError, ValueError, OSError) as error:
            raise bad_replay(self.replay, f"{TENSORS} cannot be used: {error}") from None

    def run(self, limit: int | None, flip: Flip | None) -> None:
        start = reported = time.monotonic()
        checked, max_error = 0, 0.0
        for round_number in itertools.count():
            self.prepare(round_number)
            first = self.work.trip()
            if not first.within_tolerance:
                return self.investigate(round_number, 0, first, first)
            max_error = max(max_error, first.error)
            for number in range(1, TRIPS_PER_ROUND):
                trip = self.work.trip(first, flip if flip and (round_number, number) == (0, flip.trip) else None)
                if trip is not first:
                    self.channel.send(progress=[checked, time.monotonic() - start, max_error])
                    return self.investigate(round_number, number, first, trip)
                checked += 2 if number == 1 else 1
                if number == 1:
                    self.channel.send(round=round_number, digests=first.digests)
                now, done = time.monotonic(), limit is not None and checked >= limit
                if done or checked == 2 or now - reported > _REPORT_SECONDS:
                    reported = now
                    self.channel.send(progress=[checked, now - start, max_error])
                    if done or self.channel.stopped() or not psutil.pid_exists(self.parent):
                        return None
            del first, trip  # their halves would be held through the next round's first trip

    def fault(self, kind: FaultKind, message: str, round_number: int, trip: int, site: int | None) -> Fault:
        direction, block = self.work.sizes.sites[site] if site is not None else (None, None)
        return Fault(kind, device_label(self.index), message, round_number, trip, direction, block)

    def describe(self, trip: Trip, round_number: int, number: int, site: int | None) -> Fault:
        if math.isnan(trip.error):
            return self.fault("nonfinite", "the round trip gave NaN or infinity", round_number, number, site)
        if not trip.within_tolerance:
            message = f"the round trip is off by {trip.error:.3g}, more than {TOLERANCE:g}"
            return self.fault("tolerance", message, round_number, number, site)
        return self.fault("mismatch", "the same work gave other bits", round_number, number, site)

    def investigate(self, round_number: int, number: int, first: Trip, latest: Trip) -> None:
        """Reruns from fresh weights and input. If the reruns agree, they also tell which of the two trips was wrong."""
        fault = self.describe(latest, round_number, number, first_difference(first.digests, latest.digests))
        self.channel.send(fault=asdict(fault))  # at once: a failing device may not survive the reruns
        self.prepare(round_number)
        rerun = self.work.trip()
        steady = all(self.work.trip(rerun) is rerun for _ in range(RERUNS - 1))
        wrong, other = latest, first
        # A passing fault is one trip that all the others contradict. That can be the first only if none repeated it.
        lone_first = number <= 1 and (first is latest or rerun.digests == latest.digests)
        healthy = steady and rerun.within_tolerance and (lone_first or rerun.digests == first.digests)
        if healthy:
            wrong, number, other = (first, 0, rerun) if rerun.digests == latest.digests else (latest, number, rerun)
        site = first_difference(wrong.digests, other.digests)
        if site is None and math.isnan(wrong.error):
            site = self.work.first_nonfinite_site()
        fault = replace(self.describe(wrong, round_number, number, site), lasting=not healthy)
        if wrong is not other:
            halves = [tensor_difference(a, b) for a, b in zip(other.halves, wrong.halves, strict=True)]
            fault = replace(
                fault,
                differing=sum(half.differing for half in halves),
                max_ulp=max(half.max_ulp or 0 for half in halves),
                max_abs=max(half.max_abs for half in halves),
            )
        self.channel.send(fault=asdict(fault))
        if self.replay is None:
            self.keep(round_number, fault.message, wrong.digests, rerun.digests if healthy else [])

    def keep(self, round_number: int, message: str, faulty: list[int], healthy: list[int]) -> None:
        folder, platform = Path(self.folder), str(_identity(self.work.input.device)["platform"])
        try:
            folder.mkdir(parents=True)
            kept = KeptFault(self.work.sizes, self.seed, round_number, message, platform, (*faulty,), (*healthy,))
            write_fault(folder, kept)
            self.work.save(str(folder / TENSORS))
        except (OSError, SafetensorError) as error:
            self.channel.send(note=f"the tensors could not be kept in {folder}: {error}")
        else:
            self.channel.send(kept=self.folder)


def soak(
    channel: Channel, *, index: int, sizes: dict[str, int], trips: int | None, flip: dict[str, int] | None, **rest: Any
) -> None:
    make_deterministic()
    plan = Sizes(**sizes)
    try:
        device = _open_device(index)
        free = _free_bytes(device)
        # Asked first because a CPU that runs out of memory gets the process killed, with no error to catch.
        if _FEWEST_TENSORS * plan.batch_size * plan.sample_bytes + plan.weight_bytes > free:
            raise _out_of_memory(plan, device, free)
        try:
            work = Workload(plan, device)
            work.queue.submit([work.input]).result()  # builds the digest kernel before the clock starts
            channel.send(ready=_identity(device))
            for note in work.queue.notes:
                channel.send(note=note.text)
            _Soak(channel, work, index, **rest).run(trips, Flip(**flip) if flip else None)
        except (RuntimeError, MemoryError) as error:
            signs = ("out of memory", "can't allocate memory", "alloc_failed", "allocation_failed")
            if isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs):
                raise _out_of_memory(plan, device, free) from None
            raise
    except ReprotrackError as error:
        channel.send(refused=[error.message, error.slug])


def keep_round(channel: Channel, *, index: int, sizes: dict[str, int], fault: dict[str, Any], **rest: Any) -> None:
    """Keeps a round on which devices disagreed. Its worker had moved on by the time that was known."""
    make_deterministic()
    session = _Soak(channel, Workload(Sizes(**sizes), _open_device(index)), index, **rest)
    session.prepare(fault["round_number"])
    session.keep(**fault)


def count_gpus(channel: Channel) -> None:
    channel.send(count=torch.cuda.device_count() if torch.cuda.is_available() else 0)

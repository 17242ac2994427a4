"""Step time with recording, and with its peers, against no recording."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from unittest.mock import patch

import torch
from torch.utils._debug_mode import DebugMode

import reprotrack
from benchmarks.rounds import interleave, ratio, row
from benchmarks.workloads import WORKLOADS, Training
from reprotrack.observed.recorder import coverage
from reprotrack.observed.torch.tensors import tensor_bytes
from reprotrack.schema.run import LEVELS

WINDOW = 1.0  # seconds of steps timed in one turn; long enough to take in the writing thread's work
WARM_UP = 0.4


@contextlib.contextmanager
def _recording(level: str, steps: int) -> Iterator[None]:
    # The default level records every 100th step in detail. A shorter window gets one such step all the same.
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(coverage, "DETAIL_EVERY", min(steps, coverage.DETAIL_EVERY)),
        patch("reprotrack.observed.script_api.say_recorded"),
    ):
        with reprotrack.record(out=os.path.join(folder, "run"), level=level, mlflow=False) as recording:  # type: ignore[arg-type]
            yield
        run = reprotrack.load(recording)
        if run.incomplete or run.notes:
            raise RuntimeError(f"the recording was not whole: {run.incomplete or run.notes}")


def _hashing_with(training: Training, hasher: Callable[[torch.Tensor], object]) -> Callable[[], None]:
    """Hashes the tensors that the default level digests, and fetches no result."""

    def step() -> None:
        results = training.step()
        gradients = [parameter.grad for parameter in training.model.parameters() if parameter.grad is not None]
        with torch.no_grad():
            for tensor in (
                training.inputs,
                *results,
                *gradients,
                *training.model.parameters(),
                *training.model.buffers(),
            ):
                hasher(tensor)

    return step


def _debug_mode(training: Training) -> None:
    with DebugMode(), DebugMode.log_tensor_hashes():
        training.step()


def _time(step: Callable[[], object], steps: int, warm_up: float, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for _ in range(coverage.OPENING_STEPS if warm_up else 0):
        step()
    wait()
    end = time.perf_counter() + warm_up
    while time.perf_counter() < end:
        step()
        wait()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return (time.perf_counter() - start) / steps


def _peak_memory(training: Training) -> tuple[int, int]:
    """Bytes at the peak of torch's allocator, and bytes held outside it."""
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        training.step()
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated(), total - free - torch.cuda.memory_reserved()


def _measure(name: str, device: str, training: Training, options: argparse.Namespace) -> None:
    steps = options.steps or max(4, round(WINDOW / _time(training.step, 3, WARM_UP, device)))
    print(f"\n{name}: step time against no recording, {steps:,} steps a turn")
    if device == "cuda":
        _peak_memory(training)  # the first steps take other amounts
        plain = _peak_memory(training)
        with _recording("modules", steps):
            peak, outside = (after - before for before, after in zip(plain, _peak_memory(training), strict=True))
        row(
            "GPU memory added, level modules",
            f"{peak / 2**20:.1f} MiB at torch's peak, {outside / 2**20:.1f} MiB beside",
        )

    def recorded(level: str) -> float:
        with _recording(level, steps):
            return _time(training.step, steps, WARM_UP, device)

    peers: dict[str, Callable[[], None]] = {
        "torch.hash_tensor": _hashing_with(training, torch.hash_tensor),
        "copy to host and SHA-256": _hashing_with(training, lambda t: hashlib.sha256(tensor_bytes(t)).digest()),
        "DebugMode with hashes": partial(_debug_mode, training),
    }
    variants = {f"reprotrack, level {level}": partial(recorded, level) for level in LEVELS}
    variants |= {peer: partial(_time, step, max(1, steps // 20), 0, device) for peer, step in peers.items()}
    chosen = {name: measure for name, measure in variants.items() if options.variant in name}
    for peer in peers.keys() & chosen:
        peers[peer]()  # its warm-up
    times = interleave({"none": partial(_time, training.step, steps, WARM_UP, device), **chosen}, options.rounds)
    plain_times = times.pop("none")
    row("no recording", f"{median(plain_times) * 1000:.3f} ms")
    for variant, values in times.items():
        row(variant, ratio(values, plain_times))


def run(options: argparse.Namespace) -> None:
    for name, (device, build) in WORKLOADS.items():
        if options.only.lower() not in name.lower():
            continue
        if device == "cuda" and not torch.cuda.is_available():
            print(f"\n{name}: skipped, no GPU")
            continue
        with torch.device(device):
            training = build()
        _measure(name, device, training, options)
        del training
        torch.cuda.empty_cache()

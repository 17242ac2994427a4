"""The kernels' read rates beside `torch.sum` and `torch.hash_tensor`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import median

import torch

from benchmarks.rounds import interleave, ratio, row
from reprotrack.observed.torch.cuda.differences import Differences
from reprotrack.observed.torch.tensors import DigestQueue, Digests

MIB = 1 << 20
CALLS = 20


def _rate(work: Callable[[torch.Tensor], object], inputs: list[torch.Tensor]) -> float:
    """GB/s of GPU time. The GPU is held back until all calls are queued, so that the host is not what is timed."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work(inputs[-1])
    torch.cuda._sleep(10_000_000)
    start.record()
    results = [work(tensor) for tensor in islice(cycle(inputs), CALLS)]
    end.record()
    end.synchronize()
    for result in results:
        if isinstance(result, Digests):
            result.result()
    return CALLS * inputs[0].nbytes / start.elapsed_time(end) / 1e6


def _inputs(size: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Enough of them that none stays in the L2 cache."""
    return [torch.randn(size // dtype.itemsize, dtype=dtype, device="cuda") for _ in range(max(1, 512 * MIB // size))]


def _digests(rounds: int) -> None:
    queue = DigestQueue()
    print("\nDigest of float32, as a share of the peer's read rate")
    for size in (64, 256, 1024, 4096):
        inputs = _inputs(size * MIB, torch.float32)
        work: dict[str, Callable[[torch.Tensor], object]] = {
            "digest": lambda tensor: queue.submit([tensor]),
            "sum": torch.sum,
            "hash_tensor": torch.hash_tensor,
        }
        rates = interleave({name: partial(_rate, call, inputs) for name, call in work.items()}, rounds)
        peers = "  ".join(f"{name} {ratio(rates['digest'], rates[name])}" for name in ("sum", "hash_tensor"))
        row(f"{size} MiB: {median(rates['digest']):,.0f} GB/s", peers)
    images = [torch.randn(128, 256, 56, 56, device="cuda").contiguous(memory_format=torch.channels_last)]
    row("channels-last, 392 MiB", f"{_rate(lambda tensor: queue.submit([tensor]), images):,.0f} GB/s")


def _ulp(rounds: int) -> None:
    print("\nULP statistics of two tensors that differ nearly everywhere, as a share of torch.sum's read rate")
    for name in ("float32", "bfloat16"):
        for size in (256, 1024):
            inputs = _inputs(2 * size * MIB, getattr(torch, name))
            for both in inputs:
                baseline, candidate = both.chunk(2)
                candidate.mul_(0.02).add_(1).mul_(baseline)

            def compare(both: torch.Tensor, dtype: str = name) -> object:
                baseline, candidate = both.chunk(2)
                return Differences(torch, [(baseline, candidate)], dtype)

            rates = interleave(
                {"ulp": partial(_rate, compare, inputs), "sum": partial(_rate, torch.sum, inputs)}, rounds
            )
            row(f"{name}, 2 x {size} MiB: {median(rates['ulp']):,.0f} GB/s", ratio(rates["ulp"], rates["sum"]))


def run(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("\nKernels: skipped, no GPU")
        return
    _digests(options.rounds)
    _ulp(options.rounds)
    torch.cuda.empty_cache()

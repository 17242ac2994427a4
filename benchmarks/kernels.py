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
from reprotrack.observed.torch.digester import Digester, Entries
from reprotrack.observed.torch.taps import Tap
from reprotrack.observed.torch.tensors import DigestQueue, Digests
from reprotrack.schema.sites import Site

MIB = 1 << 20
CALLS = 20

Kernel = Callable[[torch.Tensor], object]


def _rate(kernel: Kernel, inputs: list[torch.Tensor]) -> float:
    """GB/s of GPU time. The GPU is held back until all calls are queued, so that the host is not what is timed."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    kernel(inputs[-1])  # the warm-up
    torch.cuda._sleep(10_000_000)
    start.record()
    results = [kernel(tensor) for tensor in islice(cycle(inputs), CALLS)]
    end.record()
    end.synchronize()
    for result in results:
        if isinstance(result, Digests):
            result.result()
    return CALLS * inputs[0].nbytes / start.elapsed_time(end) / 1e6


def _inputs(size: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """Enough of them that none stays in the L2 cache."""
    count = max(1, 512 * MIB // size)
    return [torch.randn(size // dtype.itemsize, dtype=dtype, device="cuda") for _ in range(count)]


def _rates(kernels: dict[str, Kernel], inputs: list[torch.Tensor], rounds: int) -> dict[str, list[float]]:
    return interleave({name: partial(_rate, kernel, inputs) for name, kernel in kernels.items()}, rounds)


def _digests(rounds: int) -> None:
    queue = DigestQueue()

    def digest(tensor: torch.Tensor) -> Digests:
        return queue.submit([tensor])

    print("\nDigest of float32, as a share of the peer's read rate")
    peers: dict[str, Kernel] = {"sum": torch.sum, "hash_tensor": torch.hash_tensor}
    for size in (64, 256, 1024, 4096):
        rates = _rates({"digest": digest, **peers}, _inputs(size * MIB, torch.float32), rounds)
        shares = "  ".join(f"{peer} {ratio(rates['digest'], rates[peer])}" for peer in peers)
        row(f"{size} MiB: {median(rates['digest']):,.0f} GB/s", shares)


def _recorders_kernel(*, sketches: bool) -> Kernel:
    digester = Digester()
    digester.use_torch(torch)
    digester.want_sketches(sketches)
    tap = Tap(Site("watch", "0"))

    def digest(tensor: torch.Tensor) -> Digests:
        entries: Entries = []
        digester.digest([(tap, tensor)], False, entries)
        return Digests(digester, entries, 1)

    return digest


def _sketches(rounds: int) -> None:
    print("\nDigest and sketch, as a share of the read rate of the digest alone")
    kernels = {"both": _recorders_kernel(sketches=True), "digest": _recorders_kernel(sketches=False)}

    def measure(name: str, inputs: list[torch.Tensor]) -> None:
        rates = _rates(kernels, inputs, rounds)
        row(f"{name}: {median(rates['both']):,.0f} GB/s", ratio(rates["both"], rates["digest"]))

    for dtype in ("float32", "bfloat16"):
        for size in (64, 1024):
            measure(f"{dtype}, {size} MiB", _inputs(size * MIB, getattr(torch, dtype)))


def _layouts(rounds: int) -> None:
    print(
        "\nTensors that are not contiguous, as a share of a contiguous copy's read rate: digest alone; with the sketch"
    )

    def images(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda").contiguous(memory_format=torch.channels_last)

    def activations(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    layouts = {
        "channels-last float32, 256 x 56 x 56": images(torch.float32, 128, 256, 56, 56),
        "channels-last bfloat16, 256 x 56 x 56": images(torch.bfloat16, 256, 256, 56, 56),
        "channels-last float32, 64 x 112 x 112": images(torch.float32, 128, 64, 112, 112),
        "channels-last float32, 1024 x 14 x 14": images(torch.float32, 512, 1024, 14, 14),
        "bfloat16 logits in padded rows": activations(8192, 50304)[:, :50257],
        "bfloat16 attention heads": activations(128, 1024, 16, 64).transpose(1, 2),
    }
    for name, tensor in layouts.items():
        figures = []
        for kernel in (_recorders_kernel(sketches=False), _recorders_kernel(sketches=True)):
            sides = {"own": tensor, "copy": tensor.contiguous()}
            rates = interleave({side: partial(_rate, kernel, [each]) for side, each in sides.items()}, rounds)
            figures.append(f"{median(rates['own']):,.0f} GB/s, {ratio(rates['own'], rates['copy'])}")
        row(name, "; ".join(figures))


def _compare_halves(dtype: str, both: torch.Tensor) -> object:
    """The two tensors are the halves of one, so that torch.sum can read the same bytes."""
    baseline, candidate = both.chunk(2)
    return Differences(torch, [(baseline, candidate)], dtype)


def _ulp(rounds: int) -> None:
    print("\nULP statistics of two tensors that differ nearly everywhere, as a share of torch.sum's read rate")
    for dtype in ("float32", "bfloat16"):
        for size in (256, 1024):
            inputs = _inputs(2 * size * MIB, getattr(torch, dtype))
            for both in inputs:
                baseline, candidate = both.chunk(2)
                candidate.mul_(0.02).add_(1).mul_(baseline)
            rates = _rates({"ulp": partial(_compare_halves, dtype), "sum": torch.sum}, inputs, rounds)
            row(f"{dtype}, 2 x {size} MiB: {median(rates['ulp']):,.0f} GB/s", ratio(rates["ulp"], rates["sum"]))


def run(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("\nKernels: skipped, no GPU")
        return
    _digests(options.rounds)
    _sketches(options.rounds)
    _layouts(options.rounds)
    _ulp(options.rounds)
    torch.cuda.empty_cache()

"""The soak's throughput as a share of the unchecked round trip's.

    python benchmarks/soak.py                                   # the default sizes, on GPU 0
    python benchmarks/soak.py --device cpu -bs 2 --blocks 8 --size 32 --trips 10

The checked side is all that a worker does in a round: drawing weights and input, digests, comparing them, and the 1e-3
test. The unchecked side only goes forward and back, and waits for the device once a round. The two take turns.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch

from reprotrack.checks.soak.device import identify
from reprotrack.checks.soak.plan import TRIPS_PER_ROUND, Sizes
from reprotrack.checks.soak.workload import Workload, make_deterministic


def checked(work: Workload, trips: int) -> None:
    work.draw(0, 0)
    first = work.trip()
    if not first.within_tolerance or any(work.trip(first) is not first for _ in range(trips - 1)):
        raise SystemExit("the device made a fault; run `reprotrack soak`")


def unchecked(work: Workload, trips: int) -> None:
    for _ in range(trips):
        work.stack.inverse(*work.stack(work.input, work.input))


def milliseconds_a_trip(side: Callable[[Workload, int], None], work: Workload, trips: int) -> float:
    start = time.perf_counter()
    side(work, trips)
    if work.input.is_cuda:
        torch.cuda.synchronize(work.input.device)
    return 1000 * (time.perf_counter() - start) / trips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("-bs", "--batch-size", type=int, default=Sizes.batch_size)
    for name in ("blocks", "channels", "size"):
        parser.add_argument(f"--{name}", type=int, default=getattr(Sizes, name))
    parser.add_argument("--trips", type=int, default=10, help=f"in a round; the soak's {TRIPS_PER_ROUND} cost less")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    make_deterministic()
    sizes = Sizes(options.batch_size, options.blocks, options.channels, options.size)
    work = Workload(sizes, torch.device(options.device))
    milliseconds_a_trip(checked, work, 2)  # the warm-up
    unchecked_ms, checked_ms = [], []
    for _ in range(options.rounds):
        unchecked_ms.append(milliseconds_a_trip(unchecked, work, options.trips))
        checked_ms.append(milliseconds_a_trip(checked, work, options.trips))
    shares = [plain / full for plain, full in zip(unchecked_ms, checked_ms, strict=True)]
    print(f"{identify(work.input.device).name}: {sizes.blocks} blocks on {sizes.shape}")
    print(f"a trip takes {median(unchecked_ms):.1f} ms unchecked and {median(checked_ms):.1f} ms checked")
    print(f"throughput {median(shares):.1%} (rounds from {min(shares):.1%} to {max(shares):.1%})")
    for note in work.queue.notes:
        print(note.text)


if __name__ == "__main__":
    main()

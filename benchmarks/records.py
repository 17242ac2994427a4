"""The size of long records, the memory that writing them takes, and the time to compare them."""

from __future__ import annotations

import argparse
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.rounds import interleave, ratio, row
from benchmarks.startup import wall_time
from reprotrack.observed.plan import Plan
from reprotrack.observed.run_folder import begin_run, end_run
from reprotrack.schema.facts import facts_path, write_facts
from reprotrack.schema.record import open_record
from reprotrack.schema.sites import Form, Site
from reprotrack.schema.trace_format import trace_path
from reprotrack.schema.trace_writer import Slot, TraceWriter

STEPS, SITES = 100_000, 300
STEPS_A_CHUNK = 10  # what steps of 25 ms give

LONG_RUN = f"""
import psutil, torch
from reprotrack.models.mlp import MLP
model, x = MLP(), torch.randn(10, 16)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1, {STEPS} + 1):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    if step % 10_000 == 0:
        print(psutil.Process().memory_info().rss)
"""
# A child's peak starts from that of the process it was forked from, so a small Python stands in between.
PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _printed_numbers(folder: str, *arguments: str) -> list[int]:
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True)
    return [int(line) for line in done.stdout.split()]


def _long_run(folder: str) -> None:
    recorded = ("-m", "reprotrack", "run", "--no-mlflow", "--out", "mlp")
    memory = _printed_numbers(folder, *recorded, sys.executable, "-c", LONG_RUN)
    trace = open_record(Path(folder, "mlp")).traces["0"]
    row("bytes a site and step", f"{trace.path.stat().st_size / trace.steps['sites'].sum():.2f}")
    row("host memory at 10,000 and 100,000 steps", f"{memory[0] / 1e6:.0f} MB, {memory[-1] / 1e6:.0f} MB")


def _write_record(parent: str, name: str, steps: int, *, last_digest: int) -> Path:
    """Returns the path of its trace."""
    folder, info = begin_run(Plan(out=name), "run", (), parent)
    weights = (Slot(Site("parameter", f"layer{site}.weight"), Form("float32", (64, 64))) for site in range(1, SITES))
    slots = (Slot(Site("loss", "loss"), Form("float32", ())), *weights)
    digests = [random.Random(site).getrandbits(64) for site in range(SITES - 2)]
    writer = TraceWriter(folder, "0", info.id)
    for step in range(steps):
        at_last_site = last_digest if step == steps - 1 else 0
        writer.append(step, slots, [step, *digests, at_last_site], loss=1 / (step + 1))
        if step % STEPS_A_CHUNK == 0:
            writer.flush()
    writer.close()
    write_facts(facts_path(folder, "0"), [], info.id)
    end_run(folder, info, "finished", 0)
    return trace_path(folder, "0")


def _reading_time(paths: list[Path]) -> float:
    start = time.perf_counter()
    buffer = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def _compare(folder: str, rounds: int) -> None:
    traces = [_write_record(folder, f"long-{side}", STEPS, last_digest=side) for side in (0, 1)]
    for side in (0, 1):
        _write_record(folder, f"short-{side}", 1, last_digest=side)
    command = ("-m", "reprotrack", "compare", "--json")
    variants = {
        "read": partial(_reading_time, traces),
        "long": partial(wall_time, folder, *command, "long-0", "long-1"),
        "start-up": partial(wall_time, folder, *command, "short-0", "short-1"),
    }
    times = interleave(variants, rounds)
    work = [long - short for long, short in zip(times["long"], times["start-up"], strict=True)]
    row("bytes a site and step", f"{traces[0].stat().st_size / STEPS / SITES:.2f}")
    row("seconds: " + ", ".join(times), ", ".join(f"{median(values):.2f}" for values in times.values()))
    row("compare less start-up, against reading", ratio(work, times["read"]))
    (peak_kib,) = _printed_numbers(folder, "-c", PEAK, *command, "long-0", "long-1")
    row("peak memory", f"{peak_kib / 1024:.0f} MB")


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"\nThe MLP, recorded for {STEPS:,} steps")
        _long_run(folder)
        print(f"\nTwo records of {STEPS:,} steps and {SITES} sites that differ in their last digest")
        _compare(folder, options.rounds)

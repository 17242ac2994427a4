"""What recording adds to a short script's wall time, and how quickly the command starts."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.rounds import interleave, ratio, row, spread

SCRIPT = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(4, device=device)).sum().backward()
optimizer.step()
"""


def wall_time(folder: str, *arguments: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode > 1 or "WARNING" in done.stderr or "Traceback" in done.stderr:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start


def _added_to_a_script(folder: str, rounds: int) -> None:
    Path(folder, "one_step.py").write_text(SCRIPT)
    recording = ("-m", "reprotrack", "run", "--no-mlflow", sys.executable)
    variants = {
        "plain": partial(wall_time, folder, "one_step.py"),
        "recorded": partial(wall_time, folder, *recording, "one_step.py"),
    }
    interleave(variants, 1)  # fills the kernel cache
    times = interleave(variants, rounds)
    added = [recorded - plain for plain, recorded in zip(times["plain"], times["recorded"], strict=True)]
    row(f"seconds added to a one-step script of {median(times['plain']):.1f} s", spread(added, ".2f"))


def _help(folder: str, rounds: int) -> None:
    variants = {
        "bare": partial(wall_time, folder, "-c", "pass"),
        "help": partial(wall_time, folder, "-m", "reprotrack", "--help"),
    }
    times = interleave(variants, rounds)
    row(f"--help against python -c pass ({median(times['bare']) * 1000:.0f} ms)", ratio(times["help"], times["bare"]))


def run(options: argparse.Namespace) -> None:
    print("\nStart-up")
    with tempfile.TemporaryDirectory() as folder:
        _added_to_a_script(folder, options.rounds)
        _help(folder, 4 * options.rounds)

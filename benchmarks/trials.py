"""The wall time of `explain` with one cause ranked first, as a multiple of one plain run of the script."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.rounds import interleave, ratio, row
from benchmarks.startup import wall_time

SCRIPT = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--steps", type=int, default=50)
options = parser.parse_args()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), options.lr)
for step in range(options.steps):
    optimizer.zero_grad()
    model(torch.randn(8, 16).to(device)).square().mean().backward()
    optimizer.step()
"""
RUNS = {"base": (), "one": ("--lr", "0.2"), "two": ("--lr", "0.2", "--dropout", "0.1")}


def record(folder: str, name: str, *arguments: str, script: str = SCRIPT) -> None:
    """Into the embedded store."""
    Path(folder, "train.py").write_text(script)
    wall_time(folder, "-m", "reprotrack", "run", "--name", name, sys.executable, "train.py", *arguments)


def _explain(folder: str, logs: list[list[dict[str, object]]], *arguments: str) -> float:
    command = [sys.executable, "-m", "reprotrack", "explain", "base", *arguments, "--yes", "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    answer = json.loads(done.stdout or "{}")
    if [cause["id"] for cause in answer.get("causes", ())] != ["arg.lr"] or not answer["operator"]:
        raise RuntimeError(done.stdout + done.stderr)
    logs.append(answer["trial_log"])
    return seconds


def run(options: argparse.Namespace) -> None:
    cases = {"one suspect": ("one",), "two suspects": ("two",), "--serial": ("one", "--serial")}
    logs: dict[str, list[list[dict[str, object]]]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in RUNS.items():
            record(folder, name, *arguments)
        variants = {name: partial(_explain, folder, logs[name], *arguments) for name, arguments in cases.items()}
        times = interleave({"plain": partial(wall_time, folder, "train.py"), **variants}, options.rounds)
    cores = len(os.sched_getaffinity(0))
    print(f"\nexplain on {cores} cores, against a plain run of {median(times['plain']):.1f} s")
    for name in cases:
        trials = median(map(len, logs[name]))
        together = median(sum(bool(trial["side_by_side"]) for trial in log) for log in logs[name])
        row(f"{name}: {trials:g} trials, {together:g} side by side", ratio(times[name], times["plain"]))

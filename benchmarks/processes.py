"""Step time of a whole process under `reprotrack run`, with MLflow on, against that of a plain process.

Both stay alive and take turns, since a shared machine's speed drifts within seconds. The one that waits is stopped, so
all that its other threads do falls into its own turns. Nothing in the recorded one is patched or set.

Short turns cancel more of the drift. But the writing thread wakes as a turn begins, when no work is queued on the GPU
that would hide it. So a model that is bound by the GPU needs long ones.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from benchmarks.rounds import interleave, ratio, row
from benchmarks.stepper import ALL_WORKLOADS
from reprotrack.errors import swallowing

ROUND = 1.2  # seconds of steps, for each process
WARM_UP = 3  # steps


class Stepper:
    """A process of stepper.py, in a folder of its own."""

    def __init__(self, stack: ExitStack, name: str, *, recorded: bool) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._errors = Path(folder, "errors")
        launcher = [sys.executable, "-m", "reprotrack", "run"] if recorded else []
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
        self._process: Any = stack.enter_context(
            subprocess.Popen(
                [*launcher, sys.executable, "-m", "benchmarks.stepper", name],
                cwd=folder,
                env={**environment, "PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._errors.open("w")),
                text=True,
            )
        )
        self._pid = 0  # of the stepper itself
        stack.callback(self.wake)

    def request(self, variant: str, steps: int) -> None:
        print(variant, steps, file=self._process.stdin, flush=True)

    def answer(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            raise ChildProcessError(self._errors.read_text()[-2000:])
        return json.loads(line)

    def ask(self, variant: str, steps: int) -> Any:
        self.request(variant, steps)
        return self.answer()

    def await_start(self) -> None:
        self._pid = self.answer()

    def turn(self, steps: int) -> float:
        self.wake()
        seconds = self.ask("step", steps)
        os.kill(self._pid, signal.SIGSTOP)
        return seconds

    def wake(self) -> None:
        if self._pid and self._process.poll() is None:
            with swallowing(ProcessLookupError):
                os.kill(self._pid, signal.SIGCONT)

    def stop(self) -> int:
        self.wake()
        self._process.stdin.close()
        return self._process.wait()

    def end(self) -> None:
        """Raises if it failed, or if reprotrack had anything to warn of."""
        failed = self.stop()
        said = self._errors.read_text()
        if failed or "reprotrack: WARNING" in said or "[no-kernels]" in said:
            raise ChildProcessError(said[-2000:])


def _peer(plain: Stepper, variant: str, steps: int, reference: float) -> str:
    if reference < ROUND:  # a longer step drowns what the first call costs
        plain.ask(variant, 1)
    return f"{plain.ask(variant, steps) / reference:.2f}"


def _measure(name: str, plain: Stepper, recorded: Stepper, options: argparse.Namespace) -> None:
    for stepper in (plain, recorded):
        stepper.request("step", WARM_UP)
    plain.answer()
    recorded.answer()
    seconds = plain.ask("step", 2)
    steps = options.steps or max(1, round(options.turn / seconds))
    count = max(1, round(ROUND / max(options.turn, steps * seconds)))
    turns = {"plain": partial(plain.turn, steps), "recorded": partial(recorded.turn, steps)}
    rounds = [interleave(turns, count) for _ in range(options.rounds)]
    times = {side: [mean(each[side]) for each in rounds] for side in turns}
    plain.wake()
    recorded.wake()
    reference = mean(times["plain"])
    print(f"\n{name}: {count * steps:,} steps a round")
    row("plain process", f"{reference * 1000:.3f} ms")
    row("reprotrack run", ratio(times["recorded"], times["plain"]))
    row("  over all rounds", f"{mean(times['recorded']) / reference:.3f}")
    if options.profile:
        parts = recorded.ask("host_profile", count * steps)
        if ALL_WORKLOADS[name][0] == "cuda":
            parts.update(recorded.ask("gpu_profile", 1))
        for part, seconds in parts.items():
            row(f"  {part}", f"{seconds * 1000:.3f} ms a step")
    recorded.end()
    for peer, its_steps in (("hash_tensor", count * steps), ("DebugMode", 1)):
        if options.variant in peer:
            row(peer, _peer(plain, peer, its_steps, reference))
    plain.end()


def run(options: argparse.Namespace) -> None:
    print("\nWhole processes: step time against a plain one")
    names = [name for name in ALL_WORKLOADS if re.search(options.only, name, re.IGNORECASE)]
    if not torch.cuda.is_available():
        print("  those on a GPU: skipped, no GPU")
        names = [name for name in names if ALL_WORKLOADS[name][0] == "cpu"]
    with ExitStack() as stack:  # they all start at once, and then wait without a model
        pairs = {name: [Stepper(stack, name, recorded=recorded) for recorded in (False, True)] for name in names}
        for pair in pairs.values():
            for stepper in pair:
                stepper.await_start()
        for name, (plain, recorded) in pairs.items():
            try:
                _measure(name, plain, recorded, options)
            except ChildProcessError as error:
                print(f"\n{name}: failed\n{error}")
                plain.stop()
                recorded.stop()

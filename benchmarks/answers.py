"""How long `compare` and `list` take with the embedded store, to exit, as a multiple of importing numpy."""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.rounds import interleave, ratio, row
from benchmarks.trials import RUNS, record

NUMPY = ("-c", "import numpy")
COMPARE = ("-m", "reprotrack", "compare")
LIST = ("-m", "reprotrack", "list")

# It has the tensors of BERT-base, but small ones. Its inputs vary in length.
BERT = """
import argparse, torch, transformers
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
torch.manual_seed(0)
config = transformers.BertConfig(vocab_size=500, hidden_size=64, num_attention_heads=2, intermediate_size=256)
model = transformers.BertForMaskedLM(config)
optimizer = torch.optim.SGD(model.parameters(), parser.parse_args().lr)
for length in torch.randint(8, 48, (300,)).tolist():
    optimizer.zero_grad()
    tokens = torch.randint(500, (2, length))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
"""


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _copy(source: Path, target: Path) -> None:
    """Kept tensors never change, and copies of them would keep the disk busy during the next measurement."""
    shutil.copytree(
        source,
        target,
        copy_function=lambda old, new: (os.link if old.endswith(".safetensors") else shutil.copy2)(old, new),
    )


def _record_all(project: str) -> None:
    for name in ("base", "one"):
        for steps in ("50", "2000", "20000"):
            record(project, f"{name}-{steps}", *RUNS[name], "--steps", steps)
        record(project, f"{name}-bert", *RUNS[name], script=BERT)
    record(project, "same-20000", "--steps", "20000")


def _timed(project: Path, cpu_times: list[float], arguments: tuple[str, ...], saved: Path | None, **env: str) -> float:
    """With `saved`, the project and its store are first put back as they were before any comparison."""
    if saved:
        shutil.rmtree(project)
        _copy(saved, project)
    cpu, start = _cpu_seconds(), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=project, env=os.environ | env, capture_output=True)
    seconds = time.perf_counter() - start
    cpu_times.append(_cpu_seconds() - cpu)
    is_stored = arguments == NUMPY or b"report.html" in done.stdout or b"here, MLflow" in done.stdout
    if done.stderr or not is_stored:
        raise RuntimeError(done.stdout + done.stderr)
    return seconds


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        project, saved = Path(folder, "project"), Path(folder, "saved")
        project.mkdir()
        _record_all(str(project))
        _copy(project, saved)
        chosen = {"MLFLOW_TRACKING_URI": f"sqlite:///{project}/mlflow.db"}
        short = (*COMPARE, "base-50", "one-50")
        cases = {
            "numpy": (NUMPY, None, {}),
            "first compare, 50 steps": (short, saved, {}),
            "the same, with MLFLOW_TRACKING_URI set": (short, saved, chosen),
            "the same, once more": (short, None, {}),
            "first compare, 2,000 steps": ((*COMPARE, "base-2000", "one-2000"), saved, {}),
            "first compare, 20,000 steps": ((*COMPARE, "base-20000", "one-20000"), saved, {}),
            "first compare, 20,000 identical steps": ((*COMPARE, "base-20000", "same-20000"), saved, {}),
            "first compare, 300 steps of BERT": ((*COMPARE, "base-bert", "one-bert"), saved, {}),
            "list": (LIST, None, {}),
        }
        cpu: dict[str, list[float]] = {name: [] for name in cases}
        variants = {
            name: partial(_timed, project, cpu[name], arguments, state, **env)
            for name, (arguments, state, env) in cases.items()
        }
        wall = interleave(variants, 3 * options.rounds)
    print(f"\nAnswers against `import numpy`: wall time ({median(wall['numpy']) * 1000:.0f} ms), and CPU time")
    for name in list(cases)[1:]:
        row(name, f"{ratio(wall[name], wall['numpy'])}   {ratio(cpu[name], cpu['numpy'])}")

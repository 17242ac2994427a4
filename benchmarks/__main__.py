from __future__ import annotations

import argparse
import platform

import torch

from benchmarks import answers, kernels, processes, records, sketches, startup, steps, trials

SECTIONS = {
    "kernels": kernels.run,
    "processes": processes.run,
    "steps": steps.run,
    "startup": startup.run,
    "records": records.run,
    "sketches": sketches.run,
    "answers": answers.run,
    "trials": trials.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure what recording costs.")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="how often each variant takes its turn")
    parser.add_argument("--only", default="", help="only the workloads whose name matches this regular expression")
    parser.add_argument("--variant", default="", help="only the levels and peers whose name has this text")
    parser.add_argument("--steps", type=int, help="steps in one turn; default: a second's worth")
    parser.add_argument("--turn", type=float, default=1.2, help="in `processes`, the seconds of one turn")
    parser.add_argument("--profile", action="store_true", help="in `processes`, show where the added time goes")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section named {unknown.pop()}")

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"{gpu}, {torch.get_num_threads()} CPU threads, {versions}")
    print("Each figure is a median, with the lowest and highest round in brackets.")
    for section in options.sections or SECTIONS:
        SECTIONS[section](options)


main()

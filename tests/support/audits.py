"""A small project to audit, and made-up runs that look as if an audit had made them."""

import itertools
from pathlib import Path

import numpy as np

from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.sites import Site
from tests.support.commands import write
from tests.support.records import write_record

# Quick to start, since it needs no torch. SCALE changes its bits from step 2 on.
JOB = """
    import os
    import sys

    import numpy as np

    import reprotrack

    for step in range(4):
        scale = float(os.environ.get("SCALE", 1)) if step >= 2 else 1
        reprotrack.watch("values", np.float32([1, 2, 3 + step]) * np.float32(scale))
        reprotrack.step()
    sys.exit(int(os.environ.get("CODE", 0)))
"""
JOB_TAGS = {"reprotrack.suite": "suite", "reprotrack.job": "job", "reprotrack.platform": "cpu"}
CRASHED = {"status": "failed", "exit_code": 1}

_minutes = itertools.count()


def write_project(folder):
    write(Path(folder, "job.py"), JOB)
    write(Path(folder, "suite.yaml"), "jobs:\n  - name: job\n    command: python job.py\n")


def made_up_run(scale=1, *, steps=4, variables=None, tags=JOB_TAGS, **info):
    """An opened record like job.py's. Each one started later than the one before."""
    minute = next(_minutes)
    values = [np.float32([1, 2, 3 + step]) * np.float32(scale if step >= 2 else 1) for step in range(steps)]
    variables = {"SCALE": scale, **(variables or {})}
    facts = [Fact(f"env.{name}", "environment", str(value)) for name, value in variables.items()]
    trace = [[(Site("forward", "net"), array)] for array in values]
    folder = write_record(f"runs/run{minute}", trace, facts, tags=dict(tags), started=1e9 + 60 * minute, **info)
    return open_record(folder)

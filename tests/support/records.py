"""Run folders written through the real writer from numpy arrays, for tests that need no training."""

import os
import socket
import time
from pathlib import Path

import numpy as np

from reprotrack import __version__
from reprotrack.numerics.digest import digest_bytes
from reprotrack.schema.facts import facts_path, write_facts
from reprotrack.schema.run import RunInfo, new_run_id, write_run
from reprotrack.schema.sites import Form
from reprotrack.schema.trace_format import DETAILED, ENDS_STEP
from reprotrack.schema.trace_writer import Slot, TraceWriter


def write_record(folder, steps, facts=(), *, keep=True, ended=True, flags=ENDS_STEP | DETAILED, **info):
    """`steps` is a list of steps, each a list of (Site, array); or a dict of such lists by trace key."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True)
    traces = steps if isinstance(steps, dict) else {"0": steps}
    defaults = {
        "id": new_run_id(),
        "name": folder.name,
        "entry": "run",
        "command": ("python", "train.py"),
        "cwd": os.getcwd(),
        "started": time.time(),
        "ended": time.time(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "version": __version__,
        "status": "finished",
        "exit_code": 0,
        "traces": tuple(traces),
    }
    run = RunInfo(**{**defaults, **info})
    write_run(folder, run)
    for key, trace in traces.items():
        write_facts(facts_path(folder, key), facts, run.id)
        writer, slots = TraceWriter(folder, key, run.id), {}
        for number, step in enumerate(trace):
            arrays = [np.asarray(array) for _, array in step]
            pairs = [(site, Form(a.dtype.name, a.shape)) for (site, _), a in zip(step, arrays, strict=True)]
            writer.append(
                number,
                tuple(slots.setdefault(pair, Slot(*pair)) for pair in pairs),
                [digest_bytes(a.tobytes(), a.dtype.name, a.shape) for a in arrays],
                [a.tobytes() if keep else None for a in arrays],
                flags=flags,
                seconds=number / 100,
                loss=next((float(array) for site, array in step if site.phase == "loss"), None),
            )
        if ended:
            writer.close()
        else:
            writer.flush(tensors=True)
            writer.abandon()
    return folder

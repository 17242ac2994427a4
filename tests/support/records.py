"""Run folders written through the real writer from numpy arrays, for tests that need no training."""

import os
import socket
import time
from pathlib import Path

import numpy as np

from reprotrack import __version__
from reprotrack.numerics.digest import digest_bytes
from reprotrack.numerics.sketch import Sketcher
from reprotrack.observed.recorder.row_sketches import RowSketcher, UnwrittenRow
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.schema.facts import facts_path, write_facts
from reprotrack.schema.run import RunInfo, new_run_id, write_run
from reprotrack.schema.sites import Form
from reprotrack.schema.trace_format import DETAILED, ENDS_STEP
from reprotrack.schema.trace_writer import TraceWriter

SKETCHER = Sketcher(np)


def write_record(
    folder, steps, facts=(), *, keep=True, ended=True, flags=ENDS_STEP | DETAILED, sketches=None, row_size=None, **info
):
    """`steps` is a list of steps, each a list of (Site, array); or a dict of such lists by trace key.

    With `sketches`, it has those that a run with that budget would.
    """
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
        writer, plans = TraceWriter(folder, key, run.id), {}
        sketcher = None if sketches is None else RowSketcher(sketches)
        for number, step in enumerate(trace):
            pieces = [step[start : start + row_size] for start in range(0, len(step), row_size)] if row_size else [step]
            for piece in pieces:
                row_flags = flags if piece is pieces[-1] else flags & ~ENDS_STEP
                _append_row(writer, plans, sketcher, number, piece, keep, row_flags)
        if ended:
            writer.close()
        else:
            writer.flush(tensors=True)
            writer.abandon()
    return folder


def _append_row(writer, known_plans, sketcher, number, entries, keep, flags):
    arrays = [np.asarray(array) for _, array in entries]
    keys = [(site, Form(a.dtype.name, a.shape), a.itemsize) for (site, _), a in zip(entries, arrays, strict=True)]
    known_plans.update({key: DigestPlan(*key, 0) for key in keys if key not in known_plans})
    plans = tuple(known_plans[key] for key in keys)
    kept = [a.tobytes() if keep else None for a in arrays]
    block, own = b"", {}
    if sketcher:
        sources = [bytearray(SKETCHER.sketch(a.tobytes(), a.dtype.name)) for a in arrays]
        ((block, own),) = sketcher.sketch(SKETCHER, [UnwrittenRow(number, plans, kept, sources)])
    writer.append(
        number,
        plans,
        [digest_bytes(a.tobytes(), a.dtype.name, a.shape) for a in arrays],
        kept,
        flags=flags,
        seconds=number / 100,
        loss=next((float(array) for site, array in entries if site.phase == "loss"), None),
        block=block,
        sketches=own,
    )

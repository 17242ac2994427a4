"""A list of runs, and one run, as text and JSON."""

from __future__ import annotations

import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reprotrack.facts.table import environment_hash
from reprotrack.report.comparison import count, labelled, one_line, replica_text
from reprotrack.report.comparison_table import aligned
from reprotrack.results.comparison import ReplicaMismatch
from reprotrack.results.public_comparison import public_location
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.schema.trace import Trace
from reprotrack.schema.trace_format import ENDS_STEP, HAS_LOSS

_HEADLINE_FACTS = ("observed.device", "gpu.model", "cpu.model", "python.version", "package.torch", "threads.torch")
_LISTED = 12


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(moment, 0), 1e11)))


def runs_text(runs: Sequence[RunSummary], *, more: bool = False) -> str:
    if not runs:
        return "No runs. Record one with: reprotrack run -- python script.py"
    rows = [["Name", "Id", "Started", "Status", "Steps", "Hash", "Verdict", "Where"]]
    for run in runs:
        steps = "" if run.steps is None else f"{run.steps:,}"
        where = ", ".join(["here"] * bool(run.folder) + ["MLflow"] * bool(run.run_id))
        start = [run.name, run.ref[:8], _when(run.started), run.status]
        rows.append([*start, steps, (run.hash or "")[:8], run.verdict or "", where])
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return "\n".join([*aligned(list(zip(*filled, strict=True))), *["There are older runs: -n 0 lists all."] * more])


def runs_json(runs: Sequence[RunSummary]) -> dict[str, Any]:
    return {
        "runs": [
            {
                "name": run.name,
                "id": run.id or None,
                "mlflow_run_id": run.run_id,
                "path": run.folder and str(run.folder),
                "started": run.started,
                "status": run.status,
                "steps": run.steps,
                "hash": run.hash,
                "verdict": run.verdict,
            }
            for run in runs
        ]
    }


def _losses(trace: Trace) -> list[tuple[int, float]]:
    """The first and the last."""
    steps = np.flatnonzero(trace.steps["flags"] & HAS_LOSS).tolist()
    return [(step, float(trace.steps["loss"][step])) for step in dict.fromkeys(steps[:1] + steps[-1:])]


def _trace_lines(record: Record) -> Iterator[str]:
    for trace in list(record.traces.values())[:_LISTED]:
        whole = int((trace.steps["flags"] & ENDS_STEP).sum())
        parts = [count(whole, "step"), count(int(trace.steps["sites"].sum()), "digest")]
        if losses := _losses(trace):
            parts.append("loss " + " → ".join(f"{loss:.9g}" for _, loss in losses))
        owner = f"program {trace.process + 1}, " * bool(trace.process) + f"rank {trace.rank}: "
        yield owner * (len(record.traces) > 1) + ", ".join(parts)
    if len(record.traces) > _LISTED:
        yield f"{len(record.traces) - _LISTED:,} more traces"


def _fact_text(fact: Fact) -> str:
    value = f"unknown: {fact.unknown}" if fact.value is None else fact.value
    return f"{fact.id} = {value}" + "".join(f"; from step {step}: {later}" for step, later in fact.changes)


def _fact_lines(record: Record, everything: bool) -> Iterator[str]:
    if everything:
        yield from (_fact_text(record.facts[name]) for name in sorted(record.facts))
        return
    options = [name for name in sorted(record.facts) if name.startswith(("arg.", "config."))][:_LISTED]
    shown = [name for name in (*options, *_HEADLINE_FACTS) if name in record.facts]
    yield from (_fact_text(record.facts[name])[:110] for name in shown)
    if len(record.facts) > len(shown):
        yield f"{len(record.facts) - len(shown):,} more (--all shows them)"


def run_text(record: Record, mismatch: ReplicaMismatch | None, *, everything: bool = False) -> str:
    info = record.info
    took = f", for {info.ended - info.started:,.1f} s" if info.ended else ""
    phases = Counter(site.phase for trace in list(record.traces.values())[:1] for site in trace.sites if site.judged)
    replicated = len(record.traces) > 1 and any(site.replicated for t in record.traces.values() for site in t.sites)
    sections = {
        "Warning": [f"incomplete: {record.incomplete}"] * bool(record.incomplete),
        "Command": [shlex.join(info.command)] * bool(info.command),
        "Started": [f"{_when(info.started)} on {info.host} in {info.cwd}{took}"],
        "Folder": [str(record.folder)],
        "Trace": list(_trace_lines(record)),
        "Sites": [", ".join([*(f"{number:,} {phase}" for phase, number in phases.items()), f"level {info.level}"])],
        "Hash": [f"{record.hash}, environment {environment_hash(record.facts)}"],
        "Replicas": [replica_text(mismatch)] if mismatch else ["no disagreement found"] * replicated,
        "Facts": list(_fact_lines(record, everything)),
        "Note": [note.text for note in record.notes if note.text != record.incomplete],
    }
    head = one_line(f"{info.status.upper()}  {info.name}  {info.id}")
    return "\n".join([head, *(line for label, lines in sections.items() for line in labelled(label, lines))])


def run_json(record: Record, mismatch: ReplicaMismatch | None) -> dict[str, Any]:
    info = record.info
    return {
        "name": info.name,
        "id": info.id,
        "path": str(record.folder),
        "status": info.status,
        "exit_code": info.exit_code,
        "error": info.error,
        "incomplete": record.incomplete,
        "command": info.command,
        "cwd": info.cwd,
        "host": info.host,
        "started": info.started,
        "ended": info.ended,
        "level": info.level,
        "steps": record.steps,
        "hash": record.hash,
        "environment_hash": environment_hash(record.facts),
        "traces": [
            {"trace": key, "rank": trace.rank, "steps": len(trace.steps), "digests": int(trace.steps["sites"].sum())}
            for key, trace in record.traces.items()
        ],
        "replicas": [{**vars(public_location(mismatch.at)), "other_rank": mismatch.other_rank}] if mismatch else [],
        "facts": [
            {
                "id": fact.id,
                "category": fact.category,
                "value": fact.value,
                "unknown": fact.unknown,
                "changes": [{"step": step, "value": value} for step, value in fact.changes],
            }
            for fact in record.facts.values()
        ],
        "notes": [{"slug": note.slug, "text": note.text} for note in record.notes],
    }

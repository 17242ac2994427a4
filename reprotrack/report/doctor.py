"""The doctor's JSON as terminal text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from reprotrack.report.columns import columns
from reprotrack.report.comparison import count, labelled

_LABELS = {"failed": "Broken", "warning": "Matters", "note": "Harmless", "ok": "OK"}
_TITLES = {"torch": "torch", "torch_cuda": "for CUDA", "cupy": "CuPy", "driver": "driver", "driver_cuda": "up to CUDA"}
_HANDLE = {True: "works", False: "BROKEN", None: "no GPU to try"}
_FILES = 6


def _headline(doctor: dict[str, Any]) -> str:
    statuses = [finding["status"] for finding in doctor["findings"]]
    gpus = sum(device["device"] != "cpu" for device in doctor["devices"])
    parts = [count(statuses.count("failed"), "broken thing") if "failed" in statuses else "nothing is broken"]
    parts += [count(statuses.count("warning"), "warning")] if "warning" in statuses else []
    parts += [f"torch sees {count(gpus, 'GPU') if gpus else 'no GPU'}"] if doctor["devices"] else []
    return f"{doctor['verdict'].upper()}  {'; '.join(parts)}"


def _libraries(copies: list[dict[str, Any]]) -> list[str]:
    if not copies:
        return list(labelled("Libraries", ["no copy of cuDNN, cuBLAS, the CUDA runtime or NCCL was found"]))
    rows = [
        (
            c["library"],
            c["version"] or "unknown",
            c["origin"],
            ", ".join(c["loaded_by"]) or "-",
            _HANDLE[c["works"]],
            c["path"],
        )
        for c in copies
    ]
    return columns([("Library", "version", "from", "loaded by", "handle", "file"), *rows], indent="")


def _orders(orders: list[dict[str, Any]]) -> Iterator[str]:
    for order in orders:
        if order["libraries_added"] or order["libraries_missing"]:
            yield f"{' then '.join(order['modules'])} loads other files than {' then '.join(orders[0]['modules'])}:"
        for sign, paths in (("+", order["libraries_added"]), ("-", order["libraries_missing"])):
            yield from (f"{sign} {path}" for path in paths[:_FILES])
            if len(paths) > _FILES:
                yield f"{sign} {len(paths) - _FILES} more (--json has them)"


def doctor_text(doctor: dict[str, Any]) -> str:
    lines = [_headline(doctor)]
    for status, label in _LABELS.items():
        for finding in doctor["findings"]:
            if finding["status"] == status:
                lines += labelled(label, [finding["summary"], *([finding["advice"]] if status != "ok" else [])])
    versions = [f"{title} {doctor['versions'][key]}" for key, title in _TITLES.items() if doctor["versions"][key]]
    lines += labelled("Versions", [", ".join(versions)] if versions else [])
    lines += [*labelled("Imports", _orders(doctor["import_orders"])), *_libraries(doctor["libraries"])]
    step = "soak -t 5" if len(doctor["devices"]) > 1 else "ops"
    lines += labelled(
        "Next",
        [f"reprotrack {step}" if doctor["verdict"] == "passed" else "mend what is broken, then: reprotrack doctor"],
    )
    return "\n".join(lines)

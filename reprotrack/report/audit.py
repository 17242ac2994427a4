"""An audit's JSON as terminal text."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import Any

_ORDER = ("failed", "inconclusive", "blessed", "passed")
_LABEL_WIDTH = 10


def tally(audit: dict[str, Any]) -> str:
    counts = Counter(job["status"] for job in audit["jobs"])
    return ", ".join(f"{counts[status]} {status}" for status in _ORDER if counts[status])


def worst_first(audit: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(audit["jobs"], key=lambda job: _ORDER.index(job["status"]))


def headline(audit: dict[str, Any]) -> str:
    blessed = audit["verdict"] == "passed" and any(job["status"] == "blessed" for job in audit["jobs"])
    return "BLESSED" if blessed else audit["verdict"].upper()


def blessed_by(blessing: dict[str, Any]) -> str:
    return f"blessed by {blessing['who']} on {blessing['when'][:10]}: {blessing['why']}"


def change_text(change: dict[str, Any]) -> str:
    sides = ("(absent)" if change[side] is None else str(change[side]) for side in ("baseline", "candidate"))
    return f"{change['id']}  " + " → ".join(side if len(side) <= 60 else f"{side[:59]}…" for side in sides)


def job_lines(job: dict[str, Any]) -> list[tuple[str, str]]:
    """What follows a job's summary, as (label, text). A job that passed needs only its notes."""
    notes = [("Note", note) for note in job["notes"]]
    if job["status"] in ("passed", "blessed"):
        return notes
    explanation, lines = job["explanation"], []
    if explanation and explanation["causes"]:
        trials = explanation["trials"]
        lines += [
            ("Cause", f"{change_text(cause)}   (confirmed in {trials} trials)") for cause in explanation["causes"]
        ]
    else:
        lines += [("Explain", f"{explanation['outcome']}: {explanation['summary']}")] if explanation else []
        suspects = (job["comparison"] or {}).get("suspects", [])[:3]
        cleared = {change["id"] for change in explanation["cleared"]} if explanation else set()
        lines += [("Suspect", change_text(suspect)) for suspect in suspects if suspect["id"] not in cleared]
    lines += [("Fix", fix) for fix in explanation["fix"]] if explanation else []
    if job["baseline"]:
        lines.append(("Baseline", f"{job['baseline']['run_name']}, {blessed_by(job['baseline'])}"))
    rest = [
        ("Output", job["output"]),
        ("Log", job["output"] and job["log"]),
        ("Run", job["link"]),
        ("Next", job["next"]),
    ]
    return [*lines, *notes, *((label, text) for label, text in rest if text)]


def _labelled(label: str, text: str, indent: int = 0) -> str:
    margin = " " * (indent + _LABEL_WIDTH)
    return " " * indent + label.ljust(_LABEL_WIDTH) + textwrap.indent(text, margin).removeprefix(margin)


def audit_text(audit: dict[str, Any]) -> str:
    lines = [f"{headline(audit)}  {audit['suite']}: {tally(audit)}"]
    lines += [_labelled("Note", note) for note in audit["notes"]]
    lines.append("")
    for job in worst_first(audit):
        lines.append(f"{job['status']:<12}  {job['name']}   {job['summary']}")
        lines += [_labelled(label, text, 14) for label, text in job_lines(job)]
    lines += ["", _labelled("Files", audit["folder"])]
    return "\n".join([*lines, _labelled("MLflow", audit["link"])] if audit["link"] else lines)


def blessing_text(blessing: dict[str, Any], replaced: dict[str, Any] | None) -> str:
    lines = [
        f"BLESSED  {blessing['run_name']}",
        _labelled("Job", f"{blessing['job']} of the suite {blessing['suite']}, on {blessing['platform']}"),
        _labelled("By", f"{blessing['who']}: {blessing['why']}"),
    ]
    if replaced:
        lines.append(_labelled("Replaces", f"{replaced['run_name']}, {blessed_by(replaced)}"))
    return "\n".join(lines)

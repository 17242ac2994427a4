"""An audit's JSON as terminal text."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import Any

from reprotrack.report.comparison import change_text, count, one_line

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


def fact_text(fact: dict[str, Any]) -> str:
    is_file = fact["id"].startswith(("file.", "code.")) and None not in (fact["baseline"], fact["candidate"])
    return one_line(f"{fact['id']}  {'changed' if is_file else change_text(fact['baseline'], fact['candidate'])}")


def job_lines(job: dict[str, Any]) -> list[tuple[str, str]]:
    """What follows a job's summary, as (label, text). A job that passed needs only its notes."""
    notes = [("Note", note) for note in job["notes"]]
    if job["status"] in ("passed", "blessed"):
        return notes
    explanation, lines = job["explanation"], []
    if explanation and explanation["causes"]:
        trials = explanation["trials"]
        lines += [("Cause", f"{fact_text(cause)}   (confirmed in {trials} trials)") for cause in explanation["causes"]]
    else:
        lines += [("Explain", f"{explanation['outcome']}: {explanation['summary']}")] if explanation else []
        suspects = (job["comparison"] or {}).get("suspects", [])[:3]
        cleared = {change["id"] for change in explanation["cleared"]} if explanation else set()
        lines += [("Suspect", fact_text(suspect)) for suspect in suspects if suspect["id"] not in cleared]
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


def audit_text(audit: dict[str, Any], *, needs_ui: bool = False) -> str:
    lines = [f"{headline(audit)}  {audit['suite']}: {tally(audit)}"]
    lines += [_labelled("Note", note) for note in audit["notes"]]
    lines.append("")
    for job in worst_first(audit):
        lines.append(f"{job['status']:<12}  {job['name']}   {job['summary']}")
        lines += [_labelled(label, text, 14) for label, text in job_lines(job)]
    lines += ["", _labelled("Files", audit["folder"])]
    if audit["link"]:
        lines.append(_labelled("MLflow", audit["link"] + "\n(`reprotrack ui` serves these links)" * needs_ui))
    return "\n".join(lines)


def suite_text(suite: dict[str, Any]) -> str:
    launcher = f", through {suite['launcher']}" if suite["launcher"] else ""
    lines = [f"{suite['suite']}: {count(len(suite['jobs']), 'job')}{launcher}"]
    for job in suite["jobs"]:
        terms = [count(job["repeats"], "repeat"), f"timeout {job['timeout']:g} s" if job["timeout"] else "no timeout"]
        terms += [f"{name} {limit:g}" for name, limit in (job["tolerance"] or {}).items() if limit is not None]
        lines += [f"{job['name']}   ({', '.join(terms)})", textwrap.indent(job["command"], "    ")]
    return "\n".join(lines)


def blessing_text(blessing: dict[str, Any], replaced: dict[str, Any] | None) -> str:
    lines = [
        f"BLESSED  {blessing['run_name']}",
        _labelled("Job", f"{blessing['job']} of the suite {blessing['suite']}, on {blessing['platform']}"),
        _labelled("By", f"{blessing['who']}: {blessing['why']}"),
    ]
    if replaced:
        lines.append(_labelled("Replaces", f"{replaced['run_name']}, {blessed_by(replaced)}"))
    return "\n".join(lines)

"""Markdown: a run's description in MLflow, and an audit's summary."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote

from reprotrack.report.audit import headline, job_lines, tally, worst_first
from reprotrack.report.comparison import change_text, place_text, size_text, verdict_text
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import Explanation
from reprotrack.text import printable

_LONGEST = 400  # characters of one value
_DESCRIPTION_BYTES = 4900  # some MLflow stores take no more than 5,000 in a tag
_SUMMARY_BYTES = 1_000_000  # GitHub refuses a step summary over 1 MiB


def escaped(text: str) -> str:
    """Text that renders as itself, on one line, in CommonMark, on GitHub and in MLflow. Not for a line's start.

    MLflow's renderer knows only some of the backslash escapes, so the rest are character references.
    """
    text = printable(text).replace("\n", "\\n")
    text = text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"
    text = re.sub(r"[&<>$@]|:(?=[/\w])(?!\d)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)
    return re.sub(r"[\\`*_\[\]|~]", r"\\\g<0>", text)


def _link(label: str, url: str) -> str:
    return f"[{label}]({quote(url, safe=':/?#&=%@,+')})"


def _change(name: str, baseline: str | None, candidate: str | None) -> str:
    is_file = name.startswith(("file.", "code.")) and None not in (baseline, candidate)
    return escaped(f"{name} changed" if is_file else f"{name}: {change_text(baseline, candidate)}")


def description(comparison: Comparison, explanation: Explanation | None = None, report_link: str | None = None) -> str:
    """MLflow folds a description after about four lines, so the verdict, the link and the cause come first."""
    first = comparison.first_divergence
    lines = [f"**{verdict_text(comparison.verdict)}** against {escaped(comparison.baseline.name)}"]
    if report_link:
        lines[0] += f" · {_link('Open the report', report_link)}"
    if explanation and explanation.causes:
        causes = [_change(cause.id, cause.baseline, cause.candidate) for cause in explanation.causes]
        more = f", and {len(causes) - 2} more" if len(causes) > 2 else ""
        lines.append(f"**Cause**, confirmed by reruns: {'; '.join(causes[:2])}{more}")
    elif explanation and first:
        lines.append(f"**Reruns**: {escaped(explanation.summary)}")
    elif comparison.suspects:
        top = comparison.suspects[0]
        lines.append(f"**Top suspect**, not confirmed: {_change(top.id, top.baseline, top.candidate)}")
    if first:
        lines.append(f"**First at** {escaped(place_text(first))}: {escaped(size_text(first))}")
    if comparison.verdict != "diverged" or comparison.beyond_tolerance:
        lines.append(f"**Because** {escaped(comparison.reason)}")
    if explanation and explanation.fix:
        lines.append(f"**Fix**: {escaped(explanation.fix[0])}")
    return _within("  \n", lines, _DESCRIPTION_BYTES)


def audit_markdown(audit: dict[str, Any], limit: int = _SUMMARY_BYTES, *, table: bool = True) -> str:
    """The jobs, the worst first, then the details of those that need a look. MLflow draws a table without padding."""
    head = f"**{headline(audit)}** {escaped(audit['suite'])}: {tally(audit)}"
    lines = [head + (f" · {_link('Open in MLflow', audit['link'])}" if audit["link"] else ""), ""]
    lines += [f"Note: {escaped(note)}\n" for note in audit["notes"]]
    lines += ["| Job | Status | Finding |", "|---|---|---|"] if table else []
    jobs = worst_first(audit)
    for job in jobs:
        name = _link(escaped(job["name"]), job["link"]) if job["link"] else escaped(job["name"])
        status = job["status"] if job["status"] in ("passed", "blessed") else f"**{job['status']}**"
        finding = escaped(job["summary"])
        lines.append(f"| {name} | {status} | {finding} |" if table else f"- {status} {name}: {finding}")
    lines += [_details(job) for job in jobs if job_lines(job)]
    return _within("\n", lines, limit) + "\n"


def _details(job: dict[str, Any]) -> str:
    lines = [f"\n### {escaped(job['name'])} ({job['status']})\n"]
    lines += [f"- **{label}** {escaped(text)}" for label, text in job_lines(job) if label not in ("Output", "Run")]
    if output := printable(job["output"]):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", output))])
        lines.append(f"\n{fence}text\n{output}\n{fence}")
    return "\n".join(lines)


def _within(separator: str, blocks: list[str], limit: int) -> str:
    """Leaves out whole blocks, since a cut inside one could end an escape or a code fence."""
    ending, size = "\n\nThe rest is left out.", 0
    for number, block in enumerate(blocks):
        size += len(block.encode()) + len(separator)
        if size + len(ending) >= limit:
            return separator.join(blocks[:number]) + ending
    return separator.join(blocks)

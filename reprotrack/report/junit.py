"""An audit's JSON as JUnit XML: a test case for each job."""

from __future__ import annotations

import re
from typing import Any
from xml.etree import ElementTree

from reprotrack.report.audit import job_lines
from reprotrack.text import printable

# JUnit's "skipped" shows as green, and a job that could not be judged must not.
_PROBLEMS = {"failed": "failure", "inconclusive": "error"}


def junit_xml(audit: dict[str, Any]) -> str:
    jobs = audit["jobs"]
    totals = {
        "name": audit["suite"],
        "tests": len(jobs),
        "failures": sum(job["status"] == "failed" for job in jobs),
        "errors": sum(job["status"] == "inconclusive" for job in jobs),
        "time": f"{audit['seconds']:.3f}",
    }
    root = _element(None, "testsuites", **totals)
    suite = _element(root, "testsuite", **totals, skipped=0, timestamp=audit["started"].removesuffix("Z"))
    for job in jobs:
        case = _element(suite, "testcase", name=job["name"], classname=audit["suite"], time=f"{job['seconds']:.3f}")
        details = "\n".join([job["summary"], *(f"{label}: {text}" for label, text in job_lines(job))])
        if problem := _PROBLEMS.get(job["status"]):
            _element(case, problem, details, type=job["verdict"], message=job["summary"])
        else:
            _element(case, "system-out", details)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _element(parent: ElementTree.Element | None, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.Element(tag, {name: _xml_text(str(value)) for name, value in attributes.items()})
    element.text = _xml_text(text) or None
    if parent is not None:
        parent.append(element)
    return element


def _xml_text(text: str) -> str:
    """Spells out the characters that XML 1.0 cannot hold even when escaped."""
    return re.sub("[\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], printable(text))

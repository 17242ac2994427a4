"""An audit as JUnit XML: a test case for each job."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from reprotrack.report.audit import job_details
from reprotrack.results.audit import Audit, JobResult
from reprotrack.text import printable

# JUnit's "skipped" shows as green, and a job that could not be judged must not.
_PROBLEM_TAGS = {"failed": "failure", "inconclusive": "error"}


def junit_xml(audit: Audit) -> str:
    statuses = [job.status for job in audit.jobs]
    totals = {
        "name": audit.suite,
        "tests": len(statuses),
        "failures": statuses.count("failed"),
        "errors": statuses.count("inconclusive"),
        "time": f"{audit.seconds:.3f}",
    }
    suite = _element("testsuite", **totals, skipped=0, timestamp=audit.started.removesuffix("Z"))
    suite.extend([_test_case(job, audit.suite) for job in audit.jobs])
    root = _element("testsuites", **totals)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _test_case(job: JobResult, suite: str) -> ElementTree.Element:
    if job.needs_attention:
        outcome = _element(_PROBLEM_TAGS[job.status], type=job.verdict, message=job.summary)
    else:
        outcome = _element("system-out")
    details = [f"{label}: {text}" for label, text in job_details(job)]
    outcome.text = _xml_text("\n".join([job.summary, *details]))
    case = _element("testcase", name=job.name, classname=suite, time=f"{job.seconds:.3f}")
    case.append(outcome)
    return case


def _element(tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.Element(tag, {name: _xml_text(str(value)) for name, value in attributes.items()})


def _xml_text(text: str) -> str:
    """Spells out the characters that XML 1.0 cannot hold even when escaped."""
    return re.sub("[\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], printable(text))

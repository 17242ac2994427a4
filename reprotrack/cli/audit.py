"""reprotrack audit"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from reprotrack.audit.context import AuditOptions
from reprotrack.audit.suite import Suite, list_suite, read_suite
from reprotrack.audit.suite_runner import run_audit
from reprotrack.cli.output import FAILED, INCONCLUSIVE, PASSED, answer, answer_json, json_option, tell
from reprotrack.errors import ReprotrackError
from reprotrack.launch.signals import termination_as_interrupt
from reprotrack.report.audit import audit_text, suite_text
from reprotrack.report.audit_markdown import audit_markdown
from reprotrack.report.junit import junit_xml
from reprotrack.results.audit import Audit
from reprotrack.store.links import links_for

_EXIT_CODES = {"passed": PASSED, "failed": FAILED, "inconclusive": INCONCLUSIVE}
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("audit")
@click.argument("suite_file", metavar="SUITE.yaml", type=click.Path(readable=False, path_type=Path))
@click.option("--bless", is_flag=True, help="Make each job's new run its baseline.")
@click.option("-m", "--reason", metavar="TEXT", help="With --bless: why these numbers are right.")
@click.option("--job", "patterns", metavar="NAME", multiple=True, help="Only this job, matrix or pattern. Repeatable.")
@click.option("--list", "list_only", is_flag=True, help="Check the suite and show its jobs; run nothing.")
@click.option("--junit", type=_FILE, help="Write JUnit XML.")
@click.option("--markdown", type=_FILE, help="Write a Markdown summary.")
@click.option("--platform", metavar="NAME", help="Keep baselines under this name, not the device's model.")
@click.option("--no-explain", is_flag=True, help="Do not rerun a diverged job, to explain or to verify it.")
@click.option("--no-launcher", is_flag=True, help="Run the jobs here, one by one, whatever launcher the suite names.")
@json_option
def command(
    suite_file: Path,
    bless: bool,
    reason: str | None,
    patterns: tuple[str, ...],
    list_only: bool,
    junit: Path | None,
    markdown: Path | None,
    platform: str | None,
    no_explain: bool,
    no_launcher: bool,
    as_json: bool,
) -> int:
    """Run a suite's jobs, compare each with its blessed baseline, and explain what diverged.

    Commands run in the suite file's folder. Exit codes: 0 every job passed or was blessed, 1 a job failed,
    2 bad usage or suite, 3 a job could not be judged, as when it has no baseline.
    """
    if reason is not None and not bless:
        raise click.UsageError("--reason goes with --bless.")
    suite = read_suite(suite_file).only(patterns)
    if list_only:
        _list(suite, as_json)
        return PASSED
    if no_launcher:
        suite = replace(suite, launcher=None)
    for path in filter(None, (junit, markdown)):
        _empty_output(path, suite_file)
    with termination_as_interrupt():  # a cancelled audit ends its job's processes and writes what it has
        audit = run_audit(suite, AuditOptions(bless, reason, platform, explain=not no_explain), tell)
    _report(audit, as_json, junit, markdown)
    return _EXIT_CODES[audit.verdict]


def _list(suite: Suite, as_json: bool) -> None:
    if as_json:
        answer_json(list_suite(suite))
    else:
        answer(suite_text(list_suite(suite)))


def _report(audit: Audit, as_json: bool, junit: Path | None, markdown: Path | None) -> None:
    if as_json:
        answer_json(audit)
    else:
        answer(audit_text(audit, needs_ui=links_for().needs_ui))
    if junit:
        _write(junit, junit_xml(audit))
    if markdown:
        _write(markdown, audit_markdown(audit))


def _empty_output(path: Path, suite_file: Path) -> None:
    """So that a bad path shows now and not in the morning, and last night's file cannot pass for tonight's."""
    if path.exists() and path.samefile(suite_file):
        raise click.UsageError(f"{path} is the suite itself. Name another file for the output.")
    _write(path, "")


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ReprotrackError(f"cannot write {path}: {error.strerror}. Name another file.", "cannot-write") from None

"""reprotrack audit"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from reprotrack.cli.output import FAILED, INCONCLUSIVE, PASSED, answer, answer_json, json_option, tell
from reprotrack.errors import ReprotrackError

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
@click.option("--no-explain", is_flag=True, help="Do not rerun a diverged job to find the cause.")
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
    from reprotrack.audit.suite import read_suite, suite_json
    from reprotrack.report.audit import audit_text, suite_text

    if reason is not None and not bless:
        raise click.UsageError("--reason goes with --bless.")
    suite = read_suite(suite_file).only(patterns)
    if list_only:
        if as_json:
            answer_json(suite_json(suite))
        else:
            answer(suite_text(suite_json(suite)))
        return PASSED

    from reprotrack.audit.run import run_audit
    from reprotrack.launch.signals import termination_as_interrupt
    from reprotrack.report.junit import junit_xml
    from reprotrack.report.markdown import audit_markdown
    from reprotrack.results.audit import audit_json
    from reprotrack.store.links import links_for

    outputs = [(path, render) for path, render in ((junit, junit_xml), (markdown, audit_markdown)) if path]
    for path, _ in outputs:
        if path.exists() and path.samefile(suite_file):
            raise click.UsageError(f"{path} is the suite itself. Name another file for the output.")
        _write(path, "")  # a bad path shows now and not in the morning, and last night's file cannot pass for tonight's
    suite = replace(suite, launcher=None) if no_launcher else suite
    with termination_as_interrupt():  # a cancelled audit ends its job's processes and writes what it has
        audit = run_audit(suite, bless=bless, reason=reason, platform=platform, explain=not no_explain, progress=tell)
    body = audit_json(audit)
    if as_json:
        answer_json(body)
    else:
        answer(audit_text(body, needs_ui=links_for().needs_ui))
    for path, render in outputs:
        _write(path, render(body))
    return _EXIT_CODES[audit.verdict]


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ReprotrackError(f"cannot write {path}: {error.strerror}. Name another file.", "cannot-write") from None

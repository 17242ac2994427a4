"""reprotrack compare"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from reprotrack.cli.output import BAD_INPUT, FAILED, INCONCLUSIVE, PASSED, answer, answer_json, json_option, tell
from reprotrack.diff.array_files import compare_array_files
from reprotrack.diff.arrays import is_array_file
from reprotrack.diff.compare import compare_records, subject
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from reprotrack.report.comparison import comparison_json, comparison_text
from reprotrack.report.comparison_table import table_json, table_text
from reprotrack.results.comparison import Comparison, SiteMap, Subject, Unreadable
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema.record import Record
from reprotrack.store.links import link_lines
from reprotrack.store.receipt import read_receipt
from reprotrack.store.refs import open_run, resolve
from reprotrack.store.search import search_runs


def _finite(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise click.BadParameter(f"{value} is not a finite number of at least 0.")
    return value


@click.command("compare")
@click.argument("refs", nargs=-1, metavar="BASELINE CANDIDATE...")
@click.option("--experiment", metavar="NAME", help="Judge every run of this MLflow experiment.")
@click.option("--filter", "query", metavar="FILTER", help="Judge every run that this MLflow filter finds.")
@click.option("--ulp", type=click.IntRange(min=0), metavar="N", help="Accept values up to N ULP apart.")
@click.option("--atol", type=float, callback=_finite, metavar="X", help="Accept this absolute error.")
@click.option("--rtol", type=float, callback=_finite, metavar="X", help="Accept this error relative to the baseline.")
@click.option("--resumed", is_flag=True, help="The candidate restarted from a checkpoint: judge the steps it ran.")
@click.option("--all", "everything", is_flag=True, help="Show every difference, with all changed lines.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write a report.")
@json_option
def command(
    refs: tuple[str, ...],
    experiment: str | None,
    query: str | None,
    ulp: int | None,
    atol: float | None,
    rtol: float | None,
    resumed: bool,
    everything: bool,
    html: Path | None,
    as_json: bool,
) -> int:
    """Say whether, where and by how much runs differ, and what may have caused it.

    Each run is a run folder, a name, or an id or its prefix. Files of arrays (.npz, .npy, .safetensors) work too.
    With --experiment or --filter, BASELINE defaults to the oldest run found.
    """
    tolerance = Tolerance(ulp, atol, rtol)
    searching = experiment is not None or query is not None
    if not searching and len(refs) < 2:
        raise click.UsageError("give a baseline and at least one candidate, or --experiment or --filter.")
    if html and (searching or len(refs) > 2):
        raise click.UsageError("--html takes one candidate.")
    arrays = [is_array_file(ref) for ref in refs]
    if any(arrays) and (searching or resumed or not all(arrays)):
        raise ReprotrackError(
            f"{refs[arrays.index(True)]} is a file of arrays, which can only be compared with other such files.",
            "mixed-inputs",
        )

    results: list[Comparison | Unreadable]
    if any(arrays):
        results = [compare_array_files(refs[0], other, tolerance=tolerance) for other in refs[1:]]
    else:
        results = list(_compare_runs(refs, _found(experiment, query) if searching else [], tolerance, resumed))
    if searching or len(results) > 1 or isinstance(results[0], Unreadable):
        return _answer_table(results, refs, as_json)
    return _answer_one(results[0], (refs[0], refs[1]), everything, html, as_json)


def _found(experiment: str | None, query: str | None) -> list[RunSummary]:
    runs = search_runs(experiment=experiment, filter=query)
    if not runs:
        raise ReprotrackError("no recorded run matches. `reprotrack list` shows the recorded runs.", "no-runs")
    return runs


def _compare_runs(
    refs: tuple[str, ...], found: list[RunSummary], tolerance: Tolerance, resumed: bool
) -> Iterator[Comparison | Unreadable]:
    baseline = resolve(refs[0], tell=tell) if refs else open_run(found[0])
    others = [run for run in found if run.id != baseline.info.id]
    if not others and len(refs) < 2:
        raise ReprotrackError(f'the baseline "{baseline.info.name}" is the only run that matches.', "no-runs")
    for ref in refs[1:]:
        yield compare_records(baseline, resolve(ref, tell=tell), tolerance=tolerance, resumed=resumed)
    whole_hash = None if baseline.incomplete else baseline.hash
    for run in others:
        if whole_hash and run.hash == whole_hash:
            yield _equal_by_hash(baseline, run)
            continue
        try:
            comparison = compare_records(baseline, open_run(run), tolerance=tolerance, resumed=resumed)
        except ReprotrackError as error:
            yield Unreadable(subject(baseline), Subject(run.name, run.id, "", run.steps or 0), str(error))
        else:
            yield replace(comparison, site_map=SiteMap())  # a table shows none, and there may be thousands


def _equal_by_hash(baseline: Record, run: RunSummary) -> Comparison:
    candidate = Subject(run.name, run.id, "", baseline.steps)
    reason = "the hashes of the two records are equal"
    return Comparison(subject(baseline), candidate, "identical", reason, steps_compared=baseline.steps)


def _answer_table(results: list[Comparison | Unreadable], refs: tuple[str, ...], as_json: bool) -> int:
    if as_json:
        answer_json(table_json(results))
    else:
        answer(table_text(results, refs))
    codes = {result.exit_code for result in results}
    return next((code for code in (FAILED, BAD_INPUT, INCONCLUSIVE) if code in codes), PASSED)


def _answer_one(result: Comparison, refs: tuple[str, str], everything: bool, html: Path | None, as_json: bool) -> int:
    if html:
        _write_page(result, html)
    _store(result)
    if as_json:
        answer_json(comparison_json(result))
        return result.exit_code
    links = link_lines(Path(result.candidate.folder), Path(result.baseline.folder)) if result.baseline.id else []
    if html:
        links.insert(0, f"Wrote     {html}")
    answer(comparison_text(result, everything=everything, refs=refs, links=links))
    return result.exit_code


def _store(comparison: Comparison) -> None:
    """Puts the verdict and the report on the candidate's MLflow run, if it has one."""
    if comparison.candidate.id and read_receipt(Path(comparison.candidate.folder)):
        from reprotrack.publish.results import log_comparison

        for warning in log_comparison(comparison):
            tell(warning)


def _write_page(comparison: Comparison, path: Path) -> None:
    from reprotrack.report.html import comparison_page

    if any(path.resolve() == Path(side.folder).resolve() for side in (comparison.baseline, comparison.candidate)):
        raise ReprotrackError(f"--html {path} would overwrite an input. Give another name.", "unwritable-report")
    page = comparison_page(comparison)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ReprotrackError(
            f"cannot write {path}: {error.strerror}. Give another path.", "unwritable-report"
        ) from None

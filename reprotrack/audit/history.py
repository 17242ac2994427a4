"""A job's runs over time, as spans of identical bits. Only the runs on each side of a boundary are opened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from reprotrack.audit import tags
from reprotrack.audit.baselines import blessings
from reprotrack.audit.suite import is_suite_file, read_suite
from reprotrack.audit.suite_values import suggestion
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.report.comparison import comparison_json, place_text
from reprotrack.results.audit import Blessing, Key, blessing_json, timestamp
from reprotrack.results.comparison import Comparison
from reprotrack.results.run_summary import RunSummary
from reprotrack.store import keys, location
from reprotrack.store.client import Store
from reprotrack.store.refs import open_run
from reprotrack.store.search import recorded_runs, summarize
from reprotrack.store.tracking import connect, exists

DEFAULT_BOUNDARIES = 10


@dataclass(frozen=True)
class Span:
    runs: tuple[RunSummary, ...]
    same_as: int | None = None  # the number, from 1, of an earlier span with these bits
    change: Comparison | None = None  # the last run of the span before, against the first of this one
    cause: str | None = None  # where an audit confirmed it against the bits of the span before
    problem: str | None = None  # why the two could not be compared


@dataclass(frozen=True)
class Timeline:
    key: Key
    spans: tuple[Span, ...]
    incomplete: tuple[RunSummary, ...]  # these vouch for no bits, so they neither join nor end a span
    blessings: tuple[Blessing, ...]


def history(
    job: str | None = None,
    *,
    suite: str | None = None,
    platform: str | None = None,
    boundaries: int | None = DEFAULT_BOUNDARIES,
) -> tuple[Timeline, ...]:
    """A timeline for each suite, job and platform. The newest `boundaries` of each are compared; None means all."""
    suite = read_suite(suite).name if suite and is_suite_file(suite) else suite
    runs: dict[Key, list[RunSummary]] = defaultdict(list)
    blessed: dict[Key, list[Blessing]] = defaultdict(list)
    if exists(uri := location.tracking_uri()):
        with connect(uri) as store:
            for run in _job_runs(store):
                runs[Key(*(run.tags.get(tag, "") for tag in (tags.SUITE, tags.JOB, tags.PLATFORM)))].append(run)
            for blessing in blessings(store):
                blessed[blessing.key].append(blessing)
            _share_out_unplaced(runs)
            chosen = _chosen([*runs, *blessed], job, suite, platform)
            for key in chosen:
                runs[key] += _blessed_elsewhere(store, blessed[key], runs[key])
    else:
        chosen = _chosen([], job, suite, platform)
    return tuple(_timeline(key, runs[key], blessed[key], boundaries) for key in chosen)


def _job_runs(store: Store) -> list[RunSummary]:
    experiment = store.find_experiment()
    return recorded_runs(store, f"{keys.tag(tags.JOB)} != ''", [experiment]) if experiment else []


def _share_out_unplaced(runs: dict[Key, list[RunSummary]]) -> None:
    """A run that died before its first tensor has no platform, so it is shown with each of its job's."""
    for unplaced in [key for key in runs if not key.platform]:
        if placed := [key for key in runs if key.platform and replace(key, platform="") == unplaced]:
            shared = runs.pop(unplaced)
            for key in placed:
                runs[key] += shared


def _chosen(known: Sequence[Key], job: str | None, suite: str | None, platform: str | None) -> list[Key]:
    found = list(dict.fromkeys(known))
    if not found:
        raise ReprotrackError(
            f"{location.public_uri(location.tracking_uri())} holds no audited run. "
            "Run `reprotrack audit SUITE.yaml --bless`, or check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME.",
            "no-history",
        )
    for field, wanted in (("suite", suite), ("job", job), ("platform", platform)):
        names = {getattr(key, field) for key in found}
        if wanted is not None:
            # A matrix's name stands for all its jobs.
            matching = {name for name in names if name == wanted or name.startswith(f"{wanted}[")}
            if not matching:
                hint = suggestion(wanted, names) or f" There are: {', '.join(sorted(names)[:10])}."
                raise ReprotrackError(f'no audited run has the {field} "{wanted}".{hint}', "unknown-job")
            found = [key for key in found if getattr(key, field) in matching]
    return sorted(found, key=lambda key: (key.suite, key.job, key.platform))


def _blessed_elsewhere(store: Store, blessed: Sequence[Blessing], runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Baselines that no audit of this job ran."""
    missing = {blessing.run_id for blessing in blessed if blessing.run_id.isalnum()} - {run.run_id for run in runs}
    found = (store.run(run_id) for run_id in sorted(missing))
    return [summarize(run) for run in found if run and run.info.lifecycle_stage == "active"]


def _timeline(key: Key, runs: list[RunSummary], blessed: list[Blessing], boundaries: int | None) -> Timeline:
    runs = sorted(runs, key=lambda run: run.started)
    groups = [tuple(group) for _, group in groupby((run for run in runs if run.hash), key=lambda run: run.hash)]
    hashes = {name: run.hash for run in runs for name in (run.id, run.run_id)}
    numbers: dict[str | None, int] = {}
    spans = []
    for index, group in enumerate(groups):
        first, change, cause, problem = group[0], None, None, None
        if index:
            before = groups[index - 1][-1]
            if hashes.get(first.tags.get(keys.BASELINE_ID, "")) == before.hash:
                cause = first.tags.get(keys.CAUSE)
            if boundaries is None or index >= len(groups) - boundaries:
                try:
                    change = compare_records(open_run(before), open_run(first))
                except ReprotrackError as error:
                    problem = str(error)
        spans.append(Span(group, numbers.get(first.hash), change, cause, problem))
        numbers.setdefault(first.hash, index + 1)
    return Timeline(key, tuple(spans), tuple(run for run in runs if not run.hash), tuple(blessed))


def history_json(timelines: Sequence[Timeline]) -> dict[str, Any]:
    """Also what report/ renders. docs/audit.md describes each field."""
    return {
        "jobs": [
            {
                "suite": timeline.key.suite,
                "job": timeline.key.job,
                "platform": timeline.key.platform,
                "spans": [_span_json(span) for span in timeline.spans],
                "incomplete": [{**_run_json(run), "status": run.status} for run in timeline.incomplete],
                "blessings": [blessing_json(blessing) for blessing in timeline.blessings],
            }
            for timeline in timelines
        ]
    }


def _run_json(run: RunSummary) -> dict[str, Any]:
    return {"run_id": run.run_id, "name": run.name, "started": timestamp(min(max(run.started, 0), 1e11))}


def _span_json(span: Span) -> dict[str, Any]:
    change = None
    if span.change:
        whole, first = comparison_json(span.change), span.change.first_divergence
        change = {key: whole[key] for key in ("verdict", "first_divergence", "suspects")}
        change["summary"] = f"first at {place_text(first)}" if first else span.change.reason
        change["other"] = [fact["id"] for fact in whole["folded"]]
    return {
        "hash": span.runs[0].hash,
        "runs": [_run_json(run) for run in span.runs],
        "environments": len({run.environment_hash for run in span.runs}),
        "same_as": span.same_as,
        "change": change,
        "cause": span.cause,
        "problem": span.problem,
    }

"""Recorded runs in the store, read from their tags alone: nothing is downloaded."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

from reprotrack.errors import ReprotrackError
from reprotrack.results.run_summary import RunSummary
from reprotrack.store import keys, location
from reprotrack.store.tracking import Store, connect, exists

if TYPE_CHECKING:
    from mlflow.entities import Run


def search_runs(
    *, experiment: str | None = None, filter: str | None = None, limit: int | None = None
) -> list[RunSummary]:
    """All recorded runs of the store in use, or those of one experiment (name or id) or filter, oldest first."""
    uri = location.tracking_uri()
    if not exists(uri):
        if experiment:
            raise _unknown_experiment(experiment, location.public_uri(uri), [])
        return []
    with connect(uri) as store:
        return recorded_runs(store, filter, [_experiment_id(store, experiment)] if experiment else None, limit=limit)


def recorded_runs(
    store: Store, filter: str | None = None, experiments: Sequence[str] | None = None, *, limit: int | None = None
) -> list[RunSummary]:
    from mlflow.exceptions import MlflowException

    has_record = f"{keys.tag(keys.ID)} != ''"
    if not (filter and filter.strip()):
        return [summarize(run) for run in store.runs(has_record, experiments, limit=limit)]
    try:
        return [summarize(run) for run in store.runs(f"{filter} AND {has_record}", experiments, limit=limit)]
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":
            raise
        raise ReprotrackError(
            f"MLflow cannot read the filter {filter!r}: {' '.join(error.message.split()).rstrip('.')}. "
            "Write it like \"tags.reprotrack.verdict = 'diverged' and params.config.seed = '0'\".",
            "bad-filter",
        ) from None


def summarize(run: Run) -> RunSummary:
    tags = dict(run.data.tags)
    steps, started = tags.get(keys.STEPS, ""), tags.get(keys.STARTED, "")
    return RunSummary(
        id=tags.get(keys.ID, ""),
        name=tags.get(keys.NAME) or run.info.run_name or "",
        started=(_number(started) or run.info.start_time or 0) / 1000,
        status=tags.get(keys.STATUS, "running"),
        run_id=run.info.run_id,
        experiment_id=run.info.experiment_id,
        steps=_number(steps),
        hash=tags.get(keys.HASH) if keys.UPLOADED in tags else None,
        environment_hash=tags.get(keys.ENVIRONMENT_HASH),
        verdict=tags.get(keys.VERDICT),
        tags=tags,
        params=dict(run.data.params),
    )


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 15 else None


def _experiment_id(store: Store, experiment: str) -> str:
    known = store.experiments()
    by_name = next((number for number, name in known.items() if name == experiment), None)
    if by_name is None and experiment not in known:
        raise _unknown_experiment(experiment, store.uri, list(known.values()))
    return by_name or experiment


def _unknown_experiment(experiment: str, uri: str, names: list[str]) -> ReprotrackError:
    close = get_close_matches(experiment, names, 1)
    advice = f'Did you mean "{close[0]}"?' if close else "Check the name and MLFLOW_TRACKING_URI."
    return ReprotrackError(f'no experiment named "{experiment}" in {uri}. {advice}', "unknown-experiment")

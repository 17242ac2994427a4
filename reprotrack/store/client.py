"""An open MLflow store. Unlike MLflow's client it takes any key and value, and reads all pages."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from reprotrack.schema.sealed import encodable
from reprotrack.store import keys, location
from reprotrack.store.failures import StoreError, as_store_errors
from reprotrack.store.wait_limit import WaitLimit, usual_seconds

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

T = TypeVar("T")

PAGE = 500
_DEFAULT_EXPERIMENT = "reprotrack"
# The most that MLflow takes in one request.
_METRICS_BATCH = 1000
_PAIRS_BATCH = 100


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int  # milliseconds. MLflow drops a repeated point only if this is equal too
    step: int


class Store:
    """Made by `connect`. Its methods raise StoreError. `client` is a plain MlflowClient, for what they do not cover."""

    def __init__(self, uri: str, client: MlflowClient, cwd: Path, wait_limit: WaitLimit) -> None:
        self.uri = location.public_uri(uri)
        self.client = client
        self._uri_with_credentials = uri
        self._artifact_root = location.artifact_root(uri, cwd)
        self._wait_limit = wait_limit

    @contextmanager
    def request(self, *, requests: int = 1, metrics: int = 0, size: int = 0) -> Iterator[None]:
        """Goes around each call to `client`. It times the call by its size, and makes its errors plain."""
        expected = usual_seconds(requests=requests, metrics=metrics, size=size)
        with self._wait_limit.request(self.uri, expected), as_store_errors(self._uri_with_credentials):
            yield

    # Experiments.

    def find_experiment(self, name: str | None = None) -> str | None:
        """The id of the named experiment, by default of the one that the environment chooses."""
        chosen_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if chosen_id and not name and not os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = self._unless_missing(self.client.get_experiment, chosen_id)
            if found is None:
                problem = f"{self.uri} has no experiment with the id {chosen_id}"
                raise StoreError(problem, "Correct or unset MLFLOW_EXPERIMENT_ID.", "unknown-experiment")
        else:
            found = self._unless_missing(self.client.get_experiment_by_name, _experiment_name(name))
        if found is None:
            return None
        if found.lifecycle_stage != "active":
            raise StoreError(
                f'the experiment "{found.name}" in {self.uri} was deleted',
                f"Run `mlflow experiments restore -x {found.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME.",
                "deleted-experiment",
            )
        return found.experiment_id

    def experiment(self, name: str | None = None) -> str:
        """Like `find_experiment`, but creates it where it is missing."""
        if found := self.find_experiment(name):
            return found
        root = self._artifact_root.absolute().as_uri() if self._artifact_root else None
        kind = {"mlflow.experimentKind": "custom_model_development"}  # so that the UI shows runs, and not traces
        try:
            with self.request():
                return self.client.create_experiment(_experiment_name(name), artifact_location=root, tags=kind)
        except StoreError:
            if found := self.find_experiment(name):  # another run was faster
                return found
            raise

    def experiments(self) -> dict[str, str]:
        """Names by id."""
        found = self._all_pages(partial(self.client.search_experiments, max_results=PAGE))
        return {experiment.experiment_id: experiment.name for experiment in found}

    # Reading runs.

    def run(self, run_id: str) -> Run | None:
        return self._unless_missing(self.client.get_run, run_id)

    def active_run(self, run_id: str | None) -> Run | None:
        """None also for a run that was deleted."""
        run = self.run(run_id) if run_id else None
        return run if run and run.info.lifecycle_stage == "active" else None

    def runs(
        self,
        filter: str = "",
        experiments: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        deleted_too: bool = False,
    ) -> list[Run]:
        """Every run that matches, or the newest `limit` of them, oldest first. By default from all experiments."""
        from mlflow.entities import ViewType

        if experiments is None:
            experiments = list(self.experiments())
        # A page token is an offset. Going from old to new, runs that start meanwhile cannot shift the pages.
        direction = "DESC" if limit else "ASC"
        search = partial(
            self.client.search_runs,
            filter_string=filter,
            run_view_type=ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY,
            max_results=min(limit or PAGE, PAGE),
            order_by=[f"attributes.start_time {direction}"],
        )
        by_id: dict[str, Run] = {}
        for some_experiments in _batches(experiments, PAGE):
            for run in islice(self._all_pages(partial(search, some_experiments)), limit or None):
                by_id[run.info.run_id] = run
        oldest_first = sorted(by_id.values(), key=lambda run: run.info.start_time or 0)
        return oldest_first[-limit:] if limit else oldest_first

    # Changing runs.

    def create_run(self, experiment: str, name: str, started: float, tags: Mapping[str, str]) -> Run:
        # Without a name MLflow would draw one from Python's global generator.
        name = keys.safe_value(name, keys.KEY_LENGTH) or "run"
        safe_tags = {keys.safe_key(key): keys.safe_value(value) for key, value in tags.items() if key != keys.RUN_NAME}
        with self.request():
            return self.client.create_run(experiment, int(started * 1000), safe_tags, name)

    def end_run(self, run_id: str, status: str, ended: float | None = None) -> None:
        milliseconds = int(ended * 1000) if ended else None
        with self.request():
            self.client.set_terminated(run_id, status, milliseconds)

    def log(
        self,
        run_id: str,
        *,
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        points: Iterable[Point] = (),
    ) -> None:
        """Takes any key and value. Tags go last, so one that is there vouches for the rest."""
        from mlflow.entities import Metric, Param, RunTag

        metrics = [Metric(keys.safe_key(point.key), point.value, point.timestamp, point.step) for point in points]
        for some_metrics in _batches(metrics, _METRICS_BATCH):
            self._log_batch(run_id, metrics=some_metrics)
        for pairs in _batches(_safe_pairs(params, keys.PARAM_LENGTH), _PAIRS_BATCH):
            self._log_batch(run_id, params=[Param(*pair) for pair in pairs])
        for pairs in _batches(_safe_pairs(tags, keys.TAG_LENGTH), _PAIRS_BATCH):
            self._log_batch(run_id, tags=[RunTag(*pair) for pair in pairs])

    def delete_run(self, run_id: str) -> None:
        self._unless_missing(self.client.delete_run, run_id)

    def delete_tag(self, run_id: str, key: str) -> None:
        self._unless_missing(self.client.delete_tag, run_id, key)

    def log_file(self, run_id: str, path: Path, folder: str = "") -> None:
        with self.request(size=path.stat().st_size):
            self.client.log_artifact(run_id, str(path), folder or None)

    def log_text(self, run_id: str, text: str, artifact: str) -> None:
        text = encodable(text)
        with self.request(size=len(text)):
            self.client.log_text(run_id, text, artifact)

    def read_file(self, run_id: str, artifact: str) -> bytes:
        """For a small one."""
        with tempfile.TemporaryDirectory() as landing, self.request(requests=3):
            return Path(self.client.download_artifacts(run_id, artifact, landing)).read_bytes()

    def _log_batch(self, run_id: str, **batches: Sequence[Any]) -> None:
        with self.request(metrics=sum(map(len, batches.values()))):
            self.client.log_batch(run_id, synchronous=True, **batches)

    def _unless_missing(self, call: Callable[..., T], *arguments: str) -> T | None:
        try:
            with self.request():
                return call(*arguments)
        except StoreError as error:
            if error.mlflow_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def _all_pages(self, search: Callable[..., Any]) -> Iterator[Any]:
        token = None
        while True:
            with self.request():
                page = search(page_token=token)
            yield from page
            token = page.token
            if not token or not page:
                return


def _experiment_name(name: str | None) -> str:
    return name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT


def _safe_pairs(values: Mapping[str, str] | None, limit: int) -> list[tuple[str, str]]:
    return [(keys.safe_key(key), keys.safe_value(value, limit)) for key, value in (values or {}).items()]


def _batches(items: Sequence[T], size: int) -> Iterator[list[T]]:
    for start in range(0, len(items), size):
        yield list(items[start : start + size])

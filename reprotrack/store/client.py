"""An open MLflow store. Unlike MLflow's client it takes any key and value, and reads all pages."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from reprotrack.observed.mlflow_compat import run_artifacts
from reprotrack.schema.sealed import encodable
from reprotrack.store import keys, location
from reprotrack.store.failures import BUSY, StoreError, as_store_errors
from reprotrack.store.runs_view import VIEW_TAG, saved_view
from reprotrack.store.wait_limit import WaitLimit, patience, usual_seconds

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import FileInfo, Run

T = TypeVar("T")
BatchKind = Literal["metrics", "params", "tags"]

PAGE = 500
_DEFAULT_EXPERIMENT = "reprotrack"
_DATABRICKS_EXPERIMENT = "/Shared/reprotrack"  # it takes only a path in the workspace
_PAIRS_BATCH = 100  # the most that MLflow takes in one request

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 4.0
_UNAVAILABLE = re.compile(r"too many 503 error responses|error code 503")  # which is how nginx limits a rate
_PARAM_LIMIT = re.compile(r"(?:exceeded length limit|exceeds the maximum length) of ([1-9]\d{2,3})\b")


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int  # milliseconds. MLflow drops a repeated point only if this is equal too
    step: int


class Store:
    """Made by `connect`. Its methods raise StoreError. `client` is a plain MlflowClient, for what they do not cover."""

    metrics_batch = 1000  # the most that MLflow takes in one request

    def __init__(self, uri: str, open_client: Callable[[], MlflowClient], cwd: Path, wait_limit: WaitLimit) -> None:
        self.uri = location.public_uri(uri)
        self._open_client = open_client
        self._uri_with_credentials = uri
        self._artifact_root = location.artifact_root(uri, cwd)
        self._wait_limit = wait_limit
        self._param_length = keys.PARAM_LENGTH
        self._renamed: set[str] = set()  # the keys that this store cannot hold beside others

    @cached_property
    def client(self) -> MlflowClient:
        return self._open_client()

    @contextmanager
    def request(self, *, requests: int = 1, metrics: int = 0, size: int = 0) -> Iterator[None]:
        """Goes around each call to `client`. It times the call by its size, and makes its errors plain."""
        expected = usual_seconds(requests=requests, metrics=metrics, size=size)
        with self._wait_limit.request(self.uri, expected), as_store_errors(self._uri_with_credentials):
            yield

    def _call(self, call: Callable[[], T], *, requests: int = 1, metrics: int = 0, size: int = 0) -> T:
        """A `request` that is repeated, ever more slowly, while the server turns it away unread."""
        pause, waited = _FIRST_PAUSE_SECONDS, 0.0
        while True:
            try:
                with self.request(requests=requests, metrics=metrics, size=size):
                    return call()
            except StoreError as error:
                rate_limited = error.slug == BUSY
                is_passing = rate_limited or _UNAVAILABLE.search(error.mlflow_text)
                if not is_passing or waited + pause > patience(self.uri, rate_limited=rate_limited):
                    raise
            self._wait_limit.pause(self.uri, pause, rate_limited=rate_limited)
            waited += pause
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    # Experiments.

    def find_experiment(self, name: str | None = None) -> str | None:
        """The id of the named experiment, by default of the one that the environment chooses."""
        chosen_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if chosen_id and not name and not os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = self._experiment_with("experiment_id", chosen_id)
            if found is None:
                problem = f"{self.uri} has no experiment with the id {chosen_id}"
                raise StoreError(problem, "Correct or unset MLFLOW_EXPERIMENT_ID.", "unknown-experiment")
        else:
            found = self._experiment_with("name", self._chosen_name(name))
        if found is None:
            return None
        if found.lifecycle_stage != "active":
            raise StoreError(
                f'the experiment "{found.name}" in {self.uri} was deleted',
                f"Run `mlflow experiments restore -x {found.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME.",
                "deleted-experiment",
            )
        return found.experiment_id

    def _experiment_with(self, field: str, value: str) -> Any:
        getter = self.client.get_experiment_by_name if field == "name" else self.client.get_experiment
        return self._unless_missing(getter, value)

    def experiment(self, name: str | None = None) -> str:
        """Like `find_experiment`, but creates it where it is missing."""
        if found := self.find_experiment(name):
            return found
        root = self._artifact_root.absolute().as_uri() if self._artifact_root else None
        # The kind makes the UI show runs, and not traces.
        tags = {"mlflow.experimentKind": "custom_model_development", VIEW_TAG: saved_view()}
        try:
            return self._call(partial(self.client.create_experiment, self._chosen_name(name), root, tags))
        except StoreError:
            if found := self.find_experiment(name):  # another run was faster
                return found
            raise

    def experiments(self) -> dict[str, str]:
        """Names by id."""
        found = self._all_pages(partial(self.client.search_experiments, max_results=PAGE))
        return {experiment.experiment_id: experiment.name for experiment in found}

    def experiment_name(self, experiment_id: str) -> str:
        return self._call(partial(self.client.get_experiment, experiment_id)).name

    def add_runs_view(self, experiment_id: str) -> None:
        """For an experiment that we did not create. A view that is there stays, since its users can change it."""
        if VIEW_TAG not in self._call(partial(self.client.get_experiment, experiment_id)).tags:
            self._call(partial(self.client.set_experiment_tag, experiment_id, VIEW_TAG, saved_view()))

    def _chosen_name(self, name: str | None) -> str:
        default = _DATABRICKS_EXPERIMENT if location.is_databricks(self.uri) else _DEFAULT_EXPERIMENT
        return name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or default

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
        for some_experiments in batches(experiments, PAGE):
            for run in islice(self._all_pages(partial(search, some_experiments)), limit or None):
                by_id[run.info.run_id] = run
        oldest_first = sorted(by_id.values(), key=lambda run: run.info.start_time or 0)
        return oldest_first[-limit:] if limit else oldest_first

    # Changing runs.

    def create_run(self, experiment: str, name: str, started: float, tags: Mapping[str, str]) -> Run:
        # Without a name MLflow would draw one from Python's global generator.
        name = keys.safe_value(name, keys.KEY_LENGTH) or "run"
        safe_tags = {keys.safe_key(key): keys.safe_value(value) for key, value in tags.items() if key != keys.RUN_NAME}
        return self._call(partial(self.client.create_run, experiment, int(started * 1000), safe_tags, name))

    def end_run(self, run_id: str, status: str, ended: float | None = None) -> None:
        milliseconds = int(ended * 1000) if ended else None
        self._call(partial(self.client.set_terminated, run_id, status, milliseconds))

    def log(
        self,
        run_id: str,
        *,
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        points: Iterable[Point] = (),
    ) -> None:
        """Takes any key and value. Tags go last, so one that is there vouches for the rest."""
        for some_points in batches(list(points), self.metrics_batch):
            self._log_batch(run_id, "metrics", some_points)
        for pairs in batches(list((params or {}).items()), _PAIRS_BATCH):
            self._log_batch(run_id, "params", pairs)
        for pairs in batches(list((tags or {}).items()), _PAIRS_BATCH):
            self._log_batch(run_id, "tags", pairs)

    def delete_run(self, run_id: str) -> None:
        self._unless_missing(self.client.delete_run, run_id)

    def delete_tag(self, run_id: str, key: str) -> None:
        self._unless_missing(self.client.delete_tag, run_id, key)

    def log_file(self, run_id: str, path: Path, folder: str = "") -> None:
        self._call(partial(self.client.log_artifact, run_id, str(path), folder or None), size=path.stat().st_size)

    def log_text(self, run_id: str, text: str, artifact: str) -> None:
        text = encodable(text)
        self._call(partial(self.client.log_text, run_id, text, artifact), size=len(text))

    def list_files(self, run_id: str, folder: str) -> list[FileInfo]:
        return self._call(lambda: run_artifacts(self.client, run_id).list_artifacts(folder), requests=2)

    def fetch_file(self, run_id: str, artifact: str, landing: Path, size: int = 0) -> Path:
        """Returns the place within `landing` that MLflow chose."""

        def download() -> str:
            return run_artifacts(self.client, run_id).download_artifacts(artifact, str(landing))

        return Path(self._call(download, requests=3, size=size))

    def read_file(self, run_id: str, artifact: str) -> bytes:
        """For a small one."""
        with tempfile.TemporaryDirectory() as landing:
            return self.fetch_file(run_id, artifact, Path(landing)).read_bytes()

    def _log_batch(self, run_id: str, kind: BatchKind, rows: Sequence[tuple[Any, ...]]) -> None:
        """Each row begins with its key. A server tells its limits only by refusing, so they are learnt from that."""
        while True:
            batch = {kind: [self._entity(kind, *row) for row in rows]}
            try:
                self._call(partial(self.client.log_batch, run_id, synchronous=True, **batch), metrics=len(rows))
                return
            except StoreError as error:
                if not self._lower_param_length(error) and not self._rename_clashes(error, run_id, kind, batch[kind]):
                    raise

    def _entity(self, kind: BatchKind, key: str, *values: Any) -> Any:
        from mlflow.entities import Metric, Param, RunTag

        return {"metrics": Metric, "params": Param, "tags": RunTag}[kind](*self._fitted(kind, key, *values))

    def _fitted(self, kind: BatchKind, key: str, *values: Any) -> tuple[Any, ...]:
        key = keys.safe_key(key)
        if key in self._renamed:
            key = keys.likeness_of(key)
        if kind == "params":
            return key, keys.safe_value(values[0], self._param_length)
        if kind == "tags":
            return key, keys.safe_value(values[0])
        return key, *values

    def _lower_param_length(self, error: StoreError) -> bool:
        """Before 2.8, MLflow takes 500 characters."""
        limit = _PARAM_LIMIT.search(error.mlflow_text)
        if not limit or int(limit[1]) >= self._param_length:
            return False
        self._param_length = int(limit[1])
        return True

    def _rename_clashes(self, error: StoreError, run_id: str, kind: BatchKind, entities: Sequence[Any]) -> bool:
        """For a file store, also behind a server, which answers only that it has failed."""
        if error.slug != "store-failed" and "500 error" not in error.mlflow_text:
            return False
        run = self.run(run_id)
        present = getattr(run.data, kind).keys() if run else set()
        clashes = keys.clashing({entity.key for entity in entities}, present) - self._renamed
        self._renamed |= clashes
        return bool(clashes)

    def _unless_missing(self, call: Callable[..., T], *arguments: str) -> T | None:
        try:
            return self._call(partial(call, *arguments))
        except StoreError as error:
            if error.mlflow_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def _all_pages(self, search: Callable[..., Any]) -> Iterator[Any]:
        token = None
        while True:
            page = self._call(partial(search, page_token=token))
            yield from page
            token = page.token
            if not token or not page:
                return


def batches(items: Sequence[T], size: int) -> Iterator[list[T]]:
    for start in range(0, len(items), size):
        yield list(items[start : start + size])

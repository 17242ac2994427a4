"""An open MLflow store. It takes any key and value, and reads every page."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reprotrack.store import keys, location
from reprotrack.store.failures import StoreError
from reprotrack.store.patience import BYTES_PER_SECOND, METRICS_PER_SECOND, REQUEST_SECONDS, Patience, waiting

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

PAGE = 500
_BATCH = 1000


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int  # milliseconds. MLflow drops a repeated point only if this is equal too
    step: int


class Store:
    """`client` is a plain MlflowClient, for whatever the methods here do not cover."""

    def __init__(self, uri: str, client: MlflowClient, cwd: Path, patience: Patience | None) -> None:
        self.uri = location.public_uri(uri)
        self.client = client
        self._artifact_root = location.artifact_root(uri, cwd)
        self._patience = patience

    def request(self, *, requests: int = 1, metrics: int = 0, size: int = 0) -> AbstractContextManager[None]:
        """Goes around each call to `client` that somebody may be waiting for."""
        expected = requests * REQUEST_SECONDS + metrics / METRICS_PER_SECOND + size / BYTES_PER_SECOND
        return waiting(self._patience, self.uri, expected)

    def find_experiment(self, name: str | None = None) -> str | None:
        """The id of the named experiment, by default of the one that the environment chooses."""
        if not name and not _experiment_name() and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            found = self._or_none(self.client.get_experiment, number)
            if found is None:
                raise StoreError(
                    f"{self.uri} has no experiment with the id {number}",
                    "Correct or unset MLFLOW_EXPERIMENT_ID.",
                    "unknown-experiment",
                )
        else:
            found = self._or_none(
                self.client.get_experiment_by_name, name or _experiment_name() or location.DEFAULT_EXPERIMENT
            )
        if found is not None and found.lifecycle_stage != "active":
            raise StoreError(
                f'the experiment "{found.name}" in {self.uri} was deleted',
                f"Run `mlflow experiments restore -x {found.experiment_id}`, or set MLFLOW_EXPERIMENT_NAME.",
                "deleted-experiment",
            )
        return found.experiment_id if found is not None else None

    def experiment(self, name: str | None = None) -> str:
        """Like `find_experiment`, but creates it where it is missing."""
        from mlflow.exceptions import MlflowException

        if found := self.find_experiment(name):
            return found
        root = self._artifact_root.absolute().as_uri() if self._artifact_root else None
        try:
            with self.request():
                return self.client.create_experiment(
                    name or _experiment_name() or location.DEFAULT_EXPERIMENT,
                    artifact_location=root,
                    tags={"mlflow.experimentKind": "custom_model_development"},
                )
        except MlflowException:
            if found := self.find_experiment(name):  # another run was faster
                return found
            raise

    def experiments(self) -> dict[str, str]:
        """Names by id."""
        pages = self._pages(lambda token: self.client.search_experiments(max_results=PAGE, page_token=token))
        return {found.experiment_id: found.name for found in pages}

    def landing_experiment(self) -> str:
        """The chosen experiment, or else the one with the newest run."""
        found = self.find_experiment()
        if found is None:
            found = next((run.info.experiment_id for run in self.runs(limit=1)), "0")
        return found

    def run(self, run_id: str) -> Run | None:
        return self._or_none(self.client.get_run, run_id)

    def runs(
        self, filter: str = "", experiments: Sequence[str] | None = None, *, limit: int | None = None
    ) -> list[Run]:
        """Every run that matches, or the newest `limit` of them, oldest first. By default from all experiments."""
        ids = list(self.experiments() if experiments is None else experiments)
        # A page token is an offset. Going from old to new, runs that start meanwhile cannot shift the pages.
        order = [f"attributes.start_time {'DESC' if limit else 'ASC'}"]
        size = min(limit or PAGE, PAGE)
        found: dict[str, Run] = {}
        for at in range(0, len(ids), PAGE):

            def page(token: str | None, some: list[str] = ids[at : at + PAGE]) -> Any:
                return self.client.search_runs(some, filter, max_results=size, order_by=order, page_token=token)

            for number, run in enumerate(self._pages(page), 1):
                found[run.info.run_id] = run
                if number == limit:
                    break
        ordered = sorted(found.values(), key=lambda run: run.info.start_time or 0)
        return ordered[-limit:] if limit else ordered

    def create_run(self, experiment: str, name: str, started: float, tags: Mapping[str, str]) -> Run:
        # Without a name MLflow would draw one from Python's global generator.
        name = keys.safe_value(name, keys.KEY_LENGTH) or "run"
        safe = {keys.safe_key(key): keys.safe_value(value) for key, value in tags.items() if key != "mlflow.runName"}
        with self.request():
            return self.client.create_run(experiment, int(started * 1000), safe, name)

    def end_run(self, run_id: str, status: str, ended: float | None = None) -> None:
        with self.request():
            self.client.set_terminated(run_id, status, int(ended * 1000) if ended else None)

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

        metrics = [Metric(keys.safe_key(key), value, moment, step) for key, value, moment, step in points]
        pairs = [Param(keys.safe_key(k), keys.safe_value(v, keys.PARAM_LENGTH)) for k, v in (params or {}).items()]
        labels = [RunTag(keys.safe_key(k), keys.safe_value(v)) for k, v in (tags or {}).items()]
        for kind, items, size in (("metrics", metrics, _BATCH), ("params", pairs, 100), ("tags", labels, 100)):
            for at in range(0, len(items), size):
                batch: list[Any] = items[at : at + size]
                with self.request(metrics=len(batch)):
                    self.client.log_batch(run_id, **{kind: batch}, synchronous=True)

    def delete_run(self, run_id: str) -> None:
        self._or_none(self.client.delete_run, run_id)

    def delete_tag(self, run_id: str, key: str) -> None:
        self._or_none(self.client.delete_tag, run_id, key)

    def log_file(self, run_id: str, path: Path, folder: str = "") -> None:
        with self.request(size=path.stat().st_size):
            self.client.log_artifact(run_id, str(path), folder or None)

    def log_text(self, run_id: str, text: str, artifact: str) -> None:
        with self.request(size=len(text)):
            self.client.log_text(run_id, text.encode(errors="backslashreplace").decode(), artifact)

    def _or_none(self, call: Callable[..., Any], *arguments: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            with self.request():
                return call(*arguments)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def _pages(self, fetch: Callable[[str | None], Any]) -> Iterator[Any]:
        token = None
        while True:
            with self.request():
                page = fetch(token)
            yield from page
            token = page.token
            if not token or not page:
                return


def _experiment_name() -> str | None:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or None

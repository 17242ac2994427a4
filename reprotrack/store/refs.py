"""Turns a REF into a record: a run folder, a name, or an id or its prefix, on this machine or in MLflow."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.results.run_summary import RunSummary
from reprotrack.schema.record import Record, open_record
from reprotrack.schema.run import RUN_FILE, RunInfo, home, read_run
from reprotrack.schema.trace_format import trace_keys
from reprotrack.store import keys, location
from reprotrack.store.download import download
from reprotrack.store.local import local_runs
from reprotrack.store.location import Folder
from reprotrack.store.patience import Patience, within_patience
from reprotrack.store.search import recorded_runs, summarize
from reprotrack.store.tracking import Store, StoreError, connect, exists

SHORTEST_PREFIX = 4  # anything shorter is more likely a mistyped name

Tell = Callable[[str], None]
_MOST_MATCHES = 20  # a nightly job has thousands of runs of one name, and only the newest counts
_HEX = re.compile("[0-9a-fA-F]{1,32}")


def resolve(
    ref: str | os.PathLike[str],
    *,
    tell: Tell | None = None,
    cwd: Folder = None,
    uri: str | None = None,
    before: RunInfo | None = None,
    ask_store: bool = True,
    patience: Patience | None = None,
) -> Record:
    """`tell` gets a line when the name fits several runs, or when the store could not be asked.

    With `before`, the REF is that run's baseline: never the run itself, and by name no run that started later.
    """
    text = os.fspath(ref)
    path = Path(cwd or "", os.path.expanduser(text))
    if not text.strip():
        raise ReprotrackError("the run is empty text. Give a run folder, name or id.", "unknown-run")
    if os.path.basename(text) == RUN_FILE and os.path.isfile(path):
        path = path.parent
    if not isinstance(ref, str) or os.path.lexists(path / RUN_FILE) or (os.path.isdir(path) and trace_keys(path)):
        record = open_record(path)
        if before is None or record.info.id != before.id:
            return record
        if path.name != text:  # a bare word can also be the name of an earlier run
            raise ReprotrackError(f"{text} is the run itself. Give an earlier run as its baseline.", "unknown-run")

    tell = tell or (lambda line: None)
    local = [run for run in local_runs(cwd) if before is None or run.id != before.id]
    matches = _matches(text, local, before)
    is_shared = bool(location.chosen_uri()) or uri not in (None, location.tracking_uri(cwd))
    uri = uri or location.tracking_uri(cwd)
    # Whatever reached the embedded store from here is known here, so only a chosen store can hold a newer match.
    is_settled = bool(matches) and matches[-1].folder is not None
    is_settled = is_settled and (not is_shared or text in (matches[-1].id, matches[-1].run_id))
    names = [run.name for run in local]
    if ask_store and not is_settled and exists(uri):

        def ask(patience: Patience | None) -> list[RunSummary]:
            with connect(uri, cwd=cwd, patience=patience) as store:
                found = _merge(matches, _stored_matches(store, text, before, own_experiment_only=bool(matches)))
                if not found:
                    names.extend(run.name for run in recorded_runs(store, limit=500))
                return _matches(text, found, before) or found

        try:
            can_do_without = patience is None and any(run.folder for run in matches)
            matches = within_patience(ask, uri) if can_do_without else ask(patience)
        except ReprotrackError as error:
            if not any(run.folder for run in matches):
                if isinstance(error, StoreError):
                    problem = f'no run named "{text}" is on this machine, and {error.message}'
                    raise ReprotrackError(f"{problem} {_suggestion(text, names)}".strip(), error.slug) from None
                raise
            tell(f'"{text}" was looked up on this machine alone: {error}')
    matches = [run for run in matches if run.folder or run.run_id]
    if not matches:
        raise _unknown(text, path, names, uri if ask_store and exists(uri) else None, cwd)
    return open_run(_choose(text, matches, tell), cwd=cwd, uri=uri, patience=patience)


def open_run(
    run: RunSummary, *, cwd: Folder = None, uri: str | None = None, patience: Patience | None = None
) -> Record:
    """Opens the run's folder where it is on this machine, and downloads it otherwise."""
    if run.folder is not None:
        return open_record(run.folder)
    with swallowing(ReprotrackError, ValueError):
        # The original is better than a copy: it has the data files.
        original = Path(run.tags.get(keys.FOLDER, ""))
        if original.is_absolute() and read_run(original).id == run.id:
            return open_record(original)
    with connect(uri, cwd=cwd, patience=patience) as store:
        return download(store, run, cwd)


def list_runs(*, tell: Tell | None = None, ask_store: bool = True, limit: int | None = None) -> list[RunSummary]:
    """The runs on this machine and in the store in use, or the newest `limit` of them, oldest first."""
    runs, uri = local_runs(), location.tracking_uri()
    if ask_store and exists(uri):
        try:
            with connect(uri) as store:
                runs = _merge(runs, recorded_runs(store, limit=limit))
        except StoreError as error:
            if tell:
                tell(f"only the runs on this machine are listed: {error}")
    runs = [run for run in runs if run.folder or run.run_id]
    return runs[-limit:] if limit else runs


def _is_named(run: RunSummary, text: str) -> bool:
    return text in (run.name, run.tags.get("mlflow.runName"))


def _matches(text: str, runs: list[RunSummary], before: RunInfo | None) -> list[RunSummary]:
    named = [run for run in runs if _is_named(run, text) and (before is None or run.started <= before.started)]
    if named or not _HEX.fullmatch(text):
        return named
    return [run for run in runs if run.id.startswith(text.lower()) or (run.run_id or "").startswith(text.lower())]


def _stored_matches(store: Store, text: str, before: RunInfo | None, *, own_experiment_only: bool) -> list[RunSummary]:
    own = None
    with swallowing(StoreError):
        own = store.find_experiment()

    def search(clauses: Iterable[str], experiments: list[str]) -> list[RunSummary]:
        runs = [summarize(run) for clause in clauses for run in store.runs(clause, experiments, limit=_MOST_MATCHES)]
        others = [run for run in runs if run.id and (before is None or run.id != before.id)]
        return _matches(text, _merge([], others), before)

    by_name = [keys.equals(field, keys.safe_value(text)) for field in (keys.tag(keys.NAME), "attributes.run_name")]
    if before:
        by_name = [f"{clause} AND attributes.start_time <= {int(before.started * 1000)}" for clause in by_name]
    if own and (found := search(by_name, [own])):
        return found
    if own_experiment_only and not _HEX.fullmatch(text):
        return []
    everywhere = list(store.experiments())
    found = [] if own_experiment_only else search(by_name, everywhere)
    if found or not _HEX.fullmatch(text):
        return found
    found = search([f"{field} LIKE '{text.lower()}%'" for field in ("run_id", keys.tag(keys.ID))], everywhere)
    if not found and len(text) == 32 and (run := store.run(text.lower())) and not summarize(run).id:
        raise ReprotrackError(
            f"the MLflow run {text} has no record. Record the script with `reprotrack run`.", "no-record"
        )
    return found


def _merge(local: list[RunSummary], stored: list[RunSummary]) -> list[RunSummary]:
    merged = {run.id or run.folder: run for run in local}
    for run in stored:
        here = merged.get(run.id)
        merged[run.id] = replace(run, folder=here.folder, status=here.status) if here and here.folder else run
    return sorted(merged.values(), key=lambda run: run.started)


def _choose(text: str, matches: list[RunSummary], tell: Tell) -> RunSummary:
    newest = matches[-1]
    if _is_named(newest, text):
        if len(matches) > 1:
            count = f"{len(matches)}{' or more' * (len(matches) >= _MOST_MATCHES - 1)}"
            tell(f'{count} runs are named "{text}"; using the newest, {_label(newest)}. [several-runs]')
        return newest
    if len(matches) > 1:
        listed = ", ".join(f'"{run.name}" {_label(run, text)}' for run in matches[:-6:-1])
        more = " and more" if len(matches) > 5 else ""
        raise ReprotrackError(
            f'"{text}" is ambiguous: it starts the ids of {listed}{more}. Give more of the id.', "ambiguous-run"
        )
    if len(text) < SHORTEST_PREFIX:
        raise ReprotrackError(
            f'no run named "{text}". To mean "{newest.name}" {_label(newest, text)}, '
            f"give at least {SHORTEST_PREFIX} digits of its id.",
            "unknown-run",
        )
    return newest


def _label(run: RunSummary, prefix: str = "") -> str:
    shown = run.ref if run.ref.startswith(prefix.lower()) else run.id
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(run.started, 0), 1e11)))
    return f"{shown[: max(8, len(prefix) + 4)]} ({when})"


def _suggestion(text: str, names: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in names if name != text}
    close = get_close_matches(text.lower(), by_lower_case, 1)
    return f'Did you mean "{by_lower_case[close[0]]}"?' if close else ""


def _unknown(text: str, path: Path, names: list[str], uri: str | None, cwd: Folder) -> ReprotrackError:
    if os.path.exists(path) and not os.path.lexists(path / RUN_FILE):
        return ReprotrackError(
            f"{text} is not a run folder: it has no {RUN_FILE}. `reprotrack list` shows the recorded runs.",
            "not-a-run",
        )
    advice = _suggestion(text, names) or "`reprotrack list` shows the recorded runs."
    places = f"{home(cwd)}" + (f" or {location.public_uri(uri)}" if uri else "")
    return ReprotrackError(f'no run named "{text}" in {places}. {advice}', "unknown-run")

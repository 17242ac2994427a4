"""Links that go straight to a view of the MLflow UI."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from reprotrack.errors import swallowing
from reprotrack.schema.run import home
from reprotrack.store import location
from reprotrack.store.receipt import read_receipt

DEFAULT_PORT = 5000
PORT_FILE = "ui-port"  # under `home()`, while `reprotrack ui` runs

# Without it a fresh browser opens an experiment on a page for language-model traces, with no runs in sight.
_MODE = "workflowType=machine_learning"


@dataclass(frozen=True)
class Links:
    base: str  # empty gives links within the UI, for descriptions
    needs_ui: bool = False  # they work only once `reprotrack ui` is started

    def runs(self, experiment: str, filter: str | None = None, *, charts: bool = False) -> str:
        query = _MODE + (f"&searchFilter={_escape(filter)}" if filter else "")
        return self._link(f"experiments/{_escape(experiment)}/runs?{query}" + "&compareRunsMode=CHART" * charts)

    def run(self, experiment: str, run_id: str) -> str:
        return self._link(f"experiments/{_escape(experiment)}/runs/{_escape(run_id)}?{_MODE}")

    def artifact(self, experiment: str, run_id: str, path: str) -> str:
        return self._link(f"experiments/{_escape(experiment)}/runs/{_escape(run_id)}/artifacts/{quote(path)}?{_MODE}")

    def compare(self, experiments: Sequence[str], run_ids: Sequence[str]) -> str:
        runs, within = (
            _escape(json.dumps(list(dict.fromkeys(ids)), separators=(",", ":"))) for ids in (run_ids, experiments)
        )
        return self._link(f"compare-runs?runs={runs}&experiments={within}&{_MODE}")

    def charts(self, experiment: str, run_ids: Sequence[str]) -> str:
        listed = ", ".join(f"'{run_id}'" for run_id in run_ids)
        return self.runs(experiment, f"attributes.run_id IN ({listed})", charts=True)

    def _link(self, view: str) -> str:
        return f"{self.base}/#/{view}" if self.base else f"#/{view}"


def links_for(uri: str | None = None, cwd: location.Folder = None) -> Links:
    """For a store, by default the one in use."""
    uri = uri or location.tracking_uri(cwd)
    if location.is_server(uri):
        return Links(location.public_uri(uri))
    with swallowing(OSError, ValueError):
        return Links(f"http://127.0.0.1:{int((home(cwd) / PORT_FILE).read_text())}")
    return Links(f"http://127.0.0.1:{DEFAULT_PORT}", needs_ui=True)


def views(candidate: Path, baseline: Path | None = None, cwd: location.Folder = None) -> dict[str, str]:
    """Links by name ("run", "report", "compare", "charts") for run folders; none if they were never uploaded.

    Reads only the folders, so it costs nothing and works while the server is down.
    """
    receipt = read_receipt(candidate)
    if receipt is None or not receipt.run_id:
        return {}
    links = links_for(receipt.uri, cwd)
    found = {"run": links.run(receipt.experiment_id, receipt.run_id)}
    if receipt.report:
        found["report"] = links.artifact(receipt.experiment_id, receipt.run_id, receipt.report)
    other = read_receipt(baseline) if baseline else None
    if other and other.run_id and other.uri == receipt.uri:
        run_ids = [other.run_id, receipt.run_id]
        found["compare"] = links.compare([other.experiment_id, receipt.experiment_id], run_ids)
        if other.experiment_id == receipt.experiment_id:
            found["charts"] = links.charts(receipt.experiment_id, run_ids)
    return found


def link_lines(candidate: Path, baseline: Path | None = None, cwd: location.Folder = None) -> list[str]:
    """The most telling links, as lines for the terminal."""
    found, receipt = views(candidate, baseline, cwd), read_receipt(candidate)
    shown: list[str] = [name for name in found if name in ("report", "compare")] or list(found)
    lines = [f"{'MLflow' if name == 'run' else name.title():<9} {found[name]}" for name in shown]
    if lines and receipt and links_for(receipt.uri, cwd).needs_ui:
        lines.append(f"{'':<9} (`reprotrack ui` serves {'these links' if len(lines) > 1 else 'this link'})")
    return lines


def _escape(text: str) -> str:
    return quote(text, safe="")

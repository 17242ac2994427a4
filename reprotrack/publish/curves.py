"""Logs a record's series to its run, and goes on from where an earlier upload stopped."""

from __future__ import annotations

import json
from itertools import islice

from reprotrack.publish.series import Deltas, Outputs
from reprotrack.publish.target import Target
from reprotrack.schema.record import Record
from reprotrack.store import keys

_PROCESSES = 4  # a command that trains several times gets series for the first few
_CHECKPOINT = 5000  # points between two notes of the progress


class Curves:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._series: dict[str, Outputs | Deltas] = {}
        try:
            self._logged = {key: int(step) for key, step in json.loads(target.tags[keys.PROGRESS]).items()}
        except (KeyError, ValueError, TypeError, AttributeError):
            self._logged = {}

    def log(self, record: Record, baseline: Record | None, *, final: bool, also: str | None = None) -> None:
        """Covers rank 0, and the trace `also`. A metric cannot be withdrawn, so a run's deltas have one baseline."""
        target = self._target
        if baseline and target.tags.get(keys.CHARTED, baseline.info.id) == baseline.info.id:
            target.set_tags({keys.CHARTED: baseline.info.id})
        else:
            baseline = None
        main = [key for key, trace in record.traces.items() if trace.rank == 0][:_PROCESSES]
        for key in dict.fromkeys([*main, *([also] if also in record.traces and also else [])]):
            if key in main and f"outputs {key}" not in self._series:
                self._series[f"outputs {key}"] = Outputs(record, key, keys.PREFIX * (not target.own) + keys.LOSS)
            if baseline and key in baseline.traces and f"deltas {key}" not in self._series:
                self._series[f"deltas {key}"] = Deltas(baseline, record, key)
        for name, series in self._series.items():
            # The last step logged may lack some of its points. Those that are sent twice are dropped by MLflow.
            points = (point for point in series.points(final) if point.step >= self._logged.get(name, 0))
            while batch := list(islice(points, _CHECKPOINT)):
                target.store.log(target.run_id, points=batch)
                self._logged[name] = batch[-1].step + (len(batch) < _CHECKPOINT)
                if len(batch) == _CHECKPOINT:
                    self._note_progress()
        self._note_progress()

    def _note_progress(self) -> None:
        if self._logged:
            self._target.set_tags({keys.PROGRESS: json.dumps(self._logged)})

"""Brings an MLflow run up to date with a run folder. Any step can be repeated without adding anything twice."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.table import environment_hash, key_facts
from reprotrack.publish.artifacts import Artifacts
from reprotrack.publish.comparisons import store_comparison
from reprotrack.publish.curves import Curves
from reprotrack.publish.target import Target
from reprotrack.results.comparison import Comparison
from reprotrack.schema.facts import Fact, facts_path, read_facts
from reprotrack.schema.record import Record
from reprotrack.schema.run import RunInfo
from reprotrack.schema.trace import Trace
from reprotrack.schema.trace_format import trace_keys
from reprotrack.store import keys


def fact_params(facts: Iterable[Fact]) -> dict[str, str]:
    def text(fact: Fact) -> str:
        value = f"unknown: {fact.unknown}" if fact.value is None else fact.value
        return value + "".join(f"; {later} from step {step}" for step, later in fact.changes)

    return {fact.id: text(fact) for fact in key_facts(list(facts))}


def last_change(folder: Path) -> float:
    """When the recorder last wrote."""
    return max(path.lstat().st_mtime for path in (folder / "run.json", *folder.glob("trace-*")))


class Mirror:
    def __init__(self, target: Target, info: RunInfo, *, new: bool = False) -> None:
        self.target = target
        self._live = Record(target.folder, info, {}, {})
        self._curves = Curves(target)
        self._artifacts = Artifacts(target, new=new)
        self._has_config = False

    def follow(self, baseline: Record | None, *, files: bool = True) -> None:
        """Sends what a run that is still training has written so far."""
        if not self.target.is_current:
            return
        self._refresh()
        if not self._has_config:
            with swallowing(ReprotrackError):  # not written yet
                facts = read_facts(facts_path(self.target.folder, "0")).values()
                # A param cannot change, and the other facts still can.
                self.target.add_params(fact_params(fact for fact in facts if fact.id.startswith("config.")))
                self._has_config = True
        self._curves.log(self._live, baseline, final=False)
        if files:
            self._artifacts.send_settled()

    def complete(
        self, record: Record, baseline: Record | None, comparison: Comparison | None, *, data: bool = False
    ) -> None:
        target = self.target
        revision = self._artifacts.send_all(record, data=data)
        if target.is_current:
            self._refresh()
            first = comparison.first_divergence if comparison else None
            self._curves.log(self._live, baseline, final=True, also=first.trace if first else None)
            self._describe(record)
            if comparison:
                store_comparison(target, comparison)
            target.set_tags({keys.UPLOADED: revision})
        target.end(record.info, record.info.ended or last_change(record.folder))
        target.note(uploaded=revision)

    def _refresh(self) -> None:
        live = self._live
        for key in trace_keys(live.folder):
            if key in live.traces:
                live.traces[key].refresh()
            else:
                live.traces[key] = Trace(live.folder, key, live.info.id)

    def _describe(self, record: Record) -> None:
        incomplete, facts = record.incomplete, fact_params(record.facts.values())
        hashes = {keys.ENVIRONMENT_HASH_PARAM: environment_hash(record.facts)}
        if not incomplete:
            hashes[keys.HASH_PARAM] = record.hash
        self.target.add_params({**hashes, **facts})
        tags: dict[str, str | None] = {} if self.target.own else {keys.FACT + k: v for k, v in facts.items()}
        tags |= {
            keys.STATUS: record.info.status,
            keys.STEPS: str(record.steps),
            keys.ENVIRONMENT_HASH: hashes[keys.ENVIRONMENT_HASH_PARAM],
            keys.HASH: hashes.get(keys.HASH_PARAM),
            keys.INCOMPLETE: incomplete,
        }
        if self.target.own and (commit := record.facts.get("git.commit")) and commit.value:
            tags["mlflow.source.git.commit"] = commit.value
        self.target.set_tags(tags)

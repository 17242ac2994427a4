"""Opens a run folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from reprotrack.errors import DamagedRecord, ReprotrackError
from reprotrack.schema import limits
from reprotrack.schema.facts import Fact, facts_path
from reprotrack.schema.files import read_kept_file
from reprotrack.schema.run import RUN_FILE, Note, RunInfo
from reprotrack.schema.trace import Trace
from reprotrack.schema.trace_format import trace_keys, trace_path
from reprotrack.schema.unseal import read_facts, read_run, was_abandoned


@dataclass(frozen=True, eq=False)
class Record:
    """An opened run folder. It may be incomplete, but all that it holds is as it was written."""

    folder: Path
    info: RunInfo
    facts: dict[str, Fact]  # another process's fact that disagrees with the first one's has the id "ID@KEY"
    traces: dict[str, Trace]  # by key, in order of process and rank

    @property
    def notes(self) -> tuple[Note, ...]:
        notes = list(self.info.notes)
        for trace in self.traces.values():
            notes += trace.notes
        return tuple(dict.fromkeys(notes))

    @property
    def steps(self) -> int:
        """Steps with any digest, an unfinished last one included."""
        return max((len(trace.steps) for trace in self.traces.values()), default=0)

    @property
    def incomplete(self) -> str | None:
        """Why this record cannot vouch for a whole run, or None if it can."""
        info = self.info
        if info.status == "running":
            return "it is still running"
        if info.status == "failed":
            failure = info.error or f"exit code {info.exit_code}"
            return f"it failed ({failure})"
        if info.status != "finished":
            return f"it was {info.status}"
        for note in self.notes:
            if note.gap:
                return note.text
        for trace in self.traces.values():
            if not trace.ended:
                return f"{trace.path.name} stops before the end of the run"
        if not any(site.judged for trace in self.traces.values() for site in trace.sites):
            return "it recorded no tensor"
        return None

    @property
    def hash(self) -> str:
        """Equal for two complete records exactly when they hold the same judged digests in the same order."""
        hashes = " ".join(f"{key}:{trace.hash}" for key, trace in self.traces.items())
        return xxh3_64_hexdigest(hashes.encode())

    def kept_file(self, fact: Fact) -> bytes | None:
        """The copy of the file behind a fact, if one was kept and is here."""
        name = fact.detail.get("kept")
        return read_kept_file(self.folder, name) if name else None


def read_info(folder: Path) -> RunInfo:
    """run.json, with "running" corrected to "killed" where the process is gone."""
    info = read_run(folder)
    if was_abandoned(info):
        info = read_run(folder)  # it may have ended properly since the first read
        if info.status == "running":
            return replace(info, status="killed")
    return info


def _merged_facts(folder: Path, keys: list[str]) -> dict[str, Fact]:
    merged: dict[str, Fact] = {}
    for key in dict.fromkeys(["0", *keys]):
        path = facts_path(folder, key)
        if not os.path.lexists(path):
            continue
        for fact in read_facts(path).values():
            first = merged.setdefault(fact.id, fact)
            if (first.value, first.changes) != (fact.value, fact.changes):
                merged[f"{fact.id}@{key}"] = replace(fact, id=f"{fact.id}@{key}")
    return merged


def open_record(folder: str | os.PathLike[str]) -> Record:
    """Verifies every checksum, so whatever opens is what was written."""
    path = Path(os.path.realpath(folder))
    if not os.path.lexists(path / RUN_FILE) and not trace_keys(path):
        raise ReprotrackError(
            f"{folder} is not a run folder: it has no {RUN_FILE}. `reprotrack list` shows the recorded runs.",
            "not-a-run",
        )
    info = read_info(path)
    keys = trace_keys(path)
    if len(keys) > limits.TRACES:
        raise DamagedRecord(path, f"it has {len(keys):,} traces and the limit is {limits.TRACES:,}")
    if missing := set(info.traces) - set(keys):
        raise DamagedRecord(path, f"{trace_path(path, min(missing)[:20]).name} is missing")
    facts = _merged_facts(path, keys)
    traces = {key: Trace(path, key, info.id) for key in keys}
    record = Record(path, info, facts, traces)
    _verify_other_files(record)
    return record


def _verify_other_files(record: Record) -> None:
    """The files that the traces and the facts refer to."""
    for key, trace in record.traces.items():
        facts_file = facts_path(record.folder, key)
        if trace.ended and not facts_file.exists():
            raise DamagedRecord(facts_file, "the file is missing")
        trace.segments.verify()
    for fact in record.facts.values():
        record.kept_file(fact)

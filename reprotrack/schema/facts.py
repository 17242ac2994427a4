"""facts.json: how a run ran."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from reprotrack.schema.sealed import write_sealed

Category = Literal["config", "environment", "code", "data", "rng"]


@dataclass(frozen=True)
class Fact:
    """Two facts with one id differ when `value` or `changes` do. `detail` only helps to show or to set them."""

    id: str
    category: Category
    value: str | None  # None where it could not be read; `unknown` then says why
    unknown: str | None = None
    changes: tuple[tuple[int, str], ...] = ()  # (step, the value from that step on)
    detail: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FactsFile:
    facts: tuple[Fact, ...]
    run: str | None = None  # the run's id; format 1 has none


def facts_path(folder: Path, key: str) -> Path:
    """Each trace's process writes its own facts. The first one's are facts.json."""
    if key == "0":
        return folder / "facts.json"
    return folder / f"facts-{key}.json"


def write_facts(path: Path, facts: Iterable[Fact], run_id: str) -> None:
    write_sealed(path, FactsFile(tuple(sorted(facts, key=lambda fact: fact.id)), run_id))

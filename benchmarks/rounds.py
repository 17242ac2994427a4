"""Measures variants in turn, round after round, so that a drifting machine affects them all alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import median


def interleave(variants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, measure in variants.items():
            results[name].append(measure())
    return results


def spread(values: Sequence[float], form: str = ".3f") -> str:
    return f"{median(values):{form}} [{min(values):{form}}, {max(values):{form}}]"


def ratio(values: Sequence[float], references: Sequence[float]) -> str:
    """Each value against the reference of its own round."""
    return spread([value / reference for value, reference in zip(values, references, strict=True)])


def row(label: str, text: str) -> None:
    print(f"  {label:<44}{text}", flush=True)

"""Names the source of a run's disagreement with itself, and finds the fewest remedies that end it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from reprotrack.explainer.search import Knobs, Position, Reach, Search, Tier
from reprotrack.observed.trial.entropy import SIGHTINGS
from reprotrack.results.comparison import Divergence
from reprotrack.results.explanation import Noise, Side
from reprotrack.schema.record import Record
from reprotrack.trials.recipe import Recipe
from reprotrack.trials.runner import Rerun


class Remedy(NamedTuple):
    kind: Literal["generator", "hash", "kernel"]
    source: str
    fix: str
    settings: tuple[tuple[str, str], ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


REMEDIES = {
    "seed-torch": Remedy("generator", "torch's global generator is not seeded", "call torch.manual_seed(0) first"),
    "seed-numpy": Remedy("generator", "numpy's global generator is not seeded", "call numpy.random.seed(0) first"),
    "seed-own-generators": Remedy(
        "generator",
        "a generator of its own (numpy's default_rng or RandomState, or random.Random) is made without a seed",
        "give a seed to the generator that is made",
    ),
    "seed-python": Remedy("generator", "Python's random module is not seeded", "call random.seed(0) first"),
    "fixed-entropy": Remedy(
        "generator", "the script reads the system's entropy (os.urandom, secrets, uuid)", "use a seeded generator"
    ),
    "fixed-seeds": Remedy("generator", "a seed is another one in every run", "use a constant seed"),
    "fixed-clock": Remedy("generator", "the numbers depend on the clock or the process id", "use a constant instead"),
    "PYTHONHASHSEED": Remedy(
        "hash",
        "hash randomisation changes the order of a set, or a hash(), of strings",
        "export PYTHONHASHSEED=0",
        variables=(("PYTHONHASHSEED", "0"),),
    ),
    "deterministic-algorithms": Remedy(
        "kernel",
        "a nondeterministic kernel",
        "call torch.use_deterministic_algorithms(True)",
        settings=(("backend.deterministic_algorithms", "warn only"),),
    ),
    "cudnn-benchmark-off": Remedy(
        "kernel",
        "cuDNN picks its algorithm by timing",
        "set torch.backends.cudnn.benchmark = False",
        settings=(("backend.cudnn.benchmark", "False"),),
    ),
    "CUBLAS_WORKSPACE_CONFIG": Remedy(
        "kernel",
        "cuBLAS shares a workspace among streams",
        "export CUBLAS_WORKSPACE_CONFIG=:4096:8",
        variables=(("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),),
    ),
    "one-thread": Remedy(
        "kernel",
        "threads add their results in the order they finish",
        "call torch.set_num_threads(1)",
        settings=(("threads.torch", "1"),),
    ),
}
_GPU_ONLY = ("cudnn-benchmark-off", "CUBLAS_WORKSPACE_CONFIG")


def remedied(recipe: Recipe, names: Iterable[str]) -> Recipe:
    chosen = {name: REMEDIES[name] for name in sorted(names)}
    return replace(
        recipe,
        remedies=tuple(chosen),
        settings={**recipe.settings, **{key: ((0, value),) for r in chosen.values() for key, value in r.settings}},
        variables={**recipe.variables, **{key: value for r in chosen.values() for key, value in r.variables}},
    )


@dataclass(frozen=True)
class Disagreement:
    """Between two trials that differ in their draw alone."""

    knobs: Knobs
    side: Side
    at: Divergence
    draws: tuple[int, int]
    first: Record
    second: Rerun

    def sightings(self, cwd: str) -> dict[str, str]:
        """For each seeding remedy, the first place where it would act; empty where that is not one place."""
        path, found = self.second.folder / SIGHTINGS, dict[str, str]()
        for line in os.fsdecode(path.read_bytes()).splitlines() if path.exists() else ():
            remedy, _, place = line.partition("\t")
            found.setdefault(remedy, os.path.relpath(place, cwd) if Path(place).is_relative_to(cwd) else place)
        return found

    def tiers(self, recipe: Recipe) -> list[Tier]:
        """The remedies that the evidence points to, then the others."""
        sighted, at = self.sightings(recipe.cwd), self.at
        on_gpu = "cuda" in (getattr(self.first.facts.get("observed.device"), "value", None) or "")
        unseeded = [name for name in REMEDIES if name in sighted and name.startswith("seed-")]
        kernels = [n for n, remedy in REMEDIES.items() if remedy.kind == "kernel" and (on_gpu or n not in _GPU_ONLY)]
        hashing = ["PYTHONHASHSEED"] if recipe.variables.get("PYTHONHASHSEED") in (None, "", "random") else []
        seeds = ["fixed-seeds"] * (not unseeded and bool(changed_seeds(self.first, self.second.record)))
        chance = unseeded + seeds + hashing + [name for name in ("fixed-entropy", "fixed-clock") if name in sighted]
        computed = at.phase not in ("init", "input", "watch") and False not in (at.inputs_equal, at.weights_equal)
        likely = kernels + chance if computed and (on_gpu or not chance) else chance + kernels * computed
        others = [name for name, remedy in REMEDIES.items() if remedy.kind == "generator" or name in kernels]
        return [Tier(likely), Tier([name for name in others if name not in likely], likely=False)]

    def noise(self, recipe: Recipe, remedies: Iterable[str] = ()) -> Noise:
        """Without remedies, the source is the likeliest one, and is worded so."""
        names = tuple(name for name in REMEDIES if name in remedies)
        guess = tuple(self.tiers(recipe)[0].knobs[:1])
        places = self.sightings(recipe.cwd)
        source = "; ".join(_placed(REMEDIES[name].source, places.get(name)) for name in names or guess)
        if not names:
            source = f"not proven; the likeliest source: {source}" if guess else "the source is not known"
        kind = REMEDIES[names[0]].kind if names else "unknown"
        return Noise(self.side, self.at.step, self.at.phase, self.at.label, kind, source, names)

    def fixes(self, recipe: Recipe, remedies: Iterable[str]) -> list[str]:
        places = self.sightings(recipe.cwd)
        return [_placed(remedy.fix, places.get(name)) for name, remedy in REMEDIES.items() if name in remedies]


def changed_seeds(first: Record, second: Record | None) -> list[str]:
    facts = second.facts if second else {}
    return [
        name
        for name, fact in first.facts.items()
        if name.startswith("seed.") and name != "seed.hash" and name in facts and facts[name].value != fact.value
    ]


def _placed(text: str, place: str | None) -> str:
    return f"{text} at {place}" if place else text


class _Remedies:
    """The oracle of the search for remedies."""

    def __init__(self, tiers: list[Tier], horizon: Position, pair: Callable[[Knobs], Reach]) -> None:
        self._tiers, self.horizon, self._pair = tiers, horizon, pair

    def tiers(self, found: Knobs) -> list[Tier]:
        return self._tiers

    def trial(self, knobs: Knobs, goal: Position) -> Reach:
        return self._pair(knobs)

    def doubt(self, knobs: Knobs, position: Position) -> None:
        """Each of these trials is already a pair of runs."""


def remedy_search(tiers: list[Tier], start: Position, horizon: Position, pair: Callable[[Knobs], Reach]) -> Search:
    """`pair` runs twice with some remedies, and says how far the two agree."""
    return Search(_Remedies(tiers, horizon, pair), {frozenset(): Reach(start, "diverged")})

"""The known sources of noise, and the search for the fewest remedies that make two reruns agree."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from reprotrack.explainer.noise import Disagreement, changed_seeds
from reprotrack.explainer.numbering import Numbering
from reprotrack.explainer.positions import NOWHERE, Position, Reach
from reprotrack.explainer.search import Knobs, Search, SearchLog, SearchResult, Tier
from reprotrack.explainer.timeline import Timeline
from reprotrack.observed.origins import shown_path
from reprotrack.results.explanation import Noise
from reprotrack.schema.record import Record
from reprotrack.trials.launcher import Rerun
from reprotrack.trials.recipe import Recipe
from reprotrack.trials.runner import TrialRequest, TrialRunner


@dataclass(frozen=True)
class Remedy:
    """One without settings or variables is carried out by observed/trial/entropy.py, which knows it by its name."""

    kind: Literal["generator", "hash", "kernel"]
    source: str
    fix: str
    settings: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    gpu_only: bool = False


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
        variables={"PYTHONHASHSEED": "0"},
    ),
    "deterministic-algorithms": Remedy(
        "kernel",
        "a nondeterministic kernel",
        "call torch.use_deterministic_algorithms(True)",
        settings={"backend.deterministic_algorithms": "warn only"},
    ),
    "cudnn-benchmark-off": Remedy(
        "kernel",
        "cuDNN picks its algorithm by timing",
        "set torch.backends.cudnn.benchmark = False",
        settings={"backend.cudnn.benchmark": "False"},
        gpu_only=True,
    ),
    "CUBLAS_WORKSPACE_CONFIG": Remedy(
        "kernel",
        "cuBLAS shares a workspace among streams",
        "export CUBLAS_WORKSPACE_CONFIG=:4096:8",
        variables={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
        gpu_only=True,
    ),
    "one-thread": Remedy(
        "kernel",
        "threads add their results in the order they finish",
        "call torch.set_num_threads(1)",
        settings={"threads.torch": "1"},
    ),
}


class RemedyOracle:
    """The Oracle of the search for remedies. Its knobs are remedies, and each of its trials is a pair of reruns.

    The pair has the two draws that disagreed, and reaches as far as its two reruns agree with each other.
    """

    def __init__(
        self, runner: TrialRunner, recipe: Recipe, noise: Disagreement, timeline: Timeline, horizon: Position
    ) -> None:
        """`recipe` is that of the trials that disagreed."""
        self._runner = runner
        self._recipe = recipe
        self._noise = noise
        self._timeline = timeline
        self.horizon = horizon

    def search(self) -> SearchResult:
        return Search(self, SearchLog.diverging_at(self._noise.position_in(self._timeline))).run()

    def tiers(self, found: Knobs) -> list[Tier]:
        likely = _likely_remedies(self._noise, self._recipe)
        generators = [name for name, remedy in REMEDIES.items() if remedy.kind == "generator"]
        others = [name for name in generators + _kernel_remedies(self._noise) if name not in likely]
        return [Tier(likely), Tier(others, likely=False)]

    def trial(self, knobs: Knobs, goal: Position) -> Reach:
        """Always to the horizon, since a pair that stopped sooner would have to be run again."""
        recipe = _remedied(self._recipe, knobs)
        numbering = self._timeline.numbering
        stop_after = self._timeline.stop_after(self.horizon, numbering.start_of(self._noise.first))
        request = TrialRequest("remedy", self._noise.side, recipe.remedies, stop_after)
        one_draw, other_draw = self._noise.draws
        first = self._runner.run(replace(recipe, draw=one_draw), request).record
        if first is None or numbering.end_of(first) <= self._noise.at.step:
            return NOWHERE
        second = self._runner.run(
            replace(recipe, draw=other_draw),
            request,
            describe=lambda rerun: _pair_text(numbering, first, rerun),
            until=numbering.parts_from(first),
        )
        if at := numbering.divergence(first, second.record):
            return Reach(self._timeline.locate(at, first), "diverged")
        if _agree(first, second):
            return Reach(Position.start_of(self.horizon.step + 1), "stopped")
        return NOWHERE

    def doubt(self, knobs: Knobs, position: Position) -> None:
        """A divergence within a pair is noise already, so there is nothing to rule out."""


def describe_noise(noise: Disagreement, recipe: Recipe, remedies: Collection[str] = ()) -> Noise:
    """Without remedies that worked, the source is the likeliest one, and is worded so."""

    def source_of(name: str) -> str:
        return REMEDIES[name].source + _place_text(noise, name, recipe.cwd)

    at = noise.at
    if proven := tuple(name for name in REMEDIES if name in remedies):
        sources = "; ".join(map(source_of, proven))
        return Noise(noise.side, at.step, at.phase, at.label, REMEDIES[proven[0]].kind, sources, proven)
    guess = "the source is not known"
    if likely := _likely_remedies(noise, recipe):
        guess = f"not proven; the likeliest source: {source_of(likely[0])}"
    return Noise(noise.side, at.step, at.phase, at.label, "unknown", guess)


def noise_fixes(noise: Disagreement, recipe: Recipe, remedies: Collection[str]) -> list[str]:
    return [remedy.fix + _place_text(noise, name, recipe.cwd) for name, remedy in REMEDIES.items() if name in remedies]


def _place_text(noise: Disagreement, remedy: str, cwd: str) -> str:
    """Names the first line at which the remedy would act, where that is one line."""
    first = next((sighting for sighting in noise.sightings if sighting.remedy == remedy), None)
    if first is None or not first.place:
        return ""
    return f" at {shown_path(first.place, cwd)}"


def _likely_remedies(noise: Disagreement, recipe: Recipe) -> list[str]:
    """Those that the evidence points to, the likeliest first."""
    chance = _chance_remedies(noise, recipe)
    at = noise.at
    given = at.phase in ("init", "input", "watch") or at.inputs_equal is False or at.weights_equal is False
    if given:  # no kernel is known to have computed it from equal values
        return chance
    if _on_gpu(noise):
        return _kernel_remedies(noise) + chance
    return chance + _kernel_remedies(noise)


def _chance_remedies(noise: Disagreement, recipe: Recipe) -> list[str]:
    sighted = {sighting.remedy for sighting in noise.sightings}
    names = [name for name in REMEDIES if name in sighted and name.startswith("seed-")]
    if not names and changed_seeds(noise.first, noise.second):
        names.append("fixed-seeds")
    if recipe.random_hash:
        names.append("PYTHONHASHSEED")
    return names + [name for name in ("fixed-entropy", "fixed-clock") if name in sighted]


def _kernel_remedies(noise: Disagreement) -> list[str]:
    kernels = [name for name, remedy in REMEDIES.items() if remedy.kind == "kernel"]
    return [name for name in kernels if _on_gpu(noise) or not REMEDIES[name].gpu_only]


def _on_gpu(noise: Disagreement) -> bool:
    device = noise.first.facts.get("observed.device")
    return device is not None and "cuda" in (device.value or "")


def _remedied(recipe: Recipe, names: Knobs) -> Recipe:
    recipe = replace(recipe, remedies=tuple(sorted(names)))
    for name in recipe.remedies:
        remedy = REMEDIES[name]
        timetables = {setting: ((0, value),) for setting, value in remedy.settings.items()}
        recipe = recipe.with_settings(timetables).with_variables(remedy.variables)
    return recipe


def _agree(first: Record, second: Rerun) -> bool:
    return second.record is not None and second.record.hash == first.hash


def _pair_text(numbering: Numbering, first: Record, second: Rerun) -> str:
    if at := numbering.divergence(first, second.record):
        return f"differs from its own rerun at step {at.step}"
    if _agree(first, second):
        return "matches its own rerun"
    return second.error or "recorded other sites than its own rerun"

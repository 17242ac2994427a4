"""The known sources of noise, their remedies, and which of them the evidence points to."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from reprotrack.explainer.chance import on_gpu
from reprotrack.explainer.noise import Disagreement
from reprotrack.observed.origins import shown_path
from reprotrack.results.explanation import Noise, NoiseKind, Operator
from reprotrack.schema.sites import RESULT_PHASES
from reprotrack.text import first_few
from reprotrack.trials.recipe import Recipe


@dataclass(frozen=True)
class Remedy:
    """One without settings or variables is carried out in observed/trial/, which knows it by its name.

    `fix` must say what the trial does, and no more.
    """

    kind: NoiseKind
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
        "give a seed of its own to each generator that is made",
    ),
    "seed-python": Remedy("generator", "Python's random module is not seeded", "call random.seed(0) first"),
    "seed-python-children": Remedy(
        "generator",
        "Python seeds its random module anew in a forked process",
        "call random.seed in each child process, with a seed of its own",
    ),
    "submission-order": Remedy(
        "order",
        "results are taken in their order of completion",
        "take the results in the order in which the work was submitted",
    ),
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
        settings={"backend.deterministic_algorithms": "True"},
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
    "deterministic-algorithms-warn-only": Remedy(
        "kernel",
        "a nondeterministic kernel",
        "call torch.use_deterministic_algorithms(True, warn_only=True)",
        settings={"backend.deterministic_algorithms": "warn only"},
    ),
    "one-thread": Remedy(
        "kernel",
        "threads add their results in the order they finish",
        "call torch.set_num_threads(1)",
        settings={"threads.torch": "1"},
    ),
}


def remedied(recipe: Recipe, names: Collection[str], noise: Disagreement) -> Recipe:
    """Of two remedies that set one thing, the earlier in the table holds."""
    recipe = replace(recipe, remedies=tuple(sorted(names)))
    if "fixed-seeds" in names:
        recipe = replace(recipe, constant_seeds=noise.changing_seeds)
    for name, remedy in reversed(REMEDIES.items()):
        if name in names:
            timetables = {setting: ((0, value),) for setting, value in remedy.settings.items()}
            recipe = recipe.with_settings(timetables).with_variables(remedy.variables)
    return recipe


def describe_noise(noise: Disagreement, recipe: Recipe, remedies: Collection[str] = ()) -> Noise:
    """Without remedies that worked, the source is not known."""
    at = noise.at
    proven = tuple(name for name in REMEDIES if name in remedies)
    if not proven:
        return Noise(noise.side, at.step, at.phase, at.label, "unknown", "the source is not known")
    sources = "; ".join(_source_text(noise, name, recipe.cwd) for name in proven)
    return Noise(noise.side, at.step, at.phase, at.label, REMEDIES[proven[0]].kind, sources, proven)


def guess_at_noise(noise: Disagreement, recipe: Recipe) -> Noise:
    """For noise whose remedies were not tried."""
    described = describe_noise(noise, recipe)
    if likely := likely_remedies(noise, recipe):
        guess = f"not proven; the likeliest source: {_source_text(noise, likely[0], recipe.cwd)}"
        return replace(described, source=guess)
    return described


def noise_fixes(noise: Disagreement, recipe: Recipe, remedies: Collection[str]) -> list[str]:
    return [remedy.fix + _place_text(noise, name, recipe.cwd) for name, remedy in REMEDIES.items() if name in remedies]


def _source_text(noise: Disagreement, remedy: str, cwd: str) -> str:
    return REMEDIES[remedy].source + _place_text(noise, remedy, cwd)


def _place_text(noise: Disagreement, remedy: str, cwd: str) -> str:
    """Names the lines at which the remedy acts."""
    places = [sighting.place for sighting in noise.sightings[1] if sighting.source == remedy and sighting.place]
    if remedy == "fixed-seeds":
        places = list(noise.changing_seeds)
    if not places:
        has_workers = any(sighting.source == "processes" for sighting in noise.sightings[1])
        return ", in every process" if has_workers and remedy in ("seed-torch", "seed-numpy", "seed-python") else ""
    return f" at {first_few([shown_path(place, cwd) for place in places])}"


def likely_remedies(noise: Disagreement, recipe: Recipe, operator: Operator | None = None) -> list[str]:
    """Those that the evidence points to, the likeliest first. `operator` is the first to differ between two reruns."""
    chance = _chance_remedies(noise, recipe)
    if not _may_be_computed(noise):
        return chance
    kernel_first = operator.kind == "output" if operator else on_gpu(noise.first)
    if kernel_first:
        return _kernel_remedies(noise) + chance
    return chance + _kernel_remedies(noise)


def other_remedies(noise: Disagreement, likely: Collection[str]) -> list[str]:
    """Those that could act although nothing points to them."""
    generators = [name for name, remedy in REMEDIES.items() if remedy.kind == "generator" and name != "fixed-seeds"]
    return [name for name in _kernel_remedies(noise) + generators if name not in likely]


def _may_be_computed(noise: Disagreement) -> bool:
    """Whether a kernel may have computed the first differing tensor from equal values."""
    at = noise.at
    return not (
        at.phase in ("init", "input", "watch", *RESULT_PHASES) or at.inputs_equal is False or at.weights_equal is False
    )


def _chance_remedies(noise: Disagreement, recipe: Recipe) -> list[str]:
    sighted = {sighting.source for sighting in noise.sightings[1]}
    names = [name for name in REMEDIES if name in sighted and name.startswith(("seed-", "submission-"))]
    if noise.changing_seeds:
        names.append("fixed-seeds")
    if recipe.random_hash:
        names.append("PYTHONHASHSEED")
    return names + [name for name in ("fixed-entropy", "fixed-clock") if name in sighted]


def _kernel_remedies(noise: Disagreement) -> list[str]:
    kernels = [name for name, remedy in REMEDIES.items() if remedy.kind == "kernel"]
    return [name for name in kernels if on_gpu(noise.first) or not REMEDIES[name].gpu_only]

"""How the generators were seeded. Nothing here draws from one."""

from __future__ import annotations

import sys

from reprotrack.observed.origins import caller, direct_caller, file_of, installed_name, origin
from reprotrack.observed.patching import look_up
from reprotrack.observed.watch.value_text import value_text

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from reprotrack.observed.watch.deferred import DeferredPatches

BEFORE_FIRST_STEP = -1
_UNSEEDED = "unseeded"
_MOST_ENTRIES = 32  # of one generator's history, and of the unseeded generators
_LONGEST_SEED = 200
_TYPED_SEEDS = 1 << 32  # a seed below it was chosen by somebody: torch draws its own from 53 bits or more


class SeedWatcher:
    """Python's and numpy's seeding is hooked. torch remembers its seed, so it is asked once a step instead.

    The listeners' parameters have the names of the functions' own, since a script may pass them by keyword.
    """

    def __init__(self, patches: DeferredPatches, *, from_start: bool) -> None:
        self.step = BEFORE_FIRST_STEP
        self.history: dict[str, dict[int, str]] = {}  # generator: {step: the last seed given in it}
        self.unseeded: dict[tuple[str, str, int], None] = {}  # an ordered set of (what was built, file, line)
        self._patches = patches
        self._from_start = from_start
        self._torch_seed: int | None = None
        self._torch_generator: Any = None
        patches.when_imported("random", "seeds", self._watch_python)
        patches.when_imported("numpy.random", "seeds", self._watch_numpy)
        patches.when_imported("torch", "seeds", self._watch_torch)

    def _note(self, generator: str, seed: object) -> None:
        """A seed of None means that the generator took one from the system."""
        history = self.history.setdefault(generator, {})
        if len(history) > _MOST_ENTRIES:
            return
        if hasattr(seed, "tolist"):
            seed = seed.tolist()
        history[self.step] = _UNSEEDED if seed is None else value_text(seed)[:_LONGEST_SEED]

    def _watch_python(self, random: Any) -> None:
        def on_seed(a: object = None, version: int = 2) -> None:
            self._note("python", a)

        def on_construct(_generator: object, x: object = None) -> None:
            self._on_new_generator("random.Random()", x)

        self._patches.observe(random, "seed", on_seed)
        self._patches.observe(look_up(random, "Random"), "__init__", on_construct)
        if self._from_start:
            self._note("python", None)

    def _watch_numpy(self, random: Any) -> None:
        def on_seed(seed: object = None) -> None:
            self._note("numpy", seed)

        def on_default_rng(seed: object = None) -> None:
            self._on_new_generator("numpy.random.default_rng()", seed)

        self._patches.observe(random, "seed", on_seed)
        self._patches.observe(random, "default_rng", on_default_rng)
        # np.random.seed drops the seed sequence, which shows even a call that came before we did.
        if look_up(random, "mtrand._rand._bit_generator._seed_seq") is not None:
            self._note("numpy", None)

    def _watch_torch(self, torch: Any) -> None:
        def on_system_seed(seed: int) -> None:
            self._torch_seed = seed
            self._note("torch", None)

        generator = look_up(torch, "default_generator")
        seed = generator.initial_seed()
        self._patches.observe(torch, "seed", after=on_system_seed)
        self._torch_generator = generator
        self._torch_seed = seed
        self._note("torch", seed if seed < _TYPED_SEEDS else None)

    def _on_new_generator(self, what: str, seed: object) -> None:
        """Notes the line of the user's that led to a generator without a seed."""
        if seed is not None or len(self.unseeded) >= _MOST_ENTRIES:
            return
        if origin(file_of(direct_caller())) == "python":  # such as tempfile's
            return
        frame = caller()
        if library := installed_name(file_of(frame)).partition("/")[0]:
            what = f"{what} in {library}"
        while frame is not None and origin(file_of(frame)) != "user":
            if file_of(frame).startswith("<frozen importlib"):
                return  # a library's own, made as it is imported
            frame = frame.f_back
        if frame is not None:
            self.unseeded[what, file_of(frame), frame.f_lineno] = None

    def begin_step(self, step: int) -> None:
        self.step = step
        self.read_torch()

    def read_torch(self) -> None:
        if self._torch_generator is None:
            return
        seed = self._torch_generator.initial_seed()
        if seed != self._torch_seed:
            self._torch_seed = seed
            self._note("torch", seed)

    def read_cuda(self) -> None:
        cuda = sys.modules.get("torch.cuda")
        if cuda is None or not cuda.is_initialized() or cuda.is_current_stream_capturing():
            return
        seed = cuda.default_generators[cuda.current_device()].initial_seed()
        # torch.manual_seed gives both generators the same seed, which may be a large one.
        seeded_with_cpu = seed == self._torch_seed and list(self.history["torch"].values())[-1] != _UNSEEDED
        self._note("cuda", seed if seed < _TYPED_SEEDS or seeded_with_cpu else None)

"""How the generators were seeded. Nothing here draws from one."""

from __future__ import annotations

import sys

from reprotrack.observed.origins import caller, direct_caller, file_of, installed_name, origin
from reprotrack.observed.watch.parsers import value_text

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from reprotrack.observed.watch.deferred import DeferredPatches

UNSEEDED = "unseeded"
MOST_CHANGES = 32
_TYPED_SEEDS = 1 << 32  # torch draws its own from 53 bits or more


class SeedWatcher:
    def __init__(self, patches: DeferredPatches, *, from_start: bool) -> None:
        self.step = -1  # until the first tensor
        self.seeds: dict[str, dict[int, str]] = {}  # generator: {step: the last seed given in it}
        self.unseeded: dict[tuple[str, str, int], None] = {}  # (what was built, file, line)
        self._patches = patches
        self._from_start = from_start
        self._torch_seed: int | None = None
        self._torch_generator: Any = None
        patches.when_imported("random", self._on_random)
        patches.when_imported("numpy.random", self._on_numpy)
        patches.when_imported("torch", self._on_torch)

    def _set(self, generator: str, seed: object) -> None:
        history = self.seeds.setdefault(generator, {})
        if len(history) <= MOST_CHANGES:
            plain = seed.tolist() if hasattr(seed, "tolist") else seed
            history[self.step] = UNSEEDED if seed is None else value_text(plain)[:200]

    def _on_random(self, random: Any) -> None:
        if self._from_start:
            self._set("python", None)
        self._patches.observe(random, "seed", lambda a=None, version=2: self._set("python", a))
        self._patches.observe(random.Random, "__init__", lambda _, x=None: self._built("random.Random()", x))

    def _on_numpy(self, random: Any) -> None:
        # Legacy seeding drops the seed sequence, which shows even a call that came before we did.
        if random.mtrand._rand._bit_generator._seed_seq is not None:
            self._set("numpy", None)
        self._patches.observe(random, "seed", lambda seed=None: self._set("numpy", seed))
        self._patches.observe(random, "default_rng", lambda seed=None: self._built("numpy.random.default_rng()", seed))

    def _on_torch(self, torch: Any) -> None:
        self._torch_generator = torch.default_generator
        self._torch_seed = seed = self._torch_generator.initial_seed()
        self._set("torch", seed if seed < _TYPED_SEEDS else None)
        self._patches.observe(torch, "seed", after=self._on_torch_entropy)

    def _on_torch_entropy(self, seed: int) -> None:
        self._torch_seed = seed
        self._set("torch", None)

    def _built(self, what: str, seed: object) -> None:
        if seed is not None or len(self.unseeded) >= MOST_CHANGES or origin(file_of(direct_caller())) == "python":
            return
        frame = caller()
        library = installed_name(file_of(frame)).partition("/")[0]
        while frame is not None and origin(file_of(frame)) != "user":
            if file_of(frame).startswith("<frozen importlib"):
                return  # a library's own, made as it is imported
            frame = frame.f_back
        if frame is not None:
            self.unseeded[f"{what} in {library}" if library else what, file_of(frame), frame.f_lineno] = None

    def poll(self) -> None:
        """torch remembers its seed, so torch.manual_seed needs no hook."""
        if self._torch_generator is not None and (seed := self._torch_generator.initial_seed()) != self._torch_seed:
            self._torch_seed = seed
            self._set("torch", seed)

    def read_cuda(self) -> None:
        cuda = sys.modules.get("torch.cuda")
        if cuda is not None and cuda.is_initialized() and not cuda.is_current_stream_capturing():
            seed = cuda.default_generators[cuda.current_device()].initial_seed()
            like_cpu = seed == self._torch_seed and UNSEEDED not in [*self.seeds["torch"].values()][-1:]
            self._set("cuda", seed if seed < _TYPED_SEEDS or like_cpu else None)

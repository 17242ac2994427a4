"""Digests of the global random generators' states, read without drawing from them."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from xxhash import xxh3_64_intdigest

from reprotrack.observed.torch.digester import Entries, memory
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.schema.sites import Form, Site

_TWISTER = struct.Struct("=i624I")  # a Mersenne Twister's position and words, as CPython lays them out


def _python_reader(random: Any) -> Callable[[], int]:
    def packed() -> bytes:
        *words, position = random.getstate()[1]
        return _TWISTER.pack(position, *words)

    # `getstate` builds 625 integers, which is a tenth of a tiny model's step. Where the same bytes can be found in
    # the generator object itself, they are hashed in place.
    offset = ctypes.string_at(id(random._inst), random.Random.__basicsize__).find(packed())
    if offset < 0:
        return lambda: xxh3_64_intdigest(packed())
    state = memory(id(random._inst) + offset, _TWISTER.size)
    return lambda keep_alive=random._inst: xxh3_64_intdigest(state)  # type: ignore[misc]


def _numpy_reader(random: Any) -> Callable[[], int]:
    views: dict[Any, memoryview] = {}

    def read() -> int:
        generator = random.get_bit_generator()
        if generator not in views:
            if type(generator).__name__ != "MT19937":
                return xxh3_64_intdigest(repr(generator.state).encode())
            views.clear()
            views[generator] = memory(generator.ctypes.state_address, _TWISTER.size)
        return xxh3_64_intdigest(views[generator])

    return read


def _torch_reader(torch: Any) -> Callable[[], int]:
    get_state, size = torch.default_generator.get_state, torch.default_generator.get_state().numel()

    def read() -> int:
        state = get_state()
        return xxh3_64_intdigest(memory(state.data_ptr(), size))

    return read


def _cuda_reader(generator: Any) -> Callable[[], int]:
    return lambda: xxh3_64_intdigest(generator.get_offset().to_bytes(8, "little"), generator.initial_seed())


@cache
def _recipe(name: str, path: str) -> DigestPlan:
    return DigestPlan(Site("generator", name, path), Form("state", ()), 8, 0)


class Generators:
    """Those of the modules that the user has loaded, and of the GPUs in use."""

    def __init__(self) -> None:
        self._readers: list[tuple[DigestPlan, Callable[[], int]]] = []
        self._missing = [
            ("python", "random", "_inst", _python_reader),
            ("numpy", "numpy.random", "get_bit_generator", _numpy_reader),
            ("torch", "torch", "default_generator", _torch_reader),
        ]
        self._gpus = 0

    def read(self, gpus: list[int], out: Entries, path: str = "") -> None:
        for source in self._missing:
            name, module, attribute, reader = source
            if module in sys.modules and hasattr(sys.modules[module], attribute):
                self._missing = [other for other in self._missing if other is not source]
                self._readers.append((_recipe(name, ""), reader(sys.modules[module])))
        for index in gpus[self._gpus :]:
            generator = sys.modules["torch"].cuda.default_generators[index]
            self._readers.append((_recipe(f"torch.cuda:{index}", ""), _cuda_reader(generator)))
            self._gpus += 1
        for recipe, read in self._readers:
            out += _recipe(recipe.site.name, path) if path else recipe, read(), None

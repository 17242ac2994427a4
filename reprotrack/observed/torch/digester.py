"""Digests torch tensors where they live. This is the recorder's hot path."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from reprotrack.numerics.digest import leaf_hashes
from reprotrack.observed.torch.cuda.cubins import NoKernels
from reprotrack.observed.torch.cuda.digests import Launcher, collect
from reprotrack.observed.torch.layouts import Unreadable, plain_parts
from reprotrack.observed.torch.taps import DigestPlan, Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Form

if TYPE_CHECKING:
    from torch import Tensor

# Three items for each tensor: its recipe, its digest, and its kept bytes or None. Until `settle` has seen it, a GPU
# tensor has a negative ticket in place of its digest. The list is flat because a tuple for each tensor would outlive
# young collections by the thousand, and so set off full ones, which take a tenth of a second once torch is loaded.
Entries = list[Any]

# One view of the whole address space: slicing it is several times quicker than any other way to a tensor's bytes, and
# involves neither numpy nor torch's dispatcher.
_BASE = 8
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(_BASE)).cast("B")
# A view of freed storage has its offset for an address. Anything this low is checked before it is read.
_SUSPICIOUS = 1 << 36


def memory(address: int, size: int) -> memoryview:
    return _MEMORY[address - _BASE : address - _BASE + size]


class Digester:
    """For one thread at a time, but `settle` may run in another."""

    def __init__(self, whole_limit: int = 0, tell: Callable[[Note], None] = lambda note: None) -> None:
        self.room = 0  # bytes that may still be kept
        self.seen: set[tuple[str, str]] = set()  # (device type, dtype)
        self.whole_limit = whole_limit
        self.gpus: list[int] = []  # those that tensors were on
        self._tell = tell
        self._launchers: dict[int, Launcher | None] = {}

    def use_torch(self, torch: Any) -> None:
        """Needed before `digest`, but not for buffers: a script may never load torch."""
        self._torch = torch
        self._plain_types = (torch.Tensor, torch.nn.Parameter)

    def digest(self, pairs: Iterable[tuple[Tap, Any]], keep: bool, out: Entries) -> None:
        """Appends an entry for each tensor, passing over None. GPU tensors share launches, and nothing waits."""
        plain_types, launcher, launcher_index = self._plain_types, None, -1
        for tap, tensor in pairs:
            if tensor is None:
                continue
            recipe, address = tap.last, 0
            try:
                if (
                    type(tensor) in plain_types
                    and tensor.dtype is recipe.dtype
                    and tensor.shape == recipe.shape
                    and tensor.is_contiguous()
                ):
                    address = tensor.data_ptr()
            except RuntimeError:  # nested, sparse and wrapped tensors refuse one question or another
                pass
            if address < _SUSPICIOUS and not (address and tensor.untyped_storage().data_ptr()):
                self._digest_any(tap, tensor, keep, out)
                continue
            kept = keep and recipe.keep_size <= self.room
            if tensor.is_cpu:
                if kept:
                    self.room -= recipe.keep_size
                if recipe.tiny:
                    address -= _BASE
                    data = _MEMORY[address : address + recipe.size].tobytes()
                    digest = xxh3_64_intdigest(xxh3_64_digest(data + recipe.padding), recipe.seed)
                    out += recipe, digest, data if kept else None
                else:
                    out += host_entry(recipe, memory(address, recipe.size), kept)
                continue
            if (index := tensor.get_device()) != launcher_index:
                if launcher:
                    launcher.launch()
                launcher, launcher_index = self._launchers.get(index), index
            if launcher is None:
                self._digest_any(tap, tensor, keep, out)
                continue
            if kept:
                self.room -= recipe.keep_size
            out += recipe, launcher.add(recipe, address, kept), None
        if launcher:
            launcher.launch()

    def digest_buffer(self, tap: Tap, form: Form, data: memoryview, keep: bool, out: Entries) -> None:
        recipe = tap.recipe(form, len(data) // max(1, form.numel), self.whole_limit)
        self.seen.add(("cpu", form.dtype))
        out += host_entry(recipe, data, self._take_room(recipe, keep))

    def settle(self, entries: Entries) -> bool:
        """Swaps tickets for digests as far as the GPU has got, and says whether that was all."""
        if not self.gpus:
            return True
        for at in range(0, len(entries), 3):
            if entries[at + 1] < 0:
                result = collect(entries[at], entries[at + 1])
                if result is None:
                    return False
                entries[at + 1], entries[at + 2] = result
        return True

    def synchronize(self) -> None:
        for launcher in filter(None, self._launchers.values()):
            launcher.synchronize()

    def _take_room(self, recipe: DigestPlan, keep: bool) -> bool:
        if not keep or recipe.keep_size > self.room:
            return False
        self.room -= recipe.keep_size
        return True

    def _digest_any(self, tap: Tap, tensor: Tensor, keep: bool, out: Entries) -> None:
        torch = self._torch
        # The user's function and dispatch modes must not see, count or rewrite our operations.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            try:
                for path, part in plain_parts(torch, tensor):
                    out += self._plain_entry(tap.part(path) if path else tap, part, keep)
            except Unreadable as kind:
                self._tell(Note("unreadable-tensor", f"not recorded: {kind}"))

    def _plain_entry(self, tap: Tap, tensor: Tensor, keep: bool) -> tuple[DigestPlan, int, bytes | None]:
        form = Form(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        recipe = tap.recipe(form, tensor.element_size(), self.whole_limit)
        self.seen.add((tensor.device.type, form.dtype))
        if not recipe.size:
            return host_entry(recipe, memoryview(b""), False)
        # A lazily conjugated or negated view does not hold its values. Only complex tensors, and single elements cut
        # from them, can be one and also contiguous; the latter are too rare to slow every loss down.
        if not tensor.is_complex():
            recipe.dtype = tensor.dtype
        kept = self._take_room(recipe, keep)
        if tensor.is_cuda and (launcher := self._launcher(tensor.get_device())):
            if not tensor.is_contiguous():
                return recipe, launcher.launch_strided(recipe, tensor, kept), None
            ticket = launcher.add(recipe, tensor.data_ptr(), kept)
            launcher.launch()  # now, because `tensor` may be a temporary
            return recipe, ticket, None
        if not (tensor.is_cpu and tensor.is_contiguous()):
            tensor = tensor.detach().contiguous().cpu()
        return host_entry(recipe, memory(tensor.data_ptr(), recipe.size), kept)

    def _launcher(self, index: int) -> Launcher | None:
        if index not in self._launchers:
            self.gpus.append(index)
            try:
                self._launchers[index] = Launcher(self._torch, index)
            except NoKernels as reason:
                self._launchers[index] = None
                self._tell(Note("no-kernels", f"GPU tensors are copied to the host, which is much slower: {reason}"))
        return self._launchers[index]


def host_entry(recipe: DigestPlan, data: memoryview, keep: bool) -> tuple[DigestPlan, int, bytes | None]:
    return recipe, xxh3_64_intdigest(leaf_hashes(data), recipe.seed), recipe.keep(data) if keep else None

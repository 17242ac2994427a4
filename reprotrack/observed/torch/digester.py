"""Digests torch tensors where they live. This is the recorder's hot path."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, List, Optional, Tuple, Union

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from reprotrack.backports import removeprefix
from reprotrack.errors import swallowed
from reprotrack.numerics.digest import leaf_hashes
from reprotrack.numerics.sketch import Sketcher, sketcher_of
from reprotrack.observed.patching import MissingName
from reprotrack.observed.torch.compat import DigestNames
from reprotrack.observed.torch.cuda.cubins import NoKernels
from reprotrack.observed.torch.cuda.digests import Batch, DigestLauncher, Requests
from reprotrack.observed.torch.cuda.tables import MOST_DIMENSIONS
from reprotrack.observed.torch.layouts import UnreadableDevice, UnreadableTensor, plain_parts
from reprotrack.observed.torch.taps import DigestPlan, Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Form, Site
from reprotrack.schema.sketch_block import SKETCH_BYTES

if TYPE_CHECKING:
    from torch import Tensor

# A bytearray is a tensor's sketch, and goes on with those of the next ones if they were in its batch. Bytes are the
# values of a tiny tensor, which are cheaper to sketch later, with others.
SketchSource = Union[bytearray, bytes, None]
# One tensor's plan, its digest, its kept bytes or None, and its sketch. Until `settle` has seen it, a GPU tensor has a
# negative number in place of its digest: see `Batch.launch`.
Entry = Tuple[DigestPlan, int, Optional[bytes], SketchSource]
# Entries, flattened: four items for each tensor. A tuple for each would outlive young collections by the thousand, and
# so set off full ones, which take a tenth of a second once torch is loaded.
Entries = List[Any]
# Tensors to digest, each with the tap of its site. None may stand for a tensor, as for a missing gradient.
Tapped = List[Tuple[Tap, Any]]

# One view of the whole address space: slicing it is several times quicker than any other way to a tensor's bytes, and
# involves neither numpy nor torch's dispatcher.
_BASE = 8
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(_BASE)).cast("B")
# A view of freed storage has its offset for an address. Anything this low is checked before it is read.
SUSPICIOUS = 1 << 36
_READ_IN_PLACE = ("cpu", "cuda")


def memory(address: int, size: int) -> memoryview:
    return _MEMORY[address - _BASE : address - _BASE + size]


def dtype_name(tensor: Tensor) -> str:
    return removeprefix(str(tensor.dtype), "torch.")


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def missed(slug: str, what: str, site: Site) -> Note:
    """A note on a value that was seen and not recorded. In training, it still shows in the parameters that follow."""
    shows_nowhere = site.no_grad or site.phase in ("saved", "watch")
    return Note(slug, f"not recorded: {what}", gap=shows_nowhere, added=shows_nowhere)


def part_sketches(entries: Entries) -> None:
    """Gives each settled entry of a batch a sketch of its own."""
    for first in range(3, len(entries), 4):
        joined = entries[first]
        if type(joined) is bytearray and len(joined) > SKETCH_BYTES:
            sketches = [joined[at : at + SKETCH_BYTES] for at in range(0, len(joined), SKETCH_BYTES)]
            entries[first : first + 4 * len(sketches) : 4] = sketches


def _loaded_sketcher() -> Sketcher | None:
    """None unless the script has loaded numpy, as torch does where it can."""
    numpy = sys.modules.get("numpy")
    is_loading = getattr(getattr(numpy, "__spec__", None), "_initializing", False)
    return sketcher_of(numpy) if hasattr(numpy, "einsum") and not is_loading else None


class Digester:
    """Turns tensors into entries, without changing them, keeping them alive, or waiting for a GPU.

    Most tensors are plain, and of the form that their site had last time. `digest` reads those straight
    from their address, by the site's last plan. Any other goes the slow way, which also makes the plan. Both ways give
    the same entry.

    It is for one thread at a time, but `settle` may run in another.
    """

    def __init__(self, whole_limit: int = 0, tell: Callable[[Note], None] = lambda note: None) -> None:
        self.room = 0  # bytes that may still be kept
        self.seen: set[tuple[str, str]] = set()  # (device type, dtype)
        self.seen_in_added: set[tuple[str, str]] = set()  # the same, at the sites that format 1 lacks
        self.gpus: list[int] = []  # those that tensors were on
        self.has_torch = False
        self.listener: Callable[[Tapped], None] | None = None  # a trial's; it sees values before they are digested
        self.sketcher: Sketcher | None = None  # None while nothing is sketched
        self._wants_sketches = False
        self._whole_limit = whole_limit
        self._tell = tell
        self._launchers: dict[int, DigestLauncher | None] = {}  # None where the kernels cannot be used

    def use_torch(self, torch: Any) -> None:
        """Needed before `digest`, but not for buffers: a script may never load torch. Raises MissingName."""
        self.names = DigestNames(torch)
        self._torch = torch
        self.tensor_type = torch.Tensor
        self._plain_types = (torch.Tensor, torch.nn.Parameter)
        self.has_torch = True
        self.want_sketches(self._wants_sketches)

    def want_sketches(self, wanted: bool) -> None:
        self._wants_sketches = wanted
        self.sketcher = _loaded_sketcher() if wanted else None

    def digest(self, tensors: Iterable[tuple[Tap, Any]], keep: bool, out: Entries) -> None:
        """Appends an entry for each tensor, passing over None. GPU tensors share launches.

        It is one long loop because a call for each tensor would cost as much as hashing a small one.
        """
        if self.listener is not None:
            tensors = list(tensors)
            self.listener(tensors)
        plain_types = self._plain_types
        launcher: Any = None
        requests: Requests = []  # for `launcher`. They are launched before any other entry is added.
        addresses: list[int] = []
        for tap, tensor in tensors:
            if tensor is None:
                continue
            plan = tap.last_plan
            address = 0
            strides = None
            try:
                if type(tensor) in plain_types and tensor.dtype is plan.dtype and tensor.shape == plan.shape:
                    if tensor.is_contiguous():
                        address = tensor.data_ptr()
                    elif tensor.is_cuda and len(plan.shape) <= MOST_DIMENSIONS and not tensor.is_neg():
                        strides = tensor.stride()
                        address = tensor.data_ptr()
            except RuntimeError:  # nested, sparse and wrapped tensors refuse one question or another
                pass
            if address < SUSPICIOUS and not (address and self.names.storage_of(tensor).data_ptr()):
                if requests:
                    self._launch(launcher, requests, addresses, out)
                self._digest_slowly(tap, tensor, keep, out)
                continue
            kept = keep and plan.keep_size <= self.room
            if tensor.is_cpu:
                if requests:
                    self._launch(launcher, requests, addresses, out)
                if kept:
                    self.room -= plan.keep_size
                if plan.tiny:
                    start = address - _BASE
                    data = _MEMORY[start : start + plan.size].tobytes()
                    digest = xxh3_64_intdigest(xxh3_64_digest(data + plan.padding), plan.seed)
                    out += plan, digest, data if kept else None, data if plan.sketched else None
                else:
                    out += self._host_entry(plan, memory(address, plan.size), kept)
                continue
            its_launcher = self._launchers.get(tensor.get_device())
            if its_launcher is not launcher and requests:
                self._launch(launcher, requests, addresses, out)
            launcher = its_launcher
            if launcher is None:
                self._digest_slowly(tap, tensor, keep, out)
                continue
            if kept:
                self.room -= plan.keep_size
            requests += plan, strides, kept
            addresses.append(address)
        if requests:
            self._launch(launcher, requests, addresses, out)

    def digest_buffer(self, tap: Tap, form: Form, data: memoryview, keep: bool, out: Entries) -> None:
        """For row-major bytes that come from no torch tensor."""
        if self.listener is not None:
            self.listener([(tap, (form, data))])
        plan = tap.plan(form, len(data) // max(1, form.numel), self._whole_limit)
        self._note_seen(tap, "cpu", form)
        if self.sketcher is None:
            self.want_sketches(self._wants_sketches)
        out += self._host_entry(plan, data, self._take_room(plan, keep))

    def settle(self, entries: Entries) -> bool:
        """Swaps tickets for digests as far as the GPU has got, and says whether that was all."""
        if not self.gpus:
            return True
        start = 0
        while start < len(entries):
            if entries[start + 1] >= 0:
                start += 4
                continue
            batch = entries[start + 2]
            if not batch.collect(entries, start):
                return False
            start += 4 * len(batch.plans)
        return True

    def synchronize(self) -> None:
        for launcher in self._launchers.values():
            if launcher:
                launcher.synchronize()

    def _launch(self, launcher: DigestLauncher, requests: Requests, addresses: list[int], out: Entries) -> None:
        """Empties both lists."""
        out += launcher.batch(requests, self.sketcher is not None).launch(addresses)
        requests.clear()
        addresses.clear()

    def _note_seen(self, tap: Tap, device: str, form: Form) -> None:
        """A checkpoint that was moved to the CPU does not say where the run computes."""
        (self.seen_in_added if tap.site.added else self.seen).add((device, form.dtype))

    def _take_room(self, plan: DigestPlan, keep: bool) -> bool:
        if not keep or plan.keep_size > self.room:
            return False
        self.room -= plan.keep_size
        return True

    def _digest_slowly(self, tap: Tap, tensor: Tensor, keep: bool, out: Entries) -> None:
        names = self.names
        # The user's function and dispatch modes must not see, count or rewrite our operations.
        with names.without_function_modes(), names.without_dispatch_modes(), names.without_functorch():
            device = tensor.device.type
            try:
                for path, part in plain_parts(self._torch, names, tensor):
                    home = part.device.type if device in _READ_IN_PLACE else device
                    out += self._plain_entry(tap.part(path) if path else tap, part, home, keep)
            except UnreadableDevice as kind:
                self.seen.add((device, dtype_name(tensor)))
                self._tell(Note("unreadable-tensor", f"not recorded: {kind}", gap=True))
            except UnreadableTensor as kind:
                self._tell(missed("unreadable-tensor", str(kind), tap.site))

    def _plain_entry(self, tap: Tap, tensor: Tensor, home: str, keep: bool) -> Entry | Entries:
        """`home` is the device on which the script has it."""
        form = Form(dtype_name(tensor), tuple(tensor.shape))
        is_new = tap.is_new  # many taps serve only once
        plan = tap.plan(form, tensor.element_size(), self._whole_limit)
        self._note_seen(tap, home, form)
        if home not in _READ_IN_PLACE:
            self._tell(Note("no-kernels", f"{home} tensors are copied to the host, which is much slower"))
        if not plan.size:
            return self._host_entry(plan, memoryview(b""), False)
        # A lazily conjugated or negated view does not hold its values. Only complex tensors, and single elements cut
        # from them, can be one and also contiguous; the latter are too rare to slow every loss down.
        if not tensor.is_complex() and home in _READ_IN_PLACE:
            plan.dtype = tensor.dtype
        kept = self._take_room(plan, keep)
        launcher = self._launcher(tensor.get_device()) if tensor.is_cuda else None
        if launcher is None:
            if not (tensor.is_cpu and tensor.is_contiguous()):
                tensor = tensor.detach().contiguous().cpu()
            return self._host_entry(plan, memory(tensor.data_ptr(), plan.size), kept)
        if tensor.dim() > MOST_DIMENSIONS:
            tensor = tensor.detach().contiguous()
        request = [plan, None if tensor.is_contiguous() else tensor.stride(), kept]
        sketch = self.sketcher is not None
        batch = Batch(launcher, request, sketch) if is_new else launcher.batch(request, sketch)
        return batch.launch([tensor.data_ptr()])

    def _host_entry(self, plan: DigestPlan, data: memoryview, keep: bool) -> Entry:
        sketch: SketchSource = None
        if plan.sketched and self.sketcher:
            sketch = bytes(data) if plan.tiny else bytearray(self.sketcher.sketch(data, plan.form.dtype))
        return plan, xxh3_64_intdigest(leaf_hashes(data), plan.seed), plan.keep(data) if keep else None, sketch

    def _launcher(self, gpu: int) -> DigestLauncher | None:
        if gpu not in self._launchers:
            self.gpus.append(gpu)
            try:
                self._launchers[gpu] = DigestLauncher(self._torch, gpu)
            except (NoKernels, MissingName) as reason:
                swallowed(reason)
                self._launchers[gpu] = None
                self._tell(Note("no-kernels", f"GPU tensors are copied to the host, which is much slower: {reason}"))
        return self._launchers[gpu]

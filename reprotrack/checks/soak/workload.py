"""The stack and its input on one device, and one trip through it with a digest of every block's result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from xxhash import xxh3_64_intdigest

from reprotrack.checks.soak.plan import TOLERANCE, BitFlip, Sizes, TripDigests
from reprotrack.models.revblock import Halves, RevStack
from reprotrack.observed.torch.tensors import DigestQueue


@dataclass(frozen=True, eq=False)
class Trip:
    digests: TripDigests
    error: float  # the largest distance among the input and the two recovered halves; NaN if any value is not finite
    halves: Halves  # as recovered

    @property
    def within_tolerance(self) -> bool:
        return self.error <= TOLERANCE  # false for NaN


def make_deterministic() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


class Workload:
    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.stack = RevStack(sizes.blocks, sizes.channels).to(device).eval()
        self.input = torch.empty(sizes.shape, device=device)
        self.queue = DigestQueue()
        self._weights = {name: value for name, value in self.stack.named_parameters() if name.endswith("conv.weight")}

    def draw(self, seed: int, round_number: int) -> None:
        """On the device, because drawing 42 million values on the host would leave a GPU idle."""
        generator = torch.Generator(self.input.device)
        generator.manual_seed(xxh3_64_intdigest(f"{seed}:{round_number}".encode()) >> 1)
        self.input.normal_(generator=generator)
        for weight in self._weights.values():
            bound = math.prod(weight.shape[1:]) ** -0.5  # as torch initialises a convolution
            weight.uniform_(-bound, bound, generator=generator)

    def save(self, path: str) -> None:
        save_file({name: tensor.detach().cpu() for name, tensor in self._tensors().items()}, path)

    def load(self, path: str) -> None:
        kept = load_file(path)
        for name, tensor in self._tensors().items():
            if name not in kept or (kept[name].shape, kept[name].dtype) != (tensor.shape, tensor.dtype):
                raise ValueError(f"it has no float32 tensor {name} of shape {tuple(tensor.shape)}")
            tensor.copy_(kept[name])

    def _tensors(self) -> dict[str, Tensor]:
        return {"input": self.input, **self._weights}

    def _sites(self) -> Iterator[tuple[Tensor, Halves]]:
        """Each new tensor, and the state that it is part of. The other half only passes through a block."""
        blocks = self.stack.in_order()
        halves = (self.input, self.input)
        yield self.input, halves
        for block in blocks:
            halves = block(*halves)
            yield halves[1], halves
        for block in reversed(blocks):
            halves = block.inverse(*halves)
            yield halves[0], halves

    def trip(self, expected: Trip | None = None, flip: BitFlip | None = None) -> Trip:
        """Waits for the device once, at the end. Returns `expected` itself if the bits are the same as that trip's."""
        pending = []
        for site, (tensor, halves) in enumerate(self._sites()):  # noqa: B007 (the last halves are the result)
            if flip and site == flip.site:
                tensor.view(-1).view(torch.int32)[flip.element] ^= 1
            pending.append(self.queue.submit([tensor]))
        digests = tuple(submitted.result()[0] for submitted in pending)
        if expected and digests == expected.digests:
            return expected
        return Trip(digests, self._error_of(halves), halves)

    def _error_of(self, recovered: Halves) -> float:
        pairs = (recovered, (recovered[0], self.input), (recovered[1], self.input))
        error = torch.stack([(one - other).abs_().max() for one, other in pairs]).max().item()
        return error if math.isfinite(error) else math.nan

    def first_nonfinite_site(self) -> int | None:
        for site, (tensor, _) in enumerate(self._sites()):
            if not tensor.isfinite().all():
                return site
        return None

"""Generated regression data for both models. The target is a fixed mix of an input's features or channels, plus noise.

Everything is drawn on the CPU from torch's global generator, so every device sees the same batches.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]


def _draw(count: int, shape: Sequence[int], noise: float) -> Batch:
    inputs = torch.randn(count, *shape)
    features, *pixel_axes = shape
    weights = torch.tensor([(-1) ** index / features**0.5 for index in range(features)])
    same_for_every_pixel = weights.view(features, *(1 for _ in pixel_axes))
    targets = (inputs * same_for_every_pixel).sum(dim=1, keepdim=True)
    return inputs, targets + noise * torch.randn_like(targets)


def _check(batch_size: int, noise: float) -> None:
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number, at least 1, not {batch_size!r}")
    if not isinstance(noise, int | float):
        raise ValueError(f"noise must be a number, not {noise!r}")


def stream(shape: Sequence[int], batch_size: int, noise: float) -> Iterator[Batch]:
    """A fresh batch for every step."""
    _check(batch_size, noise)
    return (_draw(batch_size, shape, noise) for _ in itertools.count())


def epochs(shape: Sequence[int], batch_size: int, noise: float, examples: int) -> Iterator[Batch]:
    """One set of examples, shuffled again for every epoch."""
    _check(batch_size, noise)
    if not isinstance(examples, int) or examples < 1:
        raise ValueError(f"examples must be a whole number, at least 1, not {examples!r}")
    # Not itself a generator, so that the checks and the draw happen at once and not at the first batch.
    return _shuffled_for_ever(*_draw(examples, shape, noise), batch_size)


def _shuffled_for_ever(inputs: Tensor, targets: Tensor, batch_size: int) -> Iterator[Batch]:
    while True:
        for chosen in torch.randperm(len(inputs)).split(batch_size):
            yield inputs[chosen], targets[chosen]

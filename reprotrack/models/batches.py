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
    weights = torch.tensor([(-1) ** index / shape[0] ** 0.5 for index in range(shape[0])])
    targets = (inputs * weights.view(-1, *[1] * (len(shape) - 1))).sum(dim=1, keepdim=True)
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
    inputs, targets = _draw(examples, shape, noise)
    return (
        (inputs[chosen], targets[chosen])
        for _ in itertools.count()
        for chosen in torch.randperm(examples).split(batch_size)
    )

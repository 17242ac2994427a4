"""Reversible convolution blocks: a stack that can be run backwards, and a trainable network around it."""

from __future__ import annotations

from collections import OrderedDict

import torch
from torch import Tensor, nn

Halves = tuple[Tensor, Tensor]


def _unit(inputs: int, outputs: int, kernel: int, *, groups: int = 1, activate: bool = True) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False),
        norm=nn.BatchNorm2d(outputs, eps=1e-8, momentum=0.9),
    )
    if activate:
        layers["activation"] = nn.ELU()
    return nn.Sequential(layers)


class RevBlock(nn.Module):
    """Maps (x1, x2) to (x2, x1 + f(x2))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        if channels < 2 or channels % 2:
            raise ValueError(f"channels must be even and at least 2, not {channels}")
        half = channels // 2
        self.reduce = _unit(channels, half, 3)
        self.depthwise = _unit(half, half, 5, groups=half)
        self.mix = _unit(channels, channels, 1, activate=False)

    def residual(self, x: Tensor) -> Tensor:
        y1 = self.reduce(x)
        return self.mix(torch.cat((y1, self.depthwise(y1)), dim=1))

    def forward(self, x1: Tensor, x2: Tensor) -> Halves:
        return x2, x1 + self.residual(x2)

    def inverse(self, y1: Tensor, y2: Tensor) -> Halves:
        """Exact in algebra; in floating point, up to the rounding of one addition and one subtraction."""
        return y2 - self.residual(y1), y1


class RevStack(nn.Module):
    def __init__(self, blocks: int = 32, channels: int = 128) -> None:
        super().__init__()
        if blocks < 1:
            raise ValueError(f"blocks must be at least 1, not {blocks}")
        self.blocks = nn.ModuleList(RevBlock(channels) for _ in range(blocks))

    def in_order(self) -> list[RevBlock]:
        """The blocks with their own type, which a ModuleList forgets."""
        return [block for block in self.blocks if isinstance(block, RevBlock)]

    def forward(self, x1: Tensor, x2: Tensor) -> Halves:
        for block in self.blocks:
            x1, x2 = block(x1, x2)
        return x1, x2

    def inverse(self, y1: Tensor, y2: Tensor) -> Halves:
        for block in reversed(self.in_order()):
            y1, y2 = block.inverse(y1, y2)
        return y1, y2


class RevNet(nn.Module):
    """Predicts one value for each pixel of a three-channel image."""

    def __init__(self, blocks: int = 4, channels: int = 16, image_size: int = 16) -> None:
        super().__init__()
        if image_size < 2:
            raise ValueError(f"image_size must be at least 2, not {image_size}")
        self.input_shape = (3, image_size, image_size)
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.stack = RevStack(blocks, channels)
        # Every block adds unit variance; without this a deep stack would need a smaller learning rate.
        self.norm = nn.BatchNorm2d(2 * channels)
        self.head = nn.Conv2d(2 * channels, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.head(self.norm(torch.cat(self.stack(x, x), dim=1)))

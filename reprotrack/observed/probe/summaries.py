"""Sums a tensor up, where it lives, in numbers from which its distance to another can be estimated.

The sketch is 32 random projections. Each is the product of a weight for a value's column and a sign for its row, so
one matrix product makes them all. The mean square of the difference of two sketches estimates the squared distance.

The bag is for tensors that hold the same values in another arrangement: transposed, fused, or cut into micro-batches.
It sums x·cos(ω·log|x|) for a few ω. A small change of x changes that by a factor that looks random and depends on x
alone, so the bag is a random projection too, whose weights travel with the values.
"""

from __future__ import annotations

import math
from hashlib import shake_128
from typing import TYPE_CHECKING, Any

from reprotrack.observed.probe.log import Summary

if TYPE_CHECKING:
    from torch import Tensor

FREQUENCIES = (9.0, 13.0, 17.0, 23.0)  # lower ones would give the values of one sign a common weight
_PROJECTIONS = 32
_COLUMNS = 256
_ROWS = 1 << 13
CHUNK = _ROWS * _COLUMNS  # elements at a time, so that the temporary memory is small
_SMALLEST = 1e-300


class Summariser:
    """Call it with torch's modes switched off. It waits for the GPU."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._weights: dict[object, tuple[Tensor, Tensor]] = {}  # by device

    def summarise(self, tensor: Tensor, *, with_bag: bool) -> Summary:
        torch = self._torch
        column_weights, row_signs = self._weights_on(tensor.device)
        totals = torch.zeros(2 + _PROJECTIONS + len(FREQUENCIES), dtype=torch.float64, device=tensor.device)
        squares, nonfinite, sketch, bag = totals.split([1, 1, _PROJECTIONS, len(FREQUENCIES)])
        for number, chunk in enumerate(real_values(torch, tensor).split(CHUNK)):
            values = chunk.to(torch.float64)
            nonfinite += values.numel() - values.isfinite().sum()
            values = values.nan_to_num(0.0, 0.0, 0.0)
            squares += values.square().sum()
            rows = torch.nn.functional.pad(values, (0, -len(values) % _COLUMNS)).view(-1, _COLUMNS)
            chunk_signs = row_signs[-1 - number % _ROWS]
            sketch += (rows @ column_weights * row_signs[: len(rows)]).sum(0) * chunk_signs
            if with_bag:
                logarithms = values.abs().clamp_(min=_SMALLEST).log_()
                bag += torch.stack([(logarithms * omega).cos_().mul_(values).sum() for omega in FREQUENCIES])
        numbers = totals.tolist()
        return Summary(numbers[0], int(numbers[1]), numbers[2 : 2 + _PROJECTIONS], numbers[2 + _PROJECTIONS :])

    def distance(self, one: Tensor, other: Tensor) -> float:
        """In the L2 norm. It is infinite if one has a NaN or an infinity where the other has not."""
        torch = self._torch
        squares = 0.0
        chunks = (real_values(torch, tensor).split(CHUNK) for tensor in (one, other))
        for ours, theirs in zip(*chunks, strict=True):
            ours, theirs = ours.to(torch.float64), theirs.to(torch.float64)
            same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            squares += float((ours - theirs).masked_fill_(same, 0).square_().sum())
        return math.inf if math.isnan(squares) else math.sqrt(squares)

    def _weights_on(self, device: object) -> tuple[Tensor, Tensor]:
        """They come from a hash, so that they are the same in every version of torch, and no generator is used."""
        if device not in self._weights:
            torch = self._torch
            noise = bytearray(shake_128(b"reprotrack").digest((_COLUMNS + _ROWS) * _PROJECTIONS))
            centred = torch.frombuffer(noise, dtype=torch.uint8).to(device, torch.float64) - 127.5
            columns, rows = centred.view(-1, _PROJECTIONS).split([_COLUMNS, _ROWS])
            self._weights[device] = columns / columns.square().mean().sqrt(), rows.sign()
        return self._weights[device]


def real_values(torch: Any, tensor: Tensor) -> Tensor:
    """In one row. A complex number is two."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)

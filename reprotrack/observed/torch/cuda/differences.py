"""Launches ulp.cu."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from reprotrack.numerics.difference import Difference
from reprotrack.observed.torch.compat import current_stream_getter
from reprotrack.observed.torch.cuda.driver import THREADS, Kernel, gpu_context

if TYPE_CHECKING:
    from torch import Tensor

DTYPES = ("float64", "float32", "float16", "bfloat16")

_PAIRS = 64  # as in ulp.cu
_ROW = struct.Struct("<6Q2d")
_BLOCKS_PER_MULTIPROCESSOR = 4  # the kernel's launch bound, so the grid is one full wave


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class Differences:
    """Compares pairs of equally shaped real tensors, all of one dtype and GPU, on the current stream."""

    def __init__(self, torch: Any, pairs: Sequence[tuple[Tensor, Tensor]], dtype: str) -> None:
        index = pairs[0][0].get_device()
        kernel = Kernel(index, "ulp", f"ulp_{dtype}")
        stream = current_stream_getter(torch)(index)
        self._totals = [baseline.numel() for baseline, _ in pairs]
        self._rows = torch.zeros(len(pairs), _ROW.size, dtype=torch.uint8, device=pairs[0][0].device)
        wave = _BLOCKS_PER_MULTIPROCESSOR * gpu_context(index).size.multiprocessors
        for start in range(0, len(pairs), _PAIRS):
            # The list keeps any copies alive until the launch.
            batch = [(_aligned(left), _aligned(right)) for left, right in pairs[start : start + _PAIRS]]
            fields = [self._rows.data_ptr() + start * _ROW.size]
            for left, right in batch:
                fields += left.data_ptr(), right.data_ptr(), left.numel()
            struct.pack_into(f"<{len(fields)}Q", kernel.argument, 0, *fields)
            largest = max(left.nbytes for left, _ in batch)
            blocks = min(wave, largest // (32 * THREADS) + 1)
            kernel.launch(stream, blocks, len(batch))

    def result(self) -> list[Difference]:
        """Waits for the stream that was current at the launch, which must be current again."""
        results = []
        for total, row in zip(self._totals, self._rows.tolist()):
            differing, nonfinite, nans, max_ulp, low, high, max_abs, max_rel = _ROW.unpack(bytes(row))
            ulp_sum = low + (high << 32)
            mean_ulp = ulp_sum / max(1, differing - nonfinite)
            results.append(Difference(total, differing, max_ulp, mean_ulp, max_abs, max_rel, nonfinite, nans))
        return results

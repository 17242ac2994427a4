"""The sketch of a tensor: a few numbers from which its distance to another tensor can be estimated.

1. The real values, in row-major order, are laid out in rows of COLUMNS, and each gets a pseudo-random sign.
2. Each column is summed in float64. COLUMNS is prime, so one column or channel of the tensor is spread over them all.
3. Those sums are added up again with other signs, PROJECTIONS times.

A projection is linear in the values, and its mean square is their squared norm. So the projections of two tensors
differ by about |a - b|, however small that is beside |a|, and whichever dtypes they have. One more number, the sum of
the squares of step 2, estimates |a|². docs/record-format.md defines the signs, and sketch.cuh has the same for CUDA.

This also runs in the observed process, which must not be made to load numpy. So numpy is an argument.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from reprotrack.numerics.dtypes import DTYPES, byte_values
from reprotrack.schema.sketch_block import PROJECTIONS

COLUMNS = 251
TILE_ROWS = 128  # the signs repeat after this many rows, but for one more sign for each column of each tile
TILE = TILE_ROWS * COLUMNS

_AT_ONCE = 4 * TILE  # values; their temporaries stay in the cache
_ROW_SIGNS, _TILE_SIGNS, _PROJECTION_SIGNS, _MEMBER_SIGNS = range(1, 5)

Array = Any  # numpy's


class Sketcher:
    """For any thread. It uses no BLAS and no threads, so a sketch depends on neither, and it loads no library."""

    def __init__(self, numpy: Any) -> None:
        self.numpy = np = numpy
        rows, columns = np.arange(TILE_ROWS)[:, None], np.arange(COLUMNS)
        self._row_signs = self._signs(_ROW_SIGNS, rows // 32 * COLUMNS + columns, rows % 32).astype("f4").reshape(-1)
        numbers = columns // 32 * PROJECTIONS + np.arange(PROJECTIONS)[:, None]
        self._projection_signs = self._signs(_PROJECTION_SIGNS, numbers, columns % 32).astype("f8")
        self._known_tile_signs = np.zeros((0, COLUMNS), "i1")

    def sketch(self, data: bytes | memoryview, dtype: str) -> Array:
        """Of one tensor's row-major bytes."""
        np = self.numpy
        size = DTYPES[dtype].size
        if len(data) <= TILE * size:
            return self.sketch_many(data, dtype, 1)[0]
        whole = len(data) - len(data) % (TILE * size)
        view = memoryview(data)
        tile_signs = self._tile_signs(whole // (TILE * size) + 1)
        sums = np.zeros((1, COLUMNS))
        with np.errstate(all="ignore"):
            for start in range(0, whole, _AT_ONCE * size):
                tiles = self._values(view[start : min(whole, start + _AT_ONCE * size)], dtype).reshape(-1, TILE)
                first = start // (TILE * size)
                sums += (self._column_sums(tiles) * tile_signs[first : first + len(tiles)]).sum(0)
            rest = self._column_sums(self._values(view[whole:], dtype)[None])
            sums[:, : rest.shape[1]] += rest * tile_signs[-1, : rest.shape[1]]
            return self._project(sums)[0]

    def sketch_many(self, data: bytes | memoryview, dtype: str, count: int) -> Array:
        """A row for each of `count` tensors of one size, at most a TILE, whose bytes are joined."""
        with self.numpy.errstate(all="ignore"):
            sums = self._column_sums(self._values(data, dtype).reshape(count, -1))
            return self._project(sums * self._tile_signs(1)[:, : sums.shape[1]])

    def member_signs(self, numbers: Array) -> Array:
        """A row of signs for the projections of each of these members of a sum, so that their errors cannot cancel."""
        return self._signs(_MEMBER_SIGNS, numbers[:, None], self.numpy.arange(PROJECTIONS))

    def scalar_signs(self, numbers: Array) -> Array:
        """As `member_signs`, for members of one value: what each adds to the sum is a multiple of its row."""
        return self.member_signs(numbers) * self._projection_signs[:, 0]

    def only_value(self, sketches: Array) -> Array:
        """What each of these tensors of one value holds."""
        return sketches[..., 0] * (self._row_signs[0] * self._tile_signs(1)[0, 0] * self._projection_signs[0, 0])

    def _values(self, data: bytes | memoryview, dtype: str) -> Array:
        np = self.numpy
        spec = DTYPES[dtype]
        if dtype == "bfloat16":
            return np.left_shift(np.frombuffer(data, "u2"), 16, dtype="u4").view("f4")
        if spec.kind == "float" and spec.size == 1:
            return np.array(byte_values(spec))[np.frombuffer(data, "u1")]
        return np.frombuffer(data, f"{spec.kind[0]}{spec.size}")

    def _column_sums(self, values: Array) -> Array:
        """Each row of `values` is the start of a tile. Columns that it does not reach are left out."""
        count, length = values.shape
        signed = values * self._row_signs[:length]
        if length <= COLUMNS:
            return signed.astype("f8")
        rest = length % COLUMNS
        sums = self.numpy.add.reduce(signed[:, : length - rest].reshape(count, -1, COLUMNS), 1, "f8")
        if rest:
            sums[:, :rest] += signed[:, length - rest :]
        return sums

    def _project(self, sums: Array) -> Array:
        np = self.numpy
        sketches = np.empty((len(sums), PROJECTIONS + 1))
        sketches[:, :-1] = np.einsum("nc,pc->np", sums, self._projection_signs[:, : sums.shape[1]])
        sketches[:, -1] = np.einsum("nc,nc->n", sums, sums)
        return sketches

    def _tile_signs(self, tiles: int) -> Array:
        np = self.numpy
        known = self._known_tile_signs
        if len(known) < tiles:
            numbers = np.arange(len(known) * COLUMNS, tiles * COLUMNS).reshape(-1, COLUMNS)
            known = self._known_tile_signs = np.concatenate((known, self._signs(_TILE_SIGNS, numbers, 0)))
        return known[:tiles]

    def _signs(self, stream: int, numbers: Array, bit: Array) -> Array:
        """-1 where that bit of a number's hash is set, and otherwise 1. The hash ends as MurmurHash3's does."""
        uint32 = self.numpy.uint32
        mixed = (4 * numbers + stream).astype(uint32) * uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 16)) * uint32(0x85EBCA6B)
        mixed = (mixed ^ (mixed >> 13)) * uint32(0xC2B2AE35)
        return 1 - 2 * ((mixed ^ (mixed >> 16)) >> bit & 1).astype("i1")


sketcher_of = lru_cache(maxsize=None)(Sketcher)

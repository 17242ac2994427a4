"""Turns the sketches in entries into what a trace stores of them. It runs off the training thread."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, compress, count, filterfalse, repeat
from operator import is_, lt
from typing import Any, NamedTuple

from reprotrack.numerics.sketch import TILE, Array, Sketcher
from reprotrack.observed.recorder.coverage import OwnSketchPolicy
from reprotrack.observed.torch.digester import SketchSource
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.schema import sketch_block
from reprotrack.schema.sketch_block import PROJECTIONS, SKETCH_BYTES, BlockLayout, Group


class UnwrittenRow(NamedTuple):
    step: int
    plans: tuple[DigestPlan, ...]
    kept: Sequence[bytes | None]  # empty if nothing is
    sources: Sequence[SketchSource]


class RowSketches(NamedTuple):
    block: bytes  # empty if a tensor lacks its sketch
    own: dict[int, bytes]  # the sketches that are stored one by one, by their places in the row


class _RowLayout(BlockLayout):
    def __init__(self, plans: tuple[DigestPlan, ...]) -> None:
        super().__init__((plan.site, plan.form) for plan in plans)
        self.plans = plans
        self.sizes = [plan.size for plan in plans]
        self.sketched = [plan.sketched for plan in plans]
        self.in_block = array("q", self.losses + self.members)
        self.finals = [place for place in self.members if plans[place].site.phase == "final"]
        self.others = sorted(set(self.members).difference(self.finals))
        self.ends_run = bool(plans) and plans[-1].site.phase in ("final", "file")


_row_layout = lru_cache(maxsize=32)(_RowLayout)


class RowSketcher:
    """Must be shown every row of a trace, in order.

    A call of numpy costs more than the arithmetic on a small tensor. So it takes many rows at a time, sketches all the
    small tensors of one size at once, and packs all the rows of one layout at once. It makes no call of Python's for
    each tensor. No result depends on which rows came together.
    """

    def __init__(self, keep_bytes: int) -> None:
        self._policy = OwnSketchPolicy(keep_bytes)
        self._step = -1
        self._earlier: list[BlockLayout] = []  # the rows of this step that `_members` does not count yet
        self._members: Counter[Group] = Counter()

    def sketch(self, sketcher: Sketcher | None, rows: Sequence[UnwrittenRow]) -> list[RowSketches]:
        alike: dict[tuple[_RowLayout, tuple[int, ...]], list[int]] = defaultdict(list)
        layouts = [_row_layout(row.plans) for row in rows]
        for number, (row, layout) in enumerate(zip(rows, layouts)):
            alike[layout, self._earlier_members(row.step, layout)].append(number)
        results = [RowSketches(b"", {})] * len(rows)
        if sketcher is None:
            return results

        np = sketcher.numpy
        own = list(map(self._own, rows, layouts))
        tables = _sketch_tables(sketcher, [(layout, [rows[at] for at in some]) for (layout, _), some in alike.items()])
        for ((layout, earlier), numbers), table in zip(alike.items(), tables):
            with np.errstate(all="ignore"):
                blocks = _blocks(sketcher, layout, earlier, table.take(layout.in_block, 1))
            lines = table.view(f"V{SKETCH_BYTES}")[..., 0]
            for line, (number, block) in enumerate(zip(numbers, blocks)):
                places = own[number]
                if not block:
                    places = [place for place in places if not table[line, place, -1] < 0]
                results[number] = RowSketches(block, dict(zip(places, lines[line, places].tolist())) if places else {})
        return results

    def _earlier_members(self, step: int, layout: BlockLayout) -> tuple[int, ...]:
        """How many members each of a row's groups had in the earlier rows of its step. Empty for a first row."""
        if step != self._step:
            self._step, self._earlier = step, [layout]
            self._members.clear()
            return ()
        for earlier in self._earlier:
            self._members.update({group: len(places) for group, places in earlier.groups.items()})
        self._earlier = [layout]
        return tuple(self._members[group] for group in layout.groups)

    def _own(self, row: UnwrittenRow, layout: _RowLayout) -> list[int]:
        """A sample and a final value always have their own sketch. Others have one in the steps that are chosen."""
        policy = self._policy
        is_chosen = policy.chooses(row.step)
        if not (policy.keeps_any and (is_chosen or row.kept or layout.ends_run)):
            return []
        kept = row.kept

        def not_kept(places: list[int]) -> list[int]:
            return list(filterfalse(kept.__getitem__, places)) if kept else places

        are_samples = map(lt, map(len, filter(None, kept)), compress(layout.sizes, kept))
        samples = filter(layout.sketched.__getitem__, compress(compress(count(), kept), are_samples))
        places = [*samples, *not_kept(layout.finals)]
        if is_chosen:
            others = not_kept(layout.others)
            places += others[: policy.take(len(others))]
        return sorted(places)


def _sketch_tables(sketcher: Sketcher, groups: list[tuple[_RowLayout, list[UnwrittenRow]]]) -> list[Array]:
    """For each group, [row, place, number]. An entry without a sketch has a negative square."""
    np = sketcher.numpy
    sources: list[Any] = []
    unfinished: dict[tuple[str, int], list[int]] = defaultdict(list)
    ends = []
    for layout, rows in groups:
        start = len(sources)
        sources += chain.from_iterable(row.sources for row in rows)
        ends.append(len(sources))
        if bytes in map(type, filter(None, sources[start:])):
            are_values = list(map(is_, map(type, sources[start:]), repeat(bytes)))
            width = len(layout.plans)
            for place, plan in enumerate(layout.plans):
                if lines := list(compress(range(start + place, len(sources), width), are_values[place::width])):
                    unfinished[plan.form.dtype, plan.size] += lines

    table = np.full((len(sources), PROJECTIONS + 1), -1.0)
    are_finished = bytes(map(is_, map(type, filter(None, sources)), repeat(bytearray)))
    if finished := list(compress(filter(None, sources), are_finished)):
        counts = np.array(list(map(len, finished))) // SKETCH_BYTES
        firsts = list(compress(compress(count(), sources), are_finished))
        table[_stretches(np, firsts, counts)] = np.frombuffer(b"".join(finished)).reshape(-1, PROJECTIONS + 1)
    for (dtype, size), of_size in unfinished.items():
        at_once = 16 * TILE // size
        for start in range(0, len(of_size), at_once):
            some = of_size[start : start + at_once]
            table[some] = sketcher.sketch_many(b"".join(map(sources.__getitem__, some)), dtype, len(some))
    return [
        table[start:end].reshape(len(rows), len(layout.plans), PROJECTIONS + 1)
        for start, end, (layout, rows) in zip([0, *ends], ends, groups)
    ]


def _stretches(np: Any, firsts: Any, counts: Array) -> Array:
    """So many consecutive numbers from each first one on, joined."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1]) + np.repeat(firsts - (ends - counts), counts)


@lru_cache(maxsize=32)
def _member_signs(sketcher: Sketcher, layout: BlockLayout, earlier: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Those of a row's members, and each group's size and first member."""
    np = sketcher.numpy
    sizes = np.array([len(places) for places in layout.groups.values()])
    signs = sketcher.member_signs(_stretches(np, np.array(earlier or 0), sizes))
    return signs, sizes, np.cumsum(sizes) - sizes


def _blocks(sketcher: Sketcher, layout: BlockLayout, earlier: tuple[int, ...], sketches: Array) -> list[bytes]:
    """`sketches` is [row, the layout's losses and then its members, number]."""
    np = sketcher.numpy
    blocks = np.zeros((len(sketches), layout.size), "u1")
    losses = len(layout.losses)
    blocks[:, : layout.sums_at] = sketcher.only_value(sketches[:, :losses]).view("u1") if losses else 0
    if layout.members:
        sums, norms = _sums_and_norms(sketcher, layout, earlier, sketches[:, losses:])
        blocks[:, layout.sums_at : layout.norms_at] = sums
        blocks[:, layout.norms_at : layout.norms_at + len(layout.members)] = norms
    data, size = blocks.tobytes(), layout.size
    lacking = (sketches[..., -1] < 0).any(1).tolist()
    return [b"" if lacks else data[row * size : (row + 1) * size] for row, lacks in enumerate(lacking)]


def _sums_and_norms(
    sketcher: Sketcher, layout: BlockLayout, earlier: tuple[int, ...], members: Array
) -> tuple[Array, Array]:
    """Both as a line of bytes for each row."""
    np = sketcher.numpy
    signs, sizes, firsts = _member_signs(sketcher, layout, earlier)
    norms = np.sqrt(members[..., -1])
    left_out = ~(norms < sketch_block.LARGEST_NORM)
    signed = members[..., :-1] * signs
    signed[left_out] = norms[left_out] = 0
    sums = np.add.reduceat(signed, firsts, 1)

    _, exponents = np.frexp(np.maximum(np.abs(sums).max(2), np.maximum.reduceat(norms, firsts, 1)))
    integers = np.rint(np.ldexp(sums, sketch_block.SUM_BITS - exponents[..., None])).astype("<i8", order="C")
    low_bytes = integers[..., None].view("u1")[..., : sketch_block.INTEGER_BYTES].reshape(*exponents.shape, -1)
    packed = np.concatenate((exponents.astype("<i2")[..., None].view("u1"), low_bytes), 2)

    steps = np.rint(sketch_block.STEPS_AN_OCTAVE * (np.repeat(exponents, sizes, 1) - np.log2(norms)))
    codes = np.where(left_out, sketch_block.LEFT_OUT, np.minimum(steps, sketch_block.NEGLIGIBLE))
    return packed.reshape(len(members), -1), codes.astype("u1")

"""Tells the part of a program that can change its numbers from the part that only reports them.

It errs toward "can": an unknown call has effects, and equal names are the same thing. It is still a heuristic, so its
answers order and fold suspects, and never decide a verdict.
"""

from __future__ import annotations

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher

from reprotrack.diff.source.symbols import Symbols
from reprotrack.diff.source.units import EVERY_OPTION, Cutter, Place, Unit

_MATCHED_UNITS = 3_000  # past this, matching in order is too slow


def parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def without_docstrings(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [
                item for item in body if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
            ]
    return ast.dump(tree)


class Program:
    def __init__(self, trees: Mapping[str, ast.Module], named: Iterable[str] = (), *, whole: bool = True) -> None:
        """`named` are names that reach the program from outside, such as a config's `_target_`.

        Of a program that is not `whole`, anything may be used by the part that is missing.
        """
        cutter = Cutter(Symbols(trees))
        for path, tree in trees.items():
            cutter.block(tree.body, Place(path))
        self.paths = frozenset(trees)
        self.units = cutter.units
        self.whole = whole
        self._needed = set(named)
        for unit in () if whole else self.units:
            self._needed.update(*unit.place.gates, (token for token in unit.gives if ":" not in token))
        self.live: set[Unit] = set()
        self._sweep()
        self.readers: dict[str, list[Unit]] = defaultdict(list)
        self.guarded: dict[Unit, list[Unit]] = defaultdict(list)
        for unit in self.units:
            if unit in self.live:
                for token in unit.reads:
                    self.readers[token].append(unit)
                if unit.place.guard:
                    self.guarded[unit.place.guard].append(unit)

    @property
    def passes_options_on(self) -> bool:
        """Whether all the options go somewhere at once, so that one may act without being named."""
        return EVERY_OPTION in self._needed

    def _sweep(self) -> None:
        waiting, settled = self.units, False
        while not settled:
            before = len(self.live)
            for unit in reversed(waiting):
                if self._matters(unit):
                    self._revive(unit)
            waiting, settled = [unit for unit in waiting if unit not in self.live], len(self.live) == before

    def _matters(self, unit: Unit) -> bool:
        wanted = unit.always or not self._needed.isdisjoint(unit.gives)
        if not wanted or (unit.caller and unit.caller not in self.live):
            return False
        return not any(self._needed.isdisjoint(gate) for gate in unit.place.gates)

    def _revive(self, unit: Unit | None) -> None:
        while unit and unit not in self.live:
            self.live.add(unit)
            self._needed |= unit.reads
            unit = unit.place.guard

    def live_in(self, path: str) -> list[Unit]:
        return [unit for unit in self.units if unit.place.path == path and unit in self.live]


def _text(unit: Unit) -> str:
    depth, guard = 0, unit.place.guard
    while guard:
        depth, guard = depth + 1, guard.place.guard
    return f"{unit.place.scope} {depth} {unit.place.branch} {unit.kind} {[ast.dump(node) for node in unit.nodes]}"


def changed_units(before: list[Unit], after: list[Unit]) -> tuple[list[Unit], list[Unit]]:
    """The units of each side that the other lacks, or has in another place."""
    a, b = [_text(unit) for unit in before], [_text(unit) for unit in after]
    if a == b:
        return [], []
    matcher = SequenceMatcher(None, a, b, autojunk=max(len(a), len(b)) > _MATCHED_UNITS)
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    return (
        [unit for _, start, end, _, _ in changes for unit in before[start:end]],
        [unit for _, _, _, start, end in changes for unit in after[start:end]],
    )

"""Where a program uses an option, a variable or a file, and what the code there is about."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from reprotrack.diff.source.calls import dotted
from reprotrack.diff.source.program import Program
from reprotrack.diff.source.units import Unit

_HOPS = 4
_UNITS_A_HOP = 40


def _chain(node: ast.AST) -> tuple[tuple[str, ...], ast.AST]:
    """`cfg["optim"].get("lr")` gives ("optim", "lr") and the node `cfg`."""
    key: ast.AST | None = None
    if isinstance(node, ast.Attribute):
        keys, root = _chain(node.value)
        return (*keys, node.attr), root
    if isinstance(node, ast.Subscript):
        key, owner = node.slice, node.value
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop"):
        key, owner = next(iter(node.args), None), node.func.value
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        keys, root = _chain(owner)
        return (*keys, key.value), root
    return (), node


def _chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    keys, root = _chain(node)
    if isinstance(node, ast.Call) and not keys and isinstance(node.func, ast.Attribute):
        children = [node.func.value, *node.args, *node.keywords]  # the method's name is no key
    else:
        children = list(ast.iter_child_nodes(node))
        if keys:
            yield keys
            children = [root, *(node.args[1:] if isinstance(node, ast.Call) else ())]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield (node.value,)
    for child in children:
        yield from _chains(child)


def names_in(unit: Unit) -> Iterator[str]:
    """What a unit calls and what it sets."""
    yield unit.kind.partition(" ")[2]
    yield from (token.rpartition(":")[2] for token in unit.gives if unit.kind != "return")
    for node in (node for top in unit.nodes for node in ast.walk(top)):
        if isinstance(node, ast.Call):
            yield dotted(node.func)
        elif isinstance(node, ast.keyword):
            yield node.arg or ""
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node)
        elif isinstance(node, ast.Attribute) and dotted(node).startswith(("torch.", "nn.", "F.")):
            yield dotted(node)


class Usage:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._mentions: dict[str, list[tuple[tuple[str, ...], Unit]]] = defaultdict(list)
        self._locals: dict[str, list[Unit]] = defaultdict(list)
        self._bodies: dict[str, list[Unit]] = defaultdict(list)
        for unit in program.units:
            nodes = (node for top in unit.nodes if unit.place.variables for node in ast.walk(top))
            for name in {node.id for node in nodes if isinstance(node, ast.Name)} & unit.place.variables:
                self._locals[name].append(unit)
            if unit in program.live:
                self._bodies[unit.place.function].append(unit)
            for keys in (keys for node in unit.nodes if unit.kind != "option" for keys in _chains(node)):
                for key in set(keys):
                    self._mentions[key].append((keys, unit))

    def of_key(self, key: tuple[str, ...]) -> list[Unit]:
        """The units that read this nested key, or a whole group that holds it."""
        found = []
        for depth, name in enumerate(key):
            for keys, unit in self._mentions.get(name, ()):
                at = keys.index(name)
                elsewhere = depth and at and keys[at - 1] != key[depth - 1] and keys[at - 1] not in ("cfg", "config")
                if not elsewhere and (depth == len(key) - 1 or at == len(keys) - 1):
                    found.append(unit)
        # Tools such as click and `main(**vars(args))` turn an option into a parameter.
        return found or self._locals.get(key[-1], [])

    def of_file(self, path: str) -> list[Unit]:
        name = PurePath(path).name
        texts = [text for text in self._mentions if text == name or text.endswith(f"/{name}")]
        return [unit for text in texts for _, unit in self._mentions[text]]

    def declares(self, option: str) -> bool:
        return any(unit.kind == "option" and f".{option}" in unit.gives for unit in self.program.units)

    def calls(self) -> set[str]:
        """The last part of every name that live code calls, and "set" for a set's literal."""
        nodes = [node for unit in self.program.live for top in unit.nodes for node in ast.walk(top)]
        called = {dotted(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
        return called | {"set" for node in nodes if isinstance(node, ast.Set | ast.SetComp)}

    def downstream(self, units: Iterable[Unit]) -> Iterator[list[Unit]]:
        """These units, then for a few hops those that read what they give, run under them or are called by them."""
        hop = list(dict.fromkeys(units))
        seen = set(hop)
        for _ in range(_HOPS):
            yield hop
            readers = [
                unit for done in hop for token in sorted(done.gives) for unit in self.program.readers.get(token, ())
            ]
            under = [unit for done in hop if done.kind != "for" for unit in self.program.guarded.get(done, ())]
            called = (name for done in hop if done.kind == "call" for name in sorted(done.reads))
            under += (unit for name in called for unit in self._bodies.get(name, ()))
            hop = [unit for unit in dict.fromkeys(readers + under) if unit not in seen][:_UNITS_A_HOP]
            seen.update(hop)

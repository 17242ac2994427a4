"""The functions that the user's files define, and which of them have effects."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from reprotrack.diff.source.calls import dotted, is_output, is_value, iterates_loader

Function = ast.FunctionDef | ast.AsyncFunctionDef
_GROWING = ("append", "extend", "add", "update", "setdefault", "clear")
_CONTAINERS = ("list", "dict", "set", "defaultdict", "deque", "Counter")


def parameters(function: Function) -> list[ast.arg]:
    arguments = function.args
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]


def root_name(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


def _is_plain(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Call):
        return dotted(value.func).rpartition(".")[2] in _CONTAINERS
    return isinstance(value, ast.Constant | ast.List | ast.Dict | ast.JoinedStr)


def _bindings(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for target in node.targets if isinstance(node, ast.Assign) else ():
        value = node.value  # type: ignore[attr-defined]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            yield from zip(target.elts, value.elts, strict=False)
        else:
            yield target, value


class Symbols:
    """Names are matched across files without following imports, and a name defined twice is treated as unknown."""

    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        self._modules = {PurePath(path).stem for path in trees} | {"self"}
        self._functions: dict[str, list[Function]] = defaultdict(list)
        self._constructors: dict[str, list[Function]] = defaultdict(list)
        self._quiet: dict[Function, bool] = {}
        self.plain: set[str] = set()  # counters, lists and dicts: changing one in place changes no tensor
        self.namespaces: set[str] = set()  # what parse_args returned
        called = set()
        for node in (node for tree in trees.values() for node in ast.walk(tree)):
            if isinstance(node, Function):
                self._functions[node.name].append(node)
            elif isinstance(node, ast.ClassDef):
                methods = [item for item in node.body if isinstance(item, Function) and item.name == "__init__"]
                self._constructors[node.name] += methods
            elif isinstance(node, ast.Call):
                called.add(dotted(node.func))
            for target, value in _bindings(node):
                if _is_plain(value) and dotted(target):
                    self.plain.add(dotted(target))
                elif isinstance(value, ast.Call) and dotted(value.func).endswith("parse_args") and dotted(target):
                    self.namespaces.add(dotted(target))
        # What a program saves and loads again is no mere output.
        self._round_trips = {name.replace(".load", ".save") for name in called & {"torch.load", "np.load"}}

    def _definitions(self, call: ast.Call) -> tuple[str, list[Function]]:
        owner, dot, name = dotted(call.func).rpartition(".")
        if dot and owner not in self._modules:
            return name, []
        return name, self._functions.get(name, []) + self._constructors.get(name, [])

    def callee(self, call: ast.Call) -> tuple[str, Function] | None:
        """The one user's function or constructor that a call can mean, and the name it goes by."""
        name, found = self._definitions(call)
        return (name, found[0]) if len(found) == 1 else None

    def is_quiet(self, call: ast.Call, *, statement: bool = False) -> bool:
        """Whether the call itself, its arguments aside, leaves the numbers alone."""
        if found := self._definitions(call)[1]:
            return all(map(self.has_no_effect, found))
        name = dotted(call.func)
        return (is_output(name) and name not in self._round_trips) or (not statement and is_value(name))

    def grown(self, call: ast.Call) -> ast.expr | None:
        """The list or dict that a call adds to."""
        if isinstance(call.func, ast.Attribute) and call.func.attr in _GROWING:
            container = root_name(call.func.value)
            return container if dotted(container) in self.plain else None
        return None

    def effects(self, node: ast.AST) -> Iterator[ast.expr]:
        """The outermost parts of an expression that may change the numbers."""
        loops = node.generators if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.SetComp) else ()
        if isinstance(node, ast.expr) and (
            (isinstance(node, ast.Call) and not self.is_quiet(node))
            or isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
            or any(iterates_loader(loop.iter) for loop in loops)
        ):
            yield node
        else:
            for child in ast.iter_child_nodes(node):
                yield from self.effects(child)

    def has_no_effect(self, function: Function) -> bool:
        if function not in self._quiet:
            self._quiet[function] = False  # what recursion sees
            own = {dotted(target) for node in ast.walk(function) for target, _ in _bindings(node)} & self.plain
            own = {name for name in own if "." not in name}
            self._quiet[function] = not any(self._acts(node, own) for node in ast.walk(function))
        return self._quiet[function]

    def _acts(self, node: ast.AST, own: set[str]) -> bool:
        if isinstance(node, ast.Call):
            container = self.grown(node)
            return not (self.is_quiet(node) or (container and dotted(container) in own))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return not (self.is_quiet(node.value, statement=True) or self.grown(node.value))
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return dotted(root_name(node)) not in own
        if isinstance(node, ast.AugAssign):
            return dotted(root_name(node.target)) not in own
        if isinstance(node, ast.For | ast.comprehension):
            return iterates_loader(node.iter)
        return isinstance(node, ast.Global | ast.Nonlocal | ast.Import | ast.ImportFrom | ast.Yield | ast.YieldFrom)

"""Cuts source into units: a simple statement, the head of a compound one, or an argument of a user's function.

Units are linked by tokens. `x` is a module-level name in any file, `f:x` a variable of function f, `.x` an attribute
or a string, and `*` stands for every option, as in `vars(args)`.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from reprotrack.diff.source.calls import dotted, iterates_loader
from reprotrack.diff.source.symbols import Function, Symbols, parameters, root_name

EVERY_OPTION = "*"
_OPTIONS = re.compile(r"(.*\.)?(args|options|flags|cfg|conf|config|hp|hparams|settings)", re.IGNORECASE)
_TEXT_ONLY = ("help", "metavar", "description", "epilog")


@dataclass(frozen=True)
class Place:
    path: str
    scope: tuple[str, ...] = ()  # the classes and functions around it
    function: str = ""  # the owner of its variables
    variables: frozenset[str] = frozenset()
    gates: tuple[frozenset[str], ...] = ()  # it runs only if a token of each is needed
    guard: Unit | None = None  # the head of the statement that holds it
    branch: str = ""
    in_class: bool = False


@dataclass(eq=False)
class Unit:
    place: Place
    kind: str
    nodes: tuple[ast.AST, ...]
    gives: frozenset[str]
    always: bool  # it matters whether or not anything reads what it gives
    caller: Unit | None = None  # of an argument
    reads: set[str] = field(default_factory=set)


def _any_name(name: str) -> frozenset[str]:
    return frozenset({name, f".{name}"})


def _variables(function: Function) -> frozenset[str]:
    nodes = list(ast.walk(function))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return frozenset((stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - declared)


def _token(place: Place, name: str) -> str:
    return f"{place.function}:{name}" if name in place.variables else name


def _option_name(call: ast.Call) -> str | None:
    """The attribute that `add_argument` defines."""
    if not dotted(call.func).endswith(".add_argument"):
        return None
    given = [keyword.value for keyword in call.keywords if keyword.arg == "dest"] or call.args
    names = [node.value for node in given if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    chosen = next((name for name in names if name.startswith("--")), names[0] if names else None)
    return chosen and chosen.lstrip("-").replace("-", "_")


class Cutter:
    """Takes the trees apart as it goes."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.units: list[Unit] = []

    def block(self, body: Iterable[ast.stmt], place: Place) -> None:
        for statement in body:
            self._statement(statement, place)

    def _add(
        self, place: Place, kind: str, nodes: Iterable[ast.AST], gives: Iterable[str] = (), always: bool = False
    ) -> Unit:
        nodes = tuple(nodes)
        acts = any(True for node in nodes for _ in self._symbols.effects(node))
        unit = Unit(place, kind, nodes, frozenset(gives), always or acts)
        self.units.append(unit)
        for node in nodes:
            self._read(node, unit)
        return unit

    def _read(self, node: ast.AST, unit: Unit) -> None:
        if isinstance(node, ast.Call):
            self._split_arguments(node, unit)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            unit.reads.add(_token(unit.place, node.id))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            unit.reads.add(EVERY_OPTION if node.attr == "__dict__" else f".{node.attr}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and unit.kind != "option":
            unit.reads.add(f".{node.value.rpartition('.')[2]}")
        for child in ast.iter_child_nodes(node):
            self._read(child, unit)

    def _split_arguments(self, call: ast.Call, unit: Unit) -> None:
        """Makes each argument of a user's function an assignment to its parameter."""
        name, function = self._symbols.callee(call) or ("", None)
        if function and not function.decorator_list and not any(isinstance(arg, ast.Starred) for arg in call.args):
            names = [parameter.arg for parameter in parameters(function) if parameter.arg not in ("self", "cls")]
            given = [*zip(names, call.args, strict=False), *((item.arg or "", item.value) for item in call.keywords)]
            nested = name in unit.place.variables or not function.name or function.col_offset > 4
            if not nested and len(call.args) <= len(names) and all(parameter in names for parameter, _ in given):
                call.args, call.keywords = [], []
                for parameter, value in given:
                    self._add(unit.place, f"argument {parameter}", [value], [f"{name}:{parameter}"]).caller = unit
                return
        if dotted(call.func).endswith(("add_argument", "ArgumentParser")):
            call.keywords = [keyword for keyword in call.keywords if keyword.arg not in _TEXT_ONLY]
        whole = [keyword.value for keyword in call.keywords if not (function and keyword.arg)]
        passed = {dotted(value) for value in whole + ([] if function else call.args)}
        if any(_OPTIONS.fullmatch(text) or text in self._symbols.namespaces for text in passed):
            unit.reads.add(EVERY_OPTION)

    def _targets(self, targets: Iterable[ast.expr], place: Place, *, in_place: bool = False) -> set[str] | None:
        """The tokens that an assignment gives; None if it may change something that we cannot follow."""
        tokens: set[str] = set()
        for target in targets:
            root = root_name(target)
            if isinstance(target, ast.Tuple | ast.List):
                inner = self._targets(target.elts, place)
                if inner is None:
                    return None
                tokens |= inner
            elif (in_place or root is not target) and dotted(root) not in self._symbols.plain:
                return None
            elif isinstance(root, ast.Name) and not place.in_class:
                tokens |= {_token(place, root.id)} if root.id in place.variables else _any_name(root.id)
            else:
                return None
        return tokens

    def _assignment(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign, place: Place) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        gives = self._targets(targets, place, in_place=isinstance(node, ast.AugAssign))
        values = [node.value] if node.value else []
        kind = type(node.op).__name__ if isinstance(node, ast.AugAssign) else "assign"
        stored = {f".{target.attr}" for target in targets if isinstance(target, ast.Attribute)}
        unit = self._add(place, kind, [*targets, *values], stored if gives is None else gives, gives is None)
        if gives is None and isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            unit.reads.add(_token(place, node.target.id))

    def _expression(self, value: ast.expr, place: Place) -> None:
        if isinstance(value, ast.Call):
            container = self._symbols.grown(value)
            if option := _option_name(value):
                call = ast.Tuple([*value.args, *(item for item in value.keywords if item.arg not in _TEXT_ONLY)])  # type: ignore[list-item]
                self._add(place, "option", [call], [f".{option}", EVERY_OPTION])
                return
            if container and (gives := self._targets([container], place)):
                self._add(place, "grow", [*value.args, *value.keywords], gives)
                return
            if not self._symbols.is_quiet(value, statement=True):
                self._add(place, "call", [value], always=True)
                return
        for effect in list(self._symbols.effects(value)):
            self._add(place, "call", [effect], always=True)
        if not isinstance(value, ast.Constant):
            self.units.append(Unit(place, "output", (value,), frozenset(), False))

    def _import(self, node: ast.Import | ast.ImportFrom, place: Place) -> None:
        for alias in node.names:
            module = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or alias.name)
            loaded = any(unit.kind == f"import {module}" for unit in self.units[-len(node.names) :])
            if module.partition(".")[0] not in sys.stdlib_module_names and not loaded:
                self._add(place, f"import {module}", [], always=True)
            bound = (alias.asname or alias.name).partition(".")[0]
            unit = self._add(place, f"bind {bound} {module} {alias.name}", [], [bound], always=alias.name == "*")
            unit.reads.add(alias.name)

    def _function(self, node: Function, place: Place) -> None:
        name = place.scope[-1] if place.in_class and node.name == "__init__" else node.name
        # A library may call any method by its name, and a decorator may register any function.
        gate = () if place.in_class or node.decorator_list else (_any_name(node.name),)
        inner = Place(
            place.path,
            (*place.scope, node.name),
            place.function or name,
            place.variables | _variables(node),
            place.gates + gate,
            place.guard,
        )
        self._add(inner, "def", node.decorator_list, always=bool(node.decorator_list))
        positional = [*node.args.posonlyargs, *node.args.args]
        defaults = [
            *zip(reversed(positional), reversed(node.args.defaults), strict=False),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        for parameter, value in defaults:
            if value:
                self._add(inner, f"default {parameter.arg}", [value], [_token(inner, parameter.arg)])
        for number, parameter in enumerate(positional if place.in_class or place.function else ()):
            self._add(inner, f"parameter {number} {parameter.arg}", [], [_token(inner, parameter.arg)])
        self.block(node.body, inner)

    def _compound(self, node: ast.stmt, head: Unit, place: Place) -> None:
        for branch in ("body", "orelse", "finalbody"):
            self.block(getattr(node, branch, ()), replace(place, guard=head, branch=branch))
        for number, part in enumerate([*getattr(node, "handlers", ()), *getattr(node, "cases", ())]):
            tests = [getattr(part, name, None) for name in ("type", "pattern", "guard")]
            case = self._add(replace(place, guard=head), f"case {number}", filter(None, tests))
            self.block(part.body, replace(place, guard=case, branch="body"))

    def _statement(self, node: ast.stmt, place: Place) -> None:
        if isinstance(node, ast.Expr):
            self._expression(node.value, place)
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            self._assignment(node, place)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, place)
        elif isinstance(node, Function):
            self._function(node, place)
        elif isinstance(node, ast.ClassDef):
            gate = () if node.decorator_list else (_any_name(node.name),)
            inner = replace(place, scope=(*place.scope, node.name), gates=place.gates + gate, in_class=True)
            self._add(inner, "class", [*node.decorator_list, *node.bases, *node.keywords], always=True)
            self.block(node.body, inner)
        elif isinstance(node, ast.If | ast.While):
            self._compound(node, self._add(place, type(node).__name__.lower(), [node.test]), place)
        elif isinstance(node, ast.For | ast.AsyncFor):
            gives = self._targets([node.target], place)
            head = self._add(place, "for", [node.target, node.iter], gives or (), iterates_loader(node.iter))
            self._compound(node, head, place)
        elif isinstance(node, ast.With | ast.AsyncWith):
            gives = self._targets((item.optional_vars for item in node.items if item.optional_vars), place)
            # The name of a file object is reused from one block to the next, so its block alone decides.
            opens = all(dotted(getattr(item.context_expr, "func", item)).endswith("open") for item in node.items)
            self._compound(node, self._add(place, "with", node.items, () if opens else gives or ()), place)
        elif hasattr(node, "handlers") or isinstance(node, ast.Match):
            self._compound(node, self._add(place, "try", [node.subject] if isinstance(node, ast.Match) else []), place)
        elif isinstance(node, ast.Assert):
            self._expression(ast.Tuple([node.test]), place)
        elif isinstance(node, ast.Return):
            self._add(place, "return", [node], _any_name(place.scope[-1]) if place.scope else (), always=True)
        elif not isinstance(node, ast.Pass):
            self._add(place, type(node).__name__.lower(), [node], always=True)

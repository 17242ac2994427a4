"""Names for the user's modules, parameters and buffers. Nothing is stored on them, and no module is kept alive."""

from __future__ import annotations

import re
import sys
import weakref
from collections import Counter
from functools import cache
from typing import Any

from reprotrack.observed.origins import is_ours
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.sites import MAIN_MODEL, Site

# Wrappers take the name of what they wrap, so that a run with one aligns with a run without.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_WRAPPER_PATHS = re.compile(r"(?:^|\.)_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)(?=\.|$)")

# Unique among live objects, as `id` is. `id` is an audit event, and slow once the facts' audit hook is in place.
key_of = object.__hash__

# (name, the module's own dict, key). Read through the dict, since buffers and sharded parameters get replaced.
Holder = tuple[str, dict[str, Any], str]


class Part:
    """A module under one name. Each pair of taps is indexed by `no_grad`."""

    __slots__ = ("arguments", "inner", "inputs", "model", "name", "outer", "passes_on")

    def __init__(self, name: str, model: Model | None, *, passes_on: bool = False) -> None:
        self.name, self.model = name, model
        self.passes_on = passes_on  # a plain Sequential: its output is its last child's
        self.inputs = [Tap(Site("input", name, "", no_grad)) for no_grad in (False, True)]
        self.outer = [Tap(Site("forward", name, "", no_grad)) for no_grad in (False, True)]
        self.inner = [Tap(Site("forward", name, "", no_grad, detail=True)) for no_grad in (False, True)]
        self.arguments = [Tap(Site("argument", name, "", no_grad, detail=True)) for no_grad in (False, True)]


class Model:
    """An outermost module that has parameters or buffers."""

    def __init__(self, name: str, top: Any) -> None:
        self.name = name
        self.top = weakref.ref(top, self._forget)
        self.parameters: list[Holder] = []
        self.buffers: list[Holder] = []
        self.parts: dict[str, Part] = {}
        self.borrowed: list[Model] = []  # models, met earlier, that this one holds
        self.unborn: list[Holder] | None = None  # not yet recorded as `init`; None until the first call
        self.replicated = False

    def _forget(self, _: object) -> None:
        self.parameters, self.buffers, self.unborn = [], [], []

    def path(self, within: str) -> str:
        within = _WRAPPER_PATHS.sub("", within).lstrip(".")
        if not within:
            return self.name
        return within if self.name == MAIN_MODEL else f"{self.name}.{within}"


def _wrapper_kind(module: Any) -> str | None:
    return next((kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)


def has_state(module: Any) -> bool:
    return any(inner._parameters or inner._buffers for inner in module.modules())


class Parts:
    def __init__(self, torch: Any) -> None:
        self.known: dict[int, Part] = {}
        self.classes: set[str] = set()
        self.wrappers: set[str] = set()
        self.tap = cache(Tap)
        self._nn = torch.nn
        self._references: dict[int, weakref.ref[Any]] = {}
        self._stateless: dict[str, Part] = {}
        self._names: Counter[str] = Counter()
        self._models: weakref.WeakKeyDictionary[Model, None] = weakref.WeakKeyDictionary()  # in order of appearance

    def discover(self, module: Any, running: Part | None) -> Part:
        """Names a module that is being called for the first time, inside `running` or outermost."""
        if kind := _wrapper_kind(module):
            self.wrappers.add(kind)
            inner = getattr(module, _WRAPPERS[kind])
            part = self.known.get(key_of(inner)) or self.discover(inner, running)
            if kind == "DistributedDataParallel" and part.model:
                part.model.replicated = not module.parameters_to_ignore
            return self._register(module, part)
        if running is None and (owner := self._owner(module)) is not None:
            known = self.known.get(key_of(owner))
            self.scan(known.model if known and known.model else self._new_model(owner))
        elif running and running.model and has_state(module):
            self.scan(running.model)  # added since the last look
        if key_of(module) not in self.known:
            if any((m._parameters or m._buffers) and key_of(m) not in self.known for m in module.modules()):
                self.scan(self._new_model(module))
            else:
                self._name_stateless(module, running)
        return self.known[key_of(module)]

    def scan(self, model: Model) -> None:
        top = model.top()
        if top is None:
            return
        model.parameters, model.buffers = [], []
        seen: set[int] = set()
        for path, module in top.named_modules():
            name = model.path(path)
            part = self.known.get(key_of(module))
            if part and part.model and part.model is not model:
                if part.model not in model.borrowed:
                    model.borrowed.append(part.model)
                continue
            if part is None:
                self.classes.add(type(module).__name__)
                if name not in model.parts:
                    model.parts[name] = Part(name, model, passes_on=self._passes_on(module))
                self._register(module, model.parts[name])
            for holders, table in ((model.parameters, module._parameters), (model.buffers, module._buffers)):
                # A scripted module's tables only look like dicts.
                for key, tensor in table.items():
                    if tensor is None or id(tensor) not in seen:
                        seen.add(id(tensor))
                        holders.append((model.path(f"{path}.{key}"), table, key))

    def owners_of(self, parameters: list[Any]) -> list[Model]:
        wanted = set(map(key_of, parameters))
        return [
            model
            for model in list(self._models)
            if any(key in table and key_of(table[key]) in wanted for _, table, key in model.parameters)
        ]

    def _passes_on(self, module: Any) -> bool:
        return type(module) is self._nn.Sequential and len(module) > 0 and not module._forward_hooks

    def _new_model(self, top: Any) -> Model:
        kind = type(top).__name__
        if MAIN_MODEL not in self._names and any(module._parameters for module in top.modules()):
            kind = MAIN_MODEL
        self._names[kind] += 1
        model = Model(kind if self._names[kind] == 1 else f"{kind}#{self._names[kind]}", top)
        self._models[model] = None
        return model

    def _name_stateless(self, top: Any, running: Part | None) -> None:
        """By class alone, since a loss or an activation is often built anew for each call."""
        prefix = f"{running.name}.{type(top).__name__}" if running else type(top).__name__
        for path, module in top.named_modules():
            if key_of(module) not in self.known:
                name = f"{prefix}.{path}" if path else prefix
                if name not in self._stateless:
                    self._stateless[name] = Part(name, None)
                self.classes.add(type(module).__name__)
                self._register(module, self._stateless[name])

    def _owner(self, module: Any) -> Any:
        """The module whose method, such as `training_step` or `generate`, is calling one of its own parts."""
        frame: Any = sys._getframe()
        while frame and (is_ours(frame) or frame.f_globals.get("__name__", "").startswith("torch.")):
            frame = frame.f_back
        owner = None
        for _ in range(4):
            if frame is None:
                break
            if frame.f_code.co_varnames[:1] == ("self",):
                caller: Any = frame.f_locals.get("self")
                is_module = issubclass(type(caller), self._nn.Module) and "_modules" in vars(caller)
                if is_module and not _wrapper_kind(caller) and any(inner is module for inner in caller.modules()):
                    owner = caller
            frame = frame.f_back
        return owner if owner is not None and has_state(owner) else None

    def _register(self, module: Any, part: Part) -> Part:
        key = key_of(module)

        def forget(_: object) -> None:
            self.known.pop(key, None)
            self._references.pop(key, None)

        self.known[key], self._references[key] = part, weakref.ref(module, forget)
        return part

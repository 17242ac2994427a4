"""Names for the user's modules, parameters and buffers. Nothing is stored on them, and no module is kept alive."""

from __future__ import annotations

import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from reprotrack.observed.heap import locals_of
from reprotrack.observed.origins import is_ours
from reprotrack.observed.torch import compat
from reprotrack.observed.torch.digester import Tapped
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.sites import MAIN_MODEL, WEIGHABLE_LOSSES, Site

_WRAPPER_PATHS = re.compile(rf"(?:^|\.)(?:{'|'.join(compat.WRAPPER_PATH_PARTS)})(?=\.|$)")
_OWNER_FRAMES = 4  # how far above a call its owner's method may be
RETURN_WRAPPER = "record_return"  # stands around `generate` and its like, and does not count among those frames

# Unique among live objects, as `id` is. `id` is an audit event, and slow once the facts' audit hook is in place.
key_of = object.__hash__


class StatePlace(NamedTuple):
    """Where a parameter or buffer is. It is read through its module's table each time, since torch replaces buffers and
    sharded parameters. Pruning and parametrization remove the key.
    """

    name: str
    table: dict[str, Any]
    key: str


class NamedModule:
    """A module's name, and the taps of its sites. Each list holds two taps, indexed by whether gradients are off."""

    __slots__ = ("arguments", "inner_outputs", "inputs", "model", "name", "outer_outputs", "passes_on")

    def __init__(self, name: str, model: NamedModel | None, *, passes_on: bool = False) -> None:
        self.name = name
        self.model = model
        self.passes_on = passes_on  # a plain Sequential: its output is its last child's
        # When it is called outermost:
        self.inputs = _taps("input", name, detail=False)
        self.outer_outputs = _taps("forward", name, detail=False)
        # When another module calls it:
        self.arguments = _taps("argument", name, detail=True)
        self.inner_outputs = _taps("forward", name, detail=True)


def _taps(phase: str, name: str, *, detail: bool) -> list[Tap]:
    return [Tap(Site(phase, name, no_grad=no_grad, detail=detail)) for no_grad in (False, True)]


class NamedModel:
    """An outermost module that has parameters or buffers."""

    def __init__(self, name: str, top: Any, on_gone: Callable[[], None]) -> None:
        self.name = name
        self._on_gone = on_gone
        self.top = weakref.ref(top, self._forget)
        self.parameters: list[StatePlace] = []
        self.buffers: list[StatePlace] = []
        self.modules: dict[str, NamedModule] = {}
        self.borrowed: list[NamedModel] = []  # models, met earlier, that this one holds
        self.awaiting_init: list[StatePlace] | None = None  # not yet recorded as `init`; None until the first call
        self.replicated = False  # every rank should hold the same parameters

    def _forget(self, _: object) -> None:
        self.parameters = []
        self.buffers = []
        self.awaiting_init = []
        self._on_gone()

    def drop_state_of(self, module: Any) -> None:
        """For a layer that was taken out of the model, and is being freed."""
        tables = compat.own_parameters(module), compat.own_buffers(module)
        self.parameters = [place for place in self.parameters if place.table is not tables[0]]
        self.buffers = [place for place in self.buffers if place.table is not tables[1]]

    def outline(self) -> tuple[object, ...]:
        """Changes when a scan would list other places, and is much quicker than one."""
        top = self.top()
        modules = () if top is None else top.modules()
        return tuple(
            (key_of(one), *compat.own_parameters(one).keys(), *compat.own_buffers(one).keys()) for one in modules
        )

    def name_of(self, path: str) -> str:
        """For the path of a module, parameter or buffer within this model."""
        path = _WRAPPER_PATHS.sub("", path).lstrip(".")
        if not path:
            return self.name
        if self.name == MAIN_MODEL:
            return path
        return f"{self.name}.{path}"


def numbered(name: str, earlier: Counter[str]) -> str:
    """Counts one more of that name: "Critic", then "Critic#2"."""
    earlier[name] += 1
    return name if earlier[name] == 1 else f"{name}#{earlier[name]}"


def wrapper_kind(module: Any) -> str | None:
    for kind in type(module).__mro__:
        if kind.__name__ in compat.MODEL_WRAPPERS:
            return kind.__name__
    return None


def _has_own_state(module: Any) -> bool:
    return bool(compat.own_parameters(module) or compat.own_buffers(module))


def _has_state(module: Any) -> bool:
    return any(map(_has_own_state, module.modules()))


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.")


class ModuleNames:
    """Names each module when it is first called, such that two runs of one script give the same names.

    - The first model with parameters is "(model)", and its modules go by their paths. Later models go by their class.
    - A module without state that belongs to no model goes by its class alone, since a loss or an activation is often
      built anew for each call.
    - A wrapper such as DDP has the name of what it wraps, so that a run with one aligns with a run without.
    - A module keeps its first name for life, also when another model holds it later.
    """

    def __init__(self, torch: Any) -> None:
        self.known: dict[int, NamedModule] = {}  # by `key_of` the living modules
        self.classes: set[str] = set()
        self.met_compiled_model = False
        self.met_further_loss = False  # until a reader resets it
        self.on_model_gone: Callable[[], None] = lambda: None
        self.tap = lru_cache(maxsize=None)(Tap)  # one for each site
        self._nn = torch.nn
        self._references: dict[int, weakref.ref[Any]] = {}
        self._collected: set[int] = set()  # the garbage collector clears weak references before it runs finalizers
        self._stateless: dict[str, NamedModule] = {}
        self._model_names: Counter[str] = Counter()
        # In order of appearance.
        self._models: weakref.WeakKeyDictionary[NamedModel, None] = weakref.WeakKeyDictionary()

    def tapped(self, phase: str, places: list[StatePlace]) -> Tapped:
        """The tensors that are in these places now."""
        return [(self.tap(Site(phase, name)), table[key]) for name, table, key in places if key in table]

    def living(self) -> list[Any]:
        modules = [reference() for reference in list(self._references.values())]
        return [module for module in modules if module is not None]

    def release(self, module: Any) -> bool:
        """For a module that is being freed. Says whether it had a name."""
        key = key_of(module)
        self._references.pop(key, None)
        named = self.known.pop(key, None)
        if named and named.model and compat.is_initialized(module) and _has_own_state(module):
            named.model.drop_state_of(module)
        was_named = named is not None or key in self._collected
        self._collected.discard(key)
        return was_named

    def discover(self, module: Any, running: NamedModule | None) -> NamedModule:
        """Names a module that is being called for the first time, inside `running` or outermost."""
        kind = wrapper_kind(module)
        if kind:
            return self._discover_wrapper(module, kind, running)
        if running is None:
            self._scan_owner(module)
        elif running.model and _has_state(module):
            self.scan(running.model)  # the module may have been added since the last scan
        if key_of(module) not in self.known:
            if self._is_further_loss(module):
                self.met_further_loss = True
                self._model_names[type(module).__name__] += 1
                self._name_stateless(module, None)
            elif any(_has_own_state(inner) and key_of(inner) not in self.known for inner in module.modules()):
                self.scan(self._new_model(module))
            else:
                self._name_stateless(module, running)
        return self.known[key_of(module)]

    def _is_further_loss(self, module: Any) -> bool:
        """One without class weights, after the first of its class. Scripts and transformers build one for each call."""
        kind = type(module).__name__
        if kind not in WEIGHABLE_LOSSES or kind not in self._model_names:
            return False
        return not compat.own_state(module) and not compat.child_modules(module)

    def _discover_wrapper(self, wrapper: Any, kind: str, running: NamedModule | None) -> NamedModule:
        inner = getattr(wrapper, compat.MODEL_WRAPPERS[kind])
        named = self.known.get(key_of(inner)) or self.discover(inner, running)
        if kind == "OptimizedModule":
            self.met_compiled_model = True
        if kind == "DistributedDataParallel" and named.model:
            named.model.replicated = not wrapper.parameters_to_ignore
        self._register(wrapper, named)
        return named

    def scan(self, model: NamedModel) -> None:
        """Names the model's new modules, and lists its parameters and buffers again. A shared one is listed once."""
        top = model.top()
        if top is None:
            return
        model.parameters = []
        model.buffers = []
        seen: set[int] = set()

        def list_new(path: str, table: dict[str, Any], places: list[StatePlace]) -> None:
            for key, tensor in table.items():
                if tensor is None or key_of(tensor) not in seen:
                    seen.add(key_of(tensor))
                    places.append(StatePlace(model.name_of(f"{path}.{key}"), table, key))

        for path, module in top.named_modules():
            named = self.known.get(key_of(module))
            if named is None:
                self._name_within(model, path, module)
            elif named.model and named.model is not model:
                if named.model not in model.borrowed:
                    model.borrowed.append(named.model)
                continue
            list_new(path, compat.own_parameters(module), model.parameters)
            list_new(path, compat.own_buffers(module), model.buffers)

    def owners_of(self, parameters: list[Any]) -> list[NamedModel]:
        wanted = set(map(key_of, parameters))

        def holds_one(model: NamedModel) -> bool:
            return any(key in table and key_of(table[key]) in wanted for _, table, key in model.parameters)

        return list(filter(holds_one, list(self._models)))

    def _new_model(self, top: Any) -> NamedModel:
        name = type(top).__name__
        if MAIN_MODEL not in self._model_names and any(map(compat.own_parameters, top.modules())):
            name = MAIN_MODEL
        model = NamedModel(numbered(name, self._model_names), top, self.on_model_gone)
        self._models[model] = None
        return model

    def _name_within(self, model: NamedModel, path: str, module: Any) -> None:
        name = model.name_of(path)
        if name not in model.modules:
            passes_on = type(module) is self._nn.Sequential and len(module) > 0 and not compat.has_forward_hooks(module)
            model.modules[name] = NamedModule(name, model, passes_on=passes_on)
        self.classes.add(type(module).__name__)
        self._register(module, model.modules[name])

    def _name_stateless(self, top: Any, running: NamedModule | None) -> None:
        prefix = f"{running.name}.{type(top).__name__}" if running else type(top).__name__
        for path, module in top.named_modules():
            if key_of(module) not in self.known:
                name = f"{prefix}.{path}" if path else prefix
                if name not in self._stateless:
                    self._stateless[name] = NamedModule(name, None)
                self.classes.add(type(module).__name__)
                self._register(module, self._stateless[name])

    def _scan_owner(self, module: Any) -> None:
        owner = self._find_owner(module)
        if owner is None or not _has_state(owner):
            return
        named = self.known.get(key_of(owner))
        if named and named.model:
            self.scan(named.model)
        else:
            self.scan(self._new_model(owner))

    def _find_owner(self, module: Any) -> Any:
        """The outermost module whose method, such as `training_step` or `generate`, is calling one of its own."""
        frame: FrameType | None = sys._getframe()
        while frame and (is_ours(frame) or _is_torchs(frame)):
            frame = frame.f_back
        owner = None
        for _ in range(_OWNER_FRAMES):
            while frame and frame.f_code.co_name == RETURN_WRAPPER:
                frame = frame.f_back
            if frame is None:
                break
            if frame.f_code.co_varnames[:1] == ("self",):
                caller = locals_of(frame).get("self")
                if self._holds(caller, module):
                    owner = caller
            frame = frame.f_back
        return owner

    def _holds(self, caller: Any, module: Any) -> bool:
        if not issubclass(type(caller), self._nn.Module) or not compat.is_initialized(caller) or wrapper_kind(caller):
            return False
        return any(inner is module for inner in caller.modules())

    def _register(self, module: Any, named: NamedModule) -> None:
        key = key_of(module)

        def forget(_: object) -> None:
            self.known.pop(key, None)
            self._references.pop(key, None)
            self._collected.add(key)

        self.known[key] = named
        self._references[key] = weakref.ref(module, forget)

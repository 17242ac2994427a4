"""What is recorded of one optimizer: its options, and the parameters, gradients and buffers around its steps."""

from __future__ import annotations

import struct
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter, getitem, is_
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from reprotrack.observed.recorder.module_names import ModuleNames, NamedModel, key_of, numbered
from reprotrack.observed.torch.digester import Entries, Tapped
from reprotrack.observed.torch.taps import DigestPlan, Tap
from reprotrack.observed.torch.tensor_lists import TensorList
from reprotrack.schema.sites import PLAIN_VALUE, Form, Site

_DOUBLE = struct.Struct("<d")
_BITS = struct.Struct("<Q")
_GRADIENT = attrgetter("grad")
_SCALARS = (bool, int, float, str, type(None))
# Facts are noted for this many optimizers of a class, and groups of one. A loop may build one for every sample.
_MOST_NOTED = 8

# How many groups each optimizer was given. DeepSpeed shows it one of them at a time.
_given_groups: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def count_group(_result: None, optimizer: Any, /, *args: object, **kwargs: object) -> None:
    """After `add_param_group`."""
    _given_groups[optimizer] = len(optimizer.param_groups)


def parameters_of(optimizer: Any) -> list[Any]:
    parameters: list[Any] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and type(value[0]) in _SCALARS
    return type(value) in _SCALARS


def _plain_options(group: dict[str, Any]) -> dict[str, object]:
    return {key: value for key, value in group.items() if key not in ("lr", "param_names") and _is_plain(value)}


def _learning_rate(group: dict[str, Any]) -> float | None:
    """None also for a tensor, since reading its value could wait for the GPU."""
    rate = group.get("lr")
    return rate if isinstance(rate, (int, float)) else None


def _group_name(optimizer_name: str, number: int) -> str:
    return f"{optimizer_name}.group{number}" if number else optimizer_name


class _GroupOptions:
    """One parameter group's options. They rarely change, so their entries are made again only when they do."""

    def __init__(self, name: str) -> None:
        self._rate_plan = DigestPlan(Site("hyperparameter", name, "lr"), Form(PLAIN_VALUE, ()), 8, 0)
        self._options_plan = DigestPlan(Site("hyperparameter", name, "options"), Form("state", ()), 8, 0)
        self._values: list[object] = []
        self._entries: Entries = []

    def entries(self, group: dict[str, Any]) -> Entries:
        if len(group) == len(self._values) and all(map(is_, group.values(), self._values)):
            return self._entries
        self._values = list(group.values())
        self._entries = []
        rate = _learning_rate(group)
        if rate is not None:
            (bits,) = _BITS.unpack(_DOUBLE.pack(rate))
            self._entries += self._rate_plan, bits, None, None
        text = repr(sorted(_plain_options(group).items()))
        self._entries += self._options_plan, xxh3_64_intdigest(text.encode()), None, None
        return self._entries


class NamedTensor(NamedTuple):
    name: str
    tensor: Any


class UpdatedTensors:
    """What to record around one optimizer's step, given the models that ran since the last.

    It is worked out once and used for many steps. Parameters are those of all these models, also frozen ones. Gradients
    are those of the optimizer's own parameters.
    """

    def __init__(
        self,
        names: ModuleNames,
        own: list[Any],
        optimizer_name: str,
        ran: Iterable[NamedModel],
        *,
        buffers: bool,
        added: bool,
    ) -> None:
        """`own` are the optimizer's parameters."""
        self._names = names
        self._added = added
        self._parameters = own
        # A second optimizer often steps right after the first, with no call of its model in between.
        models = list(dict.fromkeys([*ran, *names.owners_of(own)]))
        places: list[tuple[Site, dict[str, Any], str]] = []  # as in a StatePlace, with a site for the name
        for model in models:
            names.scan(model)
            for name, table, key in model.parameters:
                places.append((Site("parameter", name, replicated=model.replicated), table, key))
        sites = {key_of(table[key]): site for site, table, key in places}
        if buffers:
            places += [(Site("buffer", name), table, key) for model in models for name, table, key in model.buffers]

        # Parameters of no module that ran: bare tensors, or those of a model inside a compiled function.
        self.loose: list[NamedTensor] = []
        for number, tensor in enumerate(own):
            if key_of(tensor) not in sites:
                self.loose.append(NamedTensor(f"{optimizer_name}.param{number}", tensor))
        sites.update({key_of(tensor): Site("parameter", name) for name, tensor in self.loose})
        self._loose_values = [tensor for _, tensor in self.loose]
        self._tables = [table for _, table, _ in places]
        self._keys = [key for _, _, key in places]
        loose_taps = [self._tap(Site("parameter", name)) for name, _ in self.loose]
        self.value_taps = TensorList(loose_taps + [self._tap(site) for site, _, _ in places])

        self._own = [NamedTensor(sites[key_of(tensor)].name, tensor) for tensor in own]
        # Last layer first, as backward computes them, so that the first differing gradient is where it began.
        self._last_first = own[::-1]
        self.gradient_taps = TensorList(
            [self._tap(sites[key_of(tensor)]._replace(phase="gradient")) for tensor in self._last_first]
        )

    def _tap(self, site: Site) -> Tap:
        return self._names.tap(site._replace(added=self._added))

    def is_for(self, parameters: list[Any]) -> bool:
        return all(map(is_, parameters, self._parameters))

    def gradients(self) -> list[Any]:
        return list(map(_GRADIENT, self._last_first))

    def values(self) -> list[Any]:
        try:
            return [*self._loose_values, *map(getitem, self._tables, self._keys)]
        except KeyError:  # pruning and parametrization remove parameters, too seldom to test for in every step
            places = zip(self._tables, self._keys)
            return self._loose_values + [table[key] if key in table else None for table, key in places]  # noqa: SIM401

    def optimizer_state(self, optimizer: Any, tensor_type: type) -> Tapped:
        tensors = []
        for name, parameter in self._own:
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, tensor_type):
                    tensors.append((self._tap(Site("optimizer", name, f".{key}")), value))
        return tensors


class NamedOptimizer:
    """What is known of one optimizer. It holds no reference to it."""

    def __init__(self, name: str, given_groups: int) -> None:
        self.name = name
        self.groups_a_step = given_groups
        self.updates: dict[tuple[object, ...], UpdatedTensors] = {}  # by the models that ran, and the groups' sizes
        self.swapped_updates: dict[tuple[object, ...], UpdatedTensors] = {}  # for other parameters of the same sizes
        self.in_progress: UpdatedTensors | None = None
        self.initialised: set[str] = set()  # the loose parameters that have been recorded as `init`
        self._groups: list[_GroupOptions] = []

    def add_hyperparameters(self, optimizer: Any, out: Entries) -> None:
        for number, group in enumerate(optimizer.param_groups):
            if number == len(self._groups):
                self._groups.append(_GroupOptions(_group_name(self.name, number)))
            out += self._groups[number].entries(group)


class OptimizerNames:
    """Names each optimizer by its class at its first step, and notes as facts how it started."""

    def __init__(self, note_fact: Callable[[str, str], None]) -> None:
        self._note_fact = note_fact
        self._known: weakref.WeakKeyDictionary[Any, NamedOptimizer] = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()

    def of(self, optimizer: Any) -> NamedOptimizer:
        named = self._known.get(optimizer)
        if named is None:
            kind = type(optimizer).__name__
            named = self._known[optimizer] = NamedOptimizer(
                numbered(kind, self._counts), _given_groups.get(optimizer, 0)
            )
            if self._counts[kind] <= _MOST_NOTED:
                self._note_start(optimizer, named.name)
        return named

    def drop_updates_of_dead_models(self) -> None:
        for named in list(self._known.values()):
            for updates in (named.updates, named.swapped_updates):
                for key in list(updates):
                    if any(type(part) is NamedModel and part.top() is None for part in key):
                        updates.pop(key, None)

    def _note_start(self, optimizer: Any, name: str) -> None:
        self._note_fact(f"resume.optimizer.{name}", "restored" if any(optimizer.state.values()) else "empty")
        for number, group in enumerate(optimizer.param_groups[:_MOST_NOTED]):
            options = _plain_options(group)
            if _learning_rate(group) is not None:
                options["lr"] = group["lr"]
            for key, value in options.items():
                self._note_fact(f"observed.optimizer.{_group_name(name, number)}.{key}", str(value))

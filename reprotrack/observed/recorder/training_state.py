"""Lists the tensors that make up training state: parameters, gradients, buffers and optimizer state."""

from __future__ import annotations

import struct
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

from xxhash import xxh3_64_intdigest

from reprotrack.observed.recorder.module_names import Holder, Model, Parts
from reprotrack.observed.torch.digester import Entries
from reprotrack.observed.torch.taps import DigestPlan, Tap
from reprotrack.schema.sites import PLAIN_VALUE, Form, Site

Pairs = list[tuple[Tap, Any]]

_DOUBLE, _BITS = struct.Struct("<d"), struct.Struct("<Q")
_SCALARS = (bool, int, float, str, type(None))


def held(parts: Parts, phase: str, holders: Iterable[Holder]) -> Pairs:
    return [(parts.tap(Site(phase, name)), table[key]) for name, table, key in holders if key in table]


def leaves(losses: Iterable[Any]) -> list[Any]:
    """The tensors that a backward pass gives gradients to: the parameters of a script that uses no modules."""
    found, seen = [], set()
    nodes = [loss.grad_fn for loss in losses]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and type(node).__name__ == "AccumulateGrad":
                found.append(node.variable)
            nodes += [following for following, _ in reversed(node.next_functions)]
    return found


def _plain_options(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if key != "lr"
        and key != "param_names"
        and (type(value) in _SCALARS or (type(value) in (tuple, list) and value and type(value[0]) in _SCALARS))
    }


class _Group:
    """One parameter group's options. They rarely change, so their entries are made again only when they do."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lr = DigestPlan(Site("hyperparameter", name, "lr"), Form(PLAIN_VALUE, ()), 8, 0)
        self._options = DigestPlan(Site("hyperparameter", name, "options"), Form("state", ()), 8, 0)
        self._values: list[Any] = []
        self._entries: Entries = []

    def entries(self, group: dict[str, Any]) -> Entries:
        if len(group) != len(self._values) or not all(map(is_, group.values(), self._values)):
            self._values = list(group.values())
            text = repr(sorted(_plain_options(group).items()))
            self._entries = [self._options, xxh3_64_intdigest(text.encode()), None]
            if isinstance(group.get("lr"), int | float):  # reading a tensor's value could wait for the GPU
                self._entries[:0] = self._lr, _BITS.unpack(_DOUBLE.pack(group["lr"]))[0], None
        return self._entries


class Update:
    """What to record around one optimizer's step, given the models that ran since the last."""

    def __init__(self, parts: Parts, optimizer: Any, name: str, ran: Iterable[Model], *, buffers: bool) -> None:
        own = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        # A second optimizer often steps right after the first, with no call of its model in between.
        models = list(dict.fromkeys([*ran, *parts.owners_of(own)]))
        self._held: list[tuple[Tap, dict[str, Any], str]] = []
        names: dict[int, tuple[str, bool]] = {}
        for model in models:
            parts.scan(model)
            for path, table, key in model.parameters:
                names[id(table[key])] = path, model.replicated
                self._held.append((parts.tap(Site("parameter", path, replicated=model.replicated)), table, key))
        # Parameters of no module that ran: bare tensors, or those of a model inside a compiled function.
        self.loose = [(f"{name}.param{n}", tensor) for n, tensor in enumerate(own) if id(tensor) not in names]
        self._loose = [(parts.tap(Site("parameter", path)), tensor) for path, tensor in self.loose]
        names.update({id(tensor): (path, False) for path, tensor in self.loose})
        self._own = [(*names[id(tensor)], tensor) for tensor in own]
        # Last layer first, as backward computes them, so that the first differing gradient is where it began.
        self._gradients = [
            (parts.tap(Site("gradient", path, replicated=replicated)), tensor)
            for path, replicated, tensor in reversed(self._own)
        ]
        for model in models if buffers else ():
            self._held += [(parts.tap(Site("buffer", path)), table, key) for path, table, key in model.buffers]
        self._parts = parts

    def gradients(self) -> Pairs:
        return [(tap, tensor.grad) for tap, tensor in self._gradients]

    def values(self) -> Pairs:
        try:
            return self._loose + [(tap, table[key]) for tap, table, key in self._held]
        except KeyError:  # pruning and parametrization remove parameters
            return self._loose + [(tap, table[key]) for tap, table, key in self._held if key in table]

    def optimizer_state(self, optimizer: Any, tensor_type: type) -> Pairs:
        return [
            (self._parts.tap(Site("optimizer", path, f".{key}")), value)
            for path, _, tensor in self._own
            for key, value in optimizer.state.get(tensor, {}).items()
            if isinstance(value, tensor_type)
        ]


class Stepper:
    """What is known of one optimizer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.updates: dict[tuple[object, ...], Update] = {}
        self.initialised: set[str] = set()
        self._groups: list[_Group] = []

    def hyperparameters(self, optimizer: Any, out: Entries) -> None:
        for number, group in enumerate(optimizer.param_groups):
            if number == len(self._groups):
                self._groups.append(_Group(f"{self.name}.group{number}" if number else self.name))
            out += self._groups[number].entries(group)


class Steppers:
    def __init__(self, note: Callable[[str, str], None]) -> None:
        self._note = note
        self._known: weakref.WeakKeyDictionary[Any, Stepper] = weakref.WeakKeyDictionary()
        self._names: Counter[str] = Counter()

    def of(self, optimizer: Any) -> Stepper:
        stepper = self._known.get(optimizer)
        if stepper is None:
            kind = type(optimizer).__name__
            self._names[kind] += 1
            name = kind if self._names[kind] == 1 else f"{kind}#{self._names[kind]}"
            self._known[optimizer] = stepper = Stepper(name)
            if self._names[kind] <= 8:  # a loop may build a new optimizer for every sample
                self._note_start(optimizer, name)
        return stepper

    def _note_start(self, optimizer: Any, name: str) -> None:
        self._note(f"resume.optimizer.{name}", "restored" if any(optimizer.state.values()) else "empty")
        for number, group in enumerate(optimizer.param_groups[:8]):
            options = _plain_options(group)
            if isinstance(group.get("lr"), int | float):
                options["lr"] = group["lr"]
            for key, value in options.items():
                self._note(f"observed.optimizer.{name}{f'.group{number}' if number else ''}.{key}", str(value))

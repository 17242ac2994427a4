"""Finds the tensors in a module's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from reprotrack.observed.torch.digester import Tapped
from reprotrack.observed.torch.taps import Tap

DEPTH = 32
_LEAVES = frozenset((type(None), bool, int, float, str, bytes))


class TooDeep(Exception):
    """A value nests more than DEPTH levels."""


def _mapping_children(mapping: Any) -> list[tuple[str, Any]]:
    # The `items` of a dict's subclass may compute its values.
    items = dict.items(mapping) if issubclass(type(mapping), dict) else mapping.items()
    children = []
    for index, (key, item) in enumerate(items):
        # A key that is not text or a number may print as its address, so its position stands for it.
        children.append((f".{key}" if type(key) in _LEAVES else f"[{index}]", item))
    return children


def _children(value: Any) -> list[tuple[str, Any]]:
    """What a container holds, each with its part of the path. It goes by the type, so that no lazy object wakes."""
    kind = type(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [(f".{name}", item) for name, item in zip(kind._fields, value, strict=True)]
    if issubclass(kind, tuple | list):
        return [(f"[{index}]", item) for index, item in enumerate(value) if type(item) not in _LEAVES]
    if issubclass(kind, Mapping):
        return _mapping_children(value)
    if hasattr(kind, "__dataclass_fields__"):
        return [(f".{name}", getattr(value, name, None)) for name in kind.__dataclass_fields__]
    if kind.__module__.startswith("torch.distributions"):
        return [(f".{name}", item) for name, item in vars(value).items() if not name.startswith("_")]
    if kind.__module__.partition(".")[0] == "torch_geometric" and hasattr(kind, "to_dict"):
        return [("", value.to_dict())]
    return []


def find_tensors(
    tap: Tap,
    value: Any,
    tensor_type: Any,
    out: Tapped,
    *,
    objects: bool = False,
    above: tuple[int, ...] = (),
) -> None:
    """Appends the tensors in `value`. With `objects`, the attributes of an instance of any other class count too.

    `above` has the ids of the containers around `value`, so that one that holds itself is entered once. Raises TooDeep.
    """
    if isinstance(value, tensor_type):
        out.append((tap, value))
    elif type(value) not in _LEAVES and id(value) not in above:
        if len(above) == DEPTH:
            raise TooDeep
        children = _children(value)
        if objects and not children and not callable(value) and type(getattr(value, "__dict__", None)) is dict:
            children = [(f".{name}", item) for name, item in vars(value).items() if isinstance(item, tensor_type)]
        for name, child in children:
            if type(child) not in _LEAVES:
                find_tensors(tap.part(name), child, tensor_type, out, objects=objects, above=(*above, id(value)))

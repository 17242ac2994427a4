"""What an ATen call reads and writes, and what it would give in float64."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

# Their results hold whatever the memory held, or are not ready when the call returns.
_UNDEFINED = ("aten.empty", "aten.new_empty", "aten.resize_", "aten.set_", "profiler.", "c10d.", "_c10d")
# They overwrite their first argument without reading it.
_OVERWRITING = frozenset(
    f"aten.{name}_"
    for name in ("copy", "fill", "zero", "uniform", "normal", "random", "bernoulli", "exponential", "log_normal")
)
# After the first result they return padding and scratch memory.
_WITH_SCRATCH = ("attention", "rnn", "batch_norm", "embedding_bag", "ctc_loss")


def name_of(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator))


def is_defined(name: str) -> bool:
    return not name.startswith(_UNDEFINED)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _tensors(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, sys.modules["torch"].Tensor) and not leaf.is_meta]


def _convert(value: Any, function: Callable[[Any], Any]) -> Any:
    return [_convert(item, function) for item in value] if isinstance(value, list | tuple) else function(value)


class Call:
    def __init__(self, operator: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.operator, self.args, self.options = operator, args, options
        self.name = name_of(operator)
        declared = operator._schema.arguments
        self._named = {**{argument.name: value for argument, value in zip(declared, args, strict=False)}, **options}
        self._written = [item.name for item in declared if item.alias_info and item.alias_info.is_write]
        unread = [item.name for item in declared if item.name in self._written and item.kwarg_only]
        unread += ["self"] if self.name in _OVERWRITING else []
        self._read = [value for name, value in self._named.items() if name not in unread]

    @property
    def inputs(self) -> list[Any]:
        return _tensors(self._read)

    @property
    def forms(self) -> list[str]:
        """Of every tensor argument, one that is only overwritten included."""
        return [
            f"{str(tensor.dtype).removeprefix('torch.')}{'[nested]' if tensor.is_nested else list(tensor.shape)}"
            for tensor in _tensors(list(self._named.values()))
        ]

    @property
    def scalars(self) -> list[str]:
        """Without devices and generators: a call is the same call on another device."""
        torch = sys.modules["torch"]
        return [
            repr(leaf) for leaf in leaves(self._read) if isinstance(leaf, int | float | complex | str | torch.dtype)
        ]

    @property
    def random(self) -> bool:
        seeded = sys.modules["torch"].Tag.nondeterministic_seeded in self.operator.tags
        return seeded and self._named.get("dropout_p", self._named.get("dropout", 1)) != 0

    def outputs(self, result: Any) -> list[Any]:
        found = _tensors(result) or _tensors([self._named.get(name) for name in self._written])
        with_scratch = "backward" not in self.name and any(word in self.name for word in _WITH_SCRATCH)
        return found[:1] if with_scratch else found

    def converted(self, function: Callable[[Any], Any]) -> Call:
        options = {name: _convert(value, function) for name, value in self.options.items()}
        return Call(self.operator, tuple(_convert(self.args, function)), options)

    def copy(self) -> Call:
        """One that later writes to the arguments do not change."""
        tensor = sys.modules["torch"].Tensor
        return self.converted(lambda value: value.detach().clone() if isinstance(value, tensor) else value)

    @property
    def writes(self) -> bool:
        return bool(self._written)

    def in_float64(self) -> list[Any]:
        """Raises what the operator raises if it has no float64 kernel."""
        torch = sys.modules["torch"]

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        wide = self.converted(widen)
        if "scaled_dot_product" in self.name and "backward" not in self.name:
            named = wide._named  # fused attention has no float64 kernel
            mask = named.get("attn_mask", named.get("attn_bias"))
            options = {"is_causal": named.get("is_causal", False), "scale": named.get("scale")}
            return [torch.ops.aten._scaled_dot_product_attention_math(*wide.args[:3], mask, **options)[0]]
        return wide.outputs(self.operator(*wide.args, **wide.options))

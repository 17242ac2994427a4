"""Takes any torch tensor apart into plain strided tensors whose memory can be read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),  # as they are: coalescing would add, and could hide a difference
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class Unreadable(Exception):
    """The tensor has no values that can be read now. The message names its kind."""


def has_memory(tensor: Tensor) -> bool:
    """False once the storage was freed under the tensor, as sharded training does with parameters."""
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + extent + 1) * tensor.element_size()
    return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() >= needed


def plain_parts(torch: Any, tensor: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """(path, tensor) pairs. Call it with torch's function and dispatch overrides switched off."""
    kind = type(tensor).__name__
    if kind in ("FakeTensor", "FunctionalTensor") or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return  # placeholders: there are no values to miss
    if kind == "AsyncCollectiveTensor" and not tensor.completed:
        raise Unreadable("results of collectives that were not waited for yet")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        yield from plain_parts(torch, torch._C._functorch.get_unwrapped(tensor), path)
    elif hasattr(tensor, "__tensor_flatten__"):
        inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        tensors = {name: part for name, part in inner.items() if isinstance(part, torch.Tensor)}
        for name, part in tensors.items():
            yield from plain_parts(torch, part, path if len(tensors) == 1 else f"{path}.{name}")
    elif tensor.is_nested:
        yield f"{path}.sizes", tensor._nested_tensor_size()
        yield f"{path}.values", tensor.contiguous().values()
    elif str(tensor.layout) in _SPARSE_PARTS:
        yield f"{path}.shape", torch.tensor(tuple(tensor.shape), dtype=torch.int64, device="cpu")
        for method in _SPARSE_PARTS[str(tensor.layout)]:
            yield f"{path}.{method.lstrip('_')}", getattr(tensor.detach(), method)()
    elif tensor.is_mkldnn:
        yield path, tensor.detach().to_dense()
    elif tensor.is_quantized:
        yield path, tensor.dequantize()
    elif tensor._is_zerotensor():
        yield path, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    elif not (tensor.is_cpu or tensor.is_cuda):
        yield from plain_parts(torch, tensor.detach().cpu(), path)
    elif tensor.numel() and not has_memory(tensor):
        raise Unreadable(f"a {kind} without memory of its own")
    elif tensor.is_conj() or tensor.is_neg():
        yield path, tensor.detach().resolve_conj().resolve_neg()
    else:
        yield path, tensor

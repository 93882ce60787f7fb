"""Makes a case's tensors at a real model's size, in no time and no memory.

A kernel's path depends on its small tensors, such as page tables, lengths and routes, and those are computed as usual.
The large ones are weights, caches and activations. They are left as zeros, in pages that nothing has touched.
"""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

LARGE = 1 << 20  # A tensor is large if it has more elements than this.

_aten = torch.ops.aten
ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)


def tensors_in(*nested: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def is_blank(tensor: Tensor) -> bool:
    """Returns whether a tensor is large, or is a view of one that is."""
    return tensor.untyped_storage().nbytes() > LARGE * tensor.itemsize


class Mode(TorchDispatchMode):
    """A dispatch mode that is never compiled, and so does not spend seconds on importing torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class LargeTensorsBlank(Mode):
    """Skips each torch op that has a large operand, or that makes a large tensor. Its new results are zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in(args, kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket in ALLOCATIONS or any(map(_is_large, operands)):
            return _skipped(func, args, kwargs)
        if not operands and "device" in kwargs:
            result = _skipped(func, args, kwargs)
            if any(map(_is_large, tensors_in(result))):
                return result
        return func(*args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > LARGE


def _skipped(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op on the meta device to learn its results' shapes. An operand that it returns is left unchanged."""
    originals: dict[int, Tensor] = {}

    def to_meta(tensor: Tensor) -> Tensor:
        stand_in = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(stand_in)] = tensor
        return stand_in

    meta_args, meta_kwargs = pytree.tree_map_only(Tensor, to_meta, (args, kwargs))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = torch.device("meta")
    results = func(*meta_args, **meta_kwargs)
    return pytree.tree_map_only(
        Tensor, lambda new: originals[id(new)] if id(new) in originals else _zeros(new), results
    )


def _zeros(like: Tensor) -> Tensor:
    size = like.untyped_storage().nbytes()
    if not size:
        return torch.empty(like.shape, dtype=like.dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())

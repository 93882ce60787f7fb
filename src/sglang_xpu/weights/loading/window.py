"""Defines `Window`, a tensor without data that presents a quantised weight to a loader as a 16-bit one.

An engine's loaders rename weights, split them, take this rank's shard and copy it into part of a merged layer, in ways
that differ by model. They are written for 16-bit weights, so we hand them windows. The views that they take of the
windows tell us which part of a matrix belongs in which part of a layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sglang_xpu.weights.matrix import Matrix


class Copies(list[tuple["Window", Tensor]]):
    """The copies that a loader has made into a `Slot`'s window, as (destination view, source) pairs."""

    def __init__(self, slot: object) -> None:
        super().__init__()
        self.slot = slot


class Window(Tensor):
    """A view of either a checkpoint's `Matrix` or a layer's `Slot`.

    Taking a view of a window gives another window. Any other op on a matrix's window runs on the dequantised values. A
    copy into a slot's window is only recorded, in its `Copies`, and any other op on that window does nothing.
    """

    onto: Matrix | Copies  # the matrix that it shows, or the record of copies into the slot that it shows
    meta: Tensor  # the same view of a tensor on the meta device
    width: int  # the number of columns in the whole weight

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, onto: Matrix | Copies, meta: Tensor, width: int) -> "Window":
        self = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self.onto, self.meta, self.width = onto, meta, width
        return self

    @classmethod
    def whole(cls, onto: Matrix | Copies, shape: Sequence[int], dtype: torch.dtype) -> "Window":
        return cls(onto, torch.empty(shape, dtype=dtype, device="meta"), shape[-1])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view:
            views = func(first.meta, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(first.onto, view, first.width), views)
        if isinstance(first, Window) and isinstance(first.onto, Copies):
            if func is torch.ops.aten.copy_.default:  # a loader's other writes only clear padding
                first.onto.append((first, args[1]))
            return first
        args, kwargs = tree_map_only(Window, Window.dequantised, (args, kwargs))
        return func(*args, **kwargs)

    def dequantised(self) -> Tensor:
        assert isinstance(self.onto, Matrix)
        return self.onto.values(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def corner(self) -> tuple[int, int] | None:
        """Returns this view's first row and column in the whole weight, or None if the view is not a rectangle of it.

        The rows of stacked experts are numbered consecutively.
        """
        return divmod(int(self.storage_offset()), self.width) if self.stride() == (self.width, 1) else None

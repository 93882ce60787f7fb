"""Lets SGLang's own loader for a layer say where a tensor goes, and puts it there."""

import math
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_xpu.formats.matrix import Matrix
from sglang_xpu.formats.scheme import Refusal
from sglang_xpu.formats.slot import Slot
from sglang_xpu.formats.window import Copies, Window
from sglang_xpu.ops.quant.layout import PLAIN


def offer(slot: Slot, loader: Callable[..., None]) -> None:
    """Makes the codes look like a 16-bit weight to a model, which may wrap or replace their loader."""
    _as_weight(slot.weight().codes).weight_loader = loader


def attach(slot: Slot, prefix: str, all_inputs: int, rounds: bool, even: bool = True) -> None:
    """Once the model is built. `even` is whether each GPU takes at least its share of a tensor."""
    codes: Any = slot.weight().codes
    loader = codes.weight_loader

    def load(parameter: Tensor, loaded: Tensor, *args: Any, **kwargs: Any) -> None:
        matrix = loaded.onto if isinstance(loaded, Window) and isinstance(loaded.onto, Matrix) else None
        name = matrix.name if matrix else f"a weight of {prefix}"
        if not (matrix or slot.format == PLAIN or (rounds and loaded.is_floating_point() and loaded.itemsize > 1)):
            raise Refusal(f"{name} arrives as {loaded.dtype} without scales, but its layer holds {slot.format}.")
        misfit = Refusal(
            f"{name} has the shape {list(loaded.shape)} when unpacked, which does not fit the model's config.json."
        )
        if loaded.ndim < 2 or loaded.shape[-1] != all_inputs:
            raise misfit
        copies: Copies = []
        try:
            loader(_as_weight(slot.window(copies)), loaded, *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            raise misfit from error
        # SGLang's loaders would cut a tensor that is too large, and pad one that is too small.
        taken = sum({source.storage_offset(): source.numel() for _, source in copies}.values())
        if taken and not taken <= loaded.numel() <= taken * (get_parallel().tp_size if even else math.inf):
            raise misfit
        for target, source in copies:
            if target.shape != source.shape or target.shape[-1] != slot.shape[-1] or type(source) is not type(loaded):
                raise misfit
            slot.put(target, source)

    codes.weight_loader = load


def _as_weight(tensor: Any) -> Any:
    tensor.output_dim, tensor.input_dim = 0, 1
    return tensor


def finish(slot: Slot, module_at: Callable[[int, int], str]) -> None:
    """`module_at` names the module that an expert's row belongs to."""
    if gap := slot.first_missing():
        if not slot.dummy:
            raise Refusal(f"{module_at(*gap)} is missing.")
        slot.randomise()
    slot.settle()

"""Loads a quantised weight through the layer's own `weight_loader`, which is written for 16-bit tensors.

That loader runs on a `Window`, which records the copies that it makes. We then perform each copy into the `Slot`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_xpu.weights.checkpoint import audit
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.loading.window import Window
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal


def expose(slot: Slot, loader: Callable[..., None]) -> None:
    """Gives the slot's packed tensor a weight's attributes, as a model may wrap or replace its `weight_loader`."""
    _as_weight(slot.parameters[slot.name]).weight_loader = loader


def wrap(slot: Slot, prefix: str, total_inputs: int, rounds: bool) -> None:
    """Wraps the weight's final loader. Call this once the model is built.

    `total_inputs` is the weight's input size before sharding. `rounds` is whether 16-bit tensors are quantised at load.
    """
    codes = slot.parameters[slot.name]
    loader = codes.weight_loader

    def load(parameter: Tensor, loaded: Tensor, *args: Any, **kwargs: Any) -> None:
        matrix = loaded.onto if isinstance(loaded, Window) and isinstance(loaded.onto, Matrix) else None
        name = matrix.name if matrix else f"a weight of {prefix}"
        can_round = rounds and loaded.is_floating_point() and loaded.itemsize > 1
        shape_error = ValueError(f"it does not fit {prefix}")  # `checkpoints.loading` adds the tensor's name
        if matrix:
            shape_error = Refusal(
                f"{name} has the shape {list(loaded.shape)} when unpacked, which does not fit the model's config.json."
            )
        if loaded.ndim < 2 or loaded.shape[-1] != total_inputs:
            raise shape_error
        window = slot.window()
        copies: Any = window.onto
        try:
            loader(_as_weight(window), loaded, *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            raise shape_error from error
        for target, source in copies:
            if target.shape != source.shape or target.shape[-1] != slot.shape[-1] or type(source) is not type(loaded):
                raise shape_error
            if not (matrix or can_round) and (codecs := slot.codecs_under(target) - {PLAIN}):
                raise Refusal(f"{name} arrives as {loaded.dtype} without scales, but its layer holds {codecs.pop()}.")
            with audit.unwatched():
                slot.put(target, source)

    codes.weight_loader = load


def _as_weight(tensor: Any) -> Any:
    """Sets the attributes that tell SGLang's loaders which dimension to shard."""
    tensor.output_dim, tensor.input_dim = 0, 1
    return tensor

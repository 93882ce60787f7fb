"""Fits SGLang's LoRA wrappers to two kinds of layer that they do not know."""

from typing import Any

from sglang.srt.lora import layers
from torch import Tensor, nn


class Unsliced(layers.MergedColumnParallelLinearWithLoRA):
    """A layer that SGLang shards slice by slice, and that has one lora_A for them all, such as Mamba's in_proj."""

    def __init__(self, base_layer: Any, lora_backend: Any) -> None:
        super().__init__(base_layer, lora_backend)
        self.output_offset[1] = self.output_offset_cpu[1] = sum(base_layer.output_partition_sizes)

    set_lora_info = layers.ColumnParallelLinearWithLoRA.set_lora_info
    apply_lora = layers.ColumnParallelLinearWithLoRA.apply_lora


def of_transformers(module: Any) -> bool:
    """Whether this is a linear in a model that SGLang serves through transformers' own code."""
    return isinstance(getattr(module, "parent_cls", None), type)


def call_as_transformers(wrapper: nn.Module) -> None:
    """That code passes a batch of one sequence, and takes one tensor back."""
    forward, embeds = wrapper.forward, isinstance(wrapper, layers.VocabParallelEmbeddingWithLoRA)

    def batched(x: Tensor) -> Tensor:
        if embeds:
            return forward(x.flatten()).unflatten(0, x.shape)
        return forward(x.flatten(0, -2))[0].unflatten(0, x.shape[:-1])

    wrapper.forward = batched

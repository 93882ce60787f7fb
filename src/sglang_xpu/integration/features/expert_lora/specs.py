"""Reads the expert layers that have a place in the LoRA pool."""

from collections.abc import Iterator

from sglang.srt.lora.layers import FusedMoEWithLoRA

from sglang_xpu.integration.core.layers import Layers, unwrapped
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.expert_lora.spec import ExpertLora


def read_specs(layers: Layers) -> Iterator[Spec]:
    for moe in map(unwrapped, layers.of(FusedMoEWithLoRA)):
        sizes = moe.num_experts, moe.top_k, moe.hidden_size, moe.intermediate_size_per_partition
        yield ExpertLora(layers.dtype, *sizes, layers.lora.max_lora_rank, layers.lora.max_device_loras)

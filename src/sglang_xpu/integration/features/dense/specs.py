"""Reads the specs of a model's norms, activations, ropes and KV cache writes from SGLang's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import Gemma3RMSNorm, Gemma4RMSNorm, GemmaRMSNorm, RMSNorm
from sglang.srt.layers.linear import QKVParallelLinear, RowParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

from sglang_xpu.integration.core.layers import Layers, children
from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.kv_cache.spec import KvStore
from sglang_xpu.ops.norm.spec import Norm, ResidualNorm
from sglang_xpu.ops.rope.spec import NormedRope, Rope

NORMS = (RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, Gemma4RMSNorm)


def read_specs(layers: Layers) -> Iterator[Spec]:
    yield from _norm_specs(layers)
    yield from _activation_specs(layers)
    for block, attention in layers.with_parents(RadixAttention):
        yield from _rope_and_store_specs(layers.dtype, block, attention)


def _norm_specs(layers: Layers) -> Iterator[Spec]:
    for parent, norm in layers.with_parents(NORMS):
        width = len(norm.weight)
        shift = 1.0 if isinstance(norm, GemmaRMSNorm | Gemma3RMSNorm) else float(getattr(norm, "scale_shift", 0))
        yield Norm(layers.dtype, width, shift)
        if not (attention := children(parent, RadixAttention)):
            yield ResidualNorm(layers.dtype, width, shift)
        elif isinstance(norm, Gemma3RMSNorm | Gemma4RMSNorm) and width == attention[0].head_dim:
            stride = _qkv_width(parent, attention[0])  # these norms get views of the projection's output
            for heads in attention[0].tp_q_head_num, attention[0].tp_k_head_num:
                yield Norm(layers.dtype, width, shift, heads, gap=stride - heads * width)


def _activation_specs(layers: Layers) -> Iterator[Spec]:
    for mlp, activation in layers.with_parents((SiluAndMul, GeluAndMul)):
        function = "silu"
        if isinstance(activation, GeluAndMul):
            function = "gelu_tanh" if activation.approximate == "tanh" else "gelu"
        for down in children(mlp, RowParallelLinear):
            yield Activation(layers.dtype, down.input_size_per_partition, function)


def _qkv_width(block: Any, attention: Any) -> int:
    """Returns the output width of the merged qkv projection."""
    for projection in children(block, QKVParallelLinear):
        return sum(projection.output_partition_sizes)
    return (attention.tp_q_head_num + 2 * attention.tp_k_head_num) * attention.head_dim


def _norm_and_rope_together(dtype: torch.dtype, block: Any) -> bool:
    """Returns whether SGLang asks for the QK norm and rope in one call."""
    return bool(getattr(block, "use_fused_qk_norm_rope", False)) and dtype == torch.bfloat16


def rope_fields(dtype: torch.dtype, block: Any, attention: Any, rope: Any) -> dict[str, Any]:
    """Returns the fields of a `Heads` spec.

    Rope gets q and k as views of the qkv projection's output, unless a separate QK norm has made copies of them.
    """
    heads, size = (attention.tp_q_head_num, attention.tp_k_head_num), rope.head_size
    copied = children(block, NORMS) and not _norm_and_rope_together(dtype, block)
    strides = (heads[0] * size, heads[1] * size) if copied else (_qkv_width(block, attention),) * 2
    layout = {"heads": heads, "size": size, "strides": strides, "neox": rope.is_neox_style}
    return layout | {"dtype": dtype, "cache_dtype": rope.cos_sin_cache.dtype}


def _rope_and_store_specs(dtype: torch.dtype, block: Any, attention: Any) -> Iterator[Spec]:
    for rope in children(block, RotaryEmbedding):
        if type(rope).forward_xpu is RotaryEmbedding.forward_xpu:
            kind = NormedRope if _norm_and_rope_together(dtype, block) else Rope
            yield kind(**rope_fields(dtype, block, attention, rope), rotary=rope.rotary_dim)
    if attention.head_dim == attention.v_head_dim:  # SGLang stores any other cache with torch
        yield KvStore(dtype, attention.tp_k_head_num * attention.head_dim)

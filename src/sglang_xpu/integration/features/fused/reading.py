"""Converts SGLang's modules into the blocks of the fused step."""

import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding
from sglang.srt.lora import layers as wrappers
from torch import Tensor

from sglang_xpu.integration.core.layers import unwrapped
from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features.fused.blocks import Attention, LinearLayer, Mlp, Moe, Unfused
from sglang_xpu.integration.features.lora.backend import XpuLoRABackend
from sglang_xpu.integration.features.quantisation.linear import QuantisedLinear
from sglang_xpu.ops.fused.layout import RANK_LIMIT, Linear, RmsNorm, Rope
from sglang_xpu.ops.fused.spec import Projection
from sglang_xpu.ops.matmul.spec import op_name
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment, Weight

_WRAPPERS = {
    QKVParallelLinear: wrappers.QKVParallelLinearWithLoRA,
    MergedColumnParallelLinear: wrappers.MergedColumnParallelLinearWithLoRA,
    ReplicatedLinear: wrappers.ReplicatedLinearWithLoRA,
    RowParallelLinear: wrappers.RowParallelLinearWithLoRA,
}


class CannotFuse(Exception):
    """The model cannot use the fused step. The message is a clause that completes "because ..."."""


def require_type(module: Any, *kinds: type) -> Any:
    """Returns the module if it has exactly one of these types. A subclass is refused, as it may compute anything."""
    if type(module) not in kinds:
        raise CannotFuse(f"the model has a {type(module).__name__}")
    return module


def read_norm(norm: Any) -> RmsNorm:
    shifted = type(require_type(norm, RMSNorm, GemmaRMSNorm)) is GemmaRMSNorm
    if not shifted and (norm.variance_size_override or norm.cast_x_before_out_mul or norm.fp32_residual):
        raise CannotFuse("the model's norms are not plain RMS norms")
    return RmsNorm(norm.weight, norm.variance_epsilon, float(shifted))


def matmul_ops(layer: Any) -> set[str]:
    """Returns the ops that compute a module's quantised matmul. There are none for any other module."""
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, QuantisedLinear):
        return set()
    return {op_name(segment.codec) for segment in method.slot.weight().segments if segment.codec != PLAIN}


def has_plain_rope(block: Any) -> bool:
    """Returns whether an attention block rotates a generated token by its position's row of the cos/sin cache."""
    rope = block.rotary_emb
    plain = MRotaryEmbedding if getattr(rope, "axis_map", None) is not None else RotaryEmbedding
    same = all(getattr(type(rope), name, None) is getattr(plain, name) for name in ("forward", "forward_xpu"))
    return same and rope.head_size == block.head_dim


@dataclass(frozen=True)
class Reader:
    """Reads layers for the steps in which another provider, such as oneDNN, computes the matmul ops in `external`."""

    external: Collection[str]

    def _weight(self, base: Any, narrow: bool) -> Weight | None:
        """Returns the layer's weight if our kernels multiply by it."""
        if narrow and type(base.quant_method) is UnquantizedLinearMethod and base.input_size % 8 == 0:
            return Weight((Segment.plain(base.weight, base.bias),))
        if not (ops := matmul_ops(base)) or not ops.isdisjoint(self.external):
            return None
        weight = base.quant_method.slot.weight(base.bias)
        return weight if all(segment.columns == base.input_size for segment in weight.segments) else None

    def linear(self, layer: Any, *widths: int, narrow: bool = False) -> LinearLayer:
        """Reads a layer whose output slices must have these widths, or that has one slice if none are given.

        Our kernels take a `narrow` layer in 16 bits too, because a launch of its own would cost more than its matmul.
        """
        base = require_type(unwrapped(layer), *_WRAPPERS)
        widths, biased = widths or (base.output_size,), base.bias is not None
        if base.skip_bias_add or tuple(getattr(base, "output_partition_sizes", [base.output_size])) != widths:
            raise CannotFuse(f"the model's {type(base).__name__} has an unusual output layout")
        edges = 0, *itertools.accumulate(widths)

        weight, segments = self._weight(base, narrow), []
        if weight:
            ends = 0, *itertools.accumulate(segment.outputs for segment in weight.segments)
            if not set(ends) <= set(edges):
                raise CannotFuse("the weight's format changes within one projection")
            for segment, (start, end) in zip(weight.segments, itertools.pairwise(ends), strict=True):
                segments.append((segment.codec, edges.index(end) - edges.index(start)))
        linear = Linear(weight or functools.partial(base.quant_method.apply, base, bias=base.bias), widths, biased)

        if layer is base or not require_type(layer, _WRAPPERS[type(base)]).set_lora:
            return LinearLayer(linear, Projection(base.input_size, widths, tuple(segments), biased), None)
        if not isinstance(layer.lora_backend, XpuLoRABackend):
            raise CannotFuse(f"the LoRA backend is {layer.lora_backend.name}")
        if (rank := layer.lora_b.shape[2]) > RANK_LIMIT:
            raise CannotFuse(f"the LoRA pool's rank is over {RANK_LIMIT}")
        if tuple(layer.lora_offsets) != edges:
            raise CannotFuse("LoRA covers only a part of one layer")
        spec = Projection(base.input_size, widths, tuple(segments), biased, rank)
        return LinearLayer(linear._replace(a=layer.lora_a, b=layer.lora_b), spec, layer)

    def attention(
        self, block: Any, qk_norm: bool = False, output_gate: Callable[..., Tensor] | None = None
    ) -> Attention:
        """Reads a block that `has_plain_rope`. `output_gate(x, gate)` is for a block whose q holds such a gate."""
        q_norm, k_norm = (read_norm(block.q_norm), read_norm(block.k_norm)) if qk_norm else (None, None)
        if q_norm and k_norm and (q_norm.eps, q_norm.shift) != (k_norm.eps, k_norm.shift):
            raise CannotFuse("the model norms its queries and keys in different ways")
        q, kv, gated, rotary = block.q_size, block.kv_size, output_gate is not None, block.rotary_emb

        def rope() -> Rope:
            return Rope(rotary.head_size, rotary.cos_sin_cache, rotary.is_neox_style, q_norm, k_norm, gated)

        def attend(qkv: Tensor, batch: Any) -> Tensor:
            if output_gate is None:
                return block.attn(*qkv.split((q, kv, kv), 1), batch)
            *heads, gate = qkv.split((q, kv, kv, q), 1)
            return output_gate(block.attn(*heads, batch), gate)

        qkv_proj = self.linear(block.qkv_proj, 2 * q if gated else q, kv, kv)
        return Attention(qkv_proj, rope, attend, self.linear(block.o_proj))

    def self_attention(self, block: Any, qk_norm: bool = False) -> Attention | Unfused:
        """Reads an attention block that is a module of its own, which runs unfused if its rope is unusual."""
        if has_plain_rope(block):
            return self.attention(block, qk_norm)
        return Unfused(lambda x, positions, batch: block(positions=positions, hidden_states=x, forward_batch=batch))

    def mlp(self, block: Any) -> Mlp:
        require_type(block.act_fn, SiluAndMul)
        width = unwrapped(block.down_proj).input_size
        return Mlp(self.linear(block.gate_up_proj, width, width), self.linear(block.down_proj))

    def moe(self, block: Any) -> Moe:
        """Reads the router and the routed experts of one of Qwen's MoE blocks."""
        if not block.moe_a2a_backend.is_none():
            raise CannotFuse("the experts have an all-to-all backend")

        def experts(x: Tensor, logits: Tensor) -> Tensor:
            with get_global_expert_distribution_recorder().with_current_layer(block.layer_id):
                return block.experts(x, block.topk(x, logits))

        return Moe(self.linear(block.gate, narrow=True), experts)


def replaced_seams(prefix: str, digests: dict[str, str]) -> tuple[Seam, ...]:
    """Returns hookless seams for the functions that the fused step bypasses, so that a change in them is noticed."""
    reason = "The fused step does its work."
    return tuple(
        relies_on(f"{prefix}.{name}", None, reason, serves="fused", digest=digest) for name, digest in digests.items()
    )


SEAMS = replaced_seams(
    "sglang.srt",
    {
        "layers.layernorm.RMSNorm.forward_xpu": "2b9f7b83ae",
        "layers.linear.ColumnParallelLinear.forward": "2d4228fda6",
        "layers.linear.ReplicatedLinear.forward": "97b8421d4d",
        "layers.linear.RowParallelLinear.forward": "c22c92e3e4",
        "lora.layers.ColumnParallelLinearWithLoRA.forward": "ae4f445202",
        "lora.layers.MergedColumnParallelLinearWithLoRA.forward": "ae4f445202",
        "lora.layers.ReplicatedLinearWithLoRA.forward": "23f54cfef6",
        "lora.layers.RowParallelLinearWithLoRA.forward": "f46c024567",
    },
)

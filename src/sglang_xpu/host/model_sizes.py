"""Describes a loaded model to the ops.

The sizes are read from its layers, not its config: the layers hold this GPU's share, under the same names in every
architecture.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, linear_state_dtype
from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.layernorm import Gemma3RMSNorm, GemmaRMSNorm, RMSNorm
from sglang.srt.layers.linear import RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

from sglang_xpu.host.lora_backend import XpuLoRABackend
from sglang_xpu.ops.models import Model

_ENCODERS = ("visual", "vision", "audio")
_LORA_A = ("A_buffer", "A_buffer_qkv", "lm_head_A_buffer")
_DOWN_PROJECTIONS = {"down_proj", "w2"}


def describe(runner: Any) -> Model:
    """The language model of a ModelRunner, by the first layer of each kind."""
    config = runner.model_config
    layers = {path: layer for path, layer in runner.model.named_modules() if not any(x in path for x in _ENCODERS)}

    def first(*kinds: type) -> Any:
        return next((layer for layer in layers.values() if isinstance(layer, kinds)), None)

    sizes: dict[str, Any] = dict.fromkeys(("intermediate", "heads", "kv_heads", "head_size", "rotary"), 0)
    for path, layer in layers.items():
        if isinstance(layer, RowParallelLinear) and _DOWN_PROJECTIONS.intersection(path.split(".")):
            sizes["intermediate"] = layer.input_size_per_partition
            break
    if gelu := first(GeluAndMul):
        sizes["activation"] = "gelu_tanh" if gelu.approximate == "tanh" else "gelu"
    if first(GemmaRMSNorm, Gemma3RMSNorm):
        sizes["norm_shift"] = 1.0
    if attention := first(RadixAttention):
        norms = (layer for layer in layers.values() if isinstance(layer, RMSNorm | GemmaRMSNorm | Gemma3RMSNorm))
        sizes |= {
            "heads": attention.tp_q_head_num,
            "kv_heads": attention.tp_k_head_num,
            "head_size": attention.head_dim,
            "head_norm": any(len(norm.weight) == attention.head_dim != config.hidden_size for norm in norms),
        }
        if rope := first(RotaryEmbedding):
            sizes |= {"rotary": min(rope.rotary_dim, attention.head_dim), "neox": rope.is_neox_style}
            if sections := getattr(rope, "mrope_section", None):
                sizes |= {"mrope_sections": tuple(sections), "mrope_interleaved": rope.mrope_interleaved}
    if experts := first(FusedMoE):
        sizes |= {
            "experts": experts.num_experts,
            "top_k": experts.top_k or 0,
            "expert_intermediate": experts.intermediate_size_per_partition,
        }
    if hybrid_gdn_config(config) and (gdn := first(RadixLinearAttention)):
        sizes |= {
            "gdn_key_heads": gdn.num_k_heads,
            "gdn_value_heads": gdn.num_v_heads,
            "gdn_key_size": gdn.head_k_dim,
            "gdn_value_size": gdn.head_v_dim,
            "gdn_conv_width": gdn.conv_weights.shape[-1],
            "gdn_state_dtype": linear_state_dtype(config),
        }
    if lora := runner.lora_manager:
        sizes |= {"lora_rank": lora.max_lora_rank, "lora_slots": lora.max_device_loras}
        ours = isinstance(lora.lora_backend, XpuLoRABackend)  # another back end still takes our expert LoRA
        sizes["lora_layers"] = tuple(dict.fromkeys(_adapted(runner.model.modules()))) if ours else ()
        sizes["lora_embedding"] = ours and bool(lora.embed_tokens_module)
    return Model(config.model_path, config.dtype, hidden=config.hidden_size, vocab=config.vocab_size, **sizes)


def _adapted(layers: Iterable[Any]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The inputs, and each slice's outputs, of the linear layers that have a place in the LoRA pool."""
    for layer in layers:
        for name in _LORA_A:
            if (a := getattr(layer, name, None)) is not None:
                yield a.shape[-1], tuple(end - start for start, end in itertools.pairwise(layer.lora_offsets))

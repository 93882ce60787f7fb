"""Describes the layers of Qwen3-MoE to the fused step."""

from typing import Any

from sglang.srt.models import qwen2_moe, qwen3_moe

from sglang_xpu.integration.features.fused.architecture import SIGNATURE, Architecture, marked_layers
from sglang_xpu.integration.features.fused.blocks import Layer
from sglang_xpu.integration.features.fused.reading import Reader, read_norm, replaced_seams, require_type


def _read_layer(read: Reader, layer: Any) -> Layer:
    require_type(layer, qwen3_moe.Qwen3MoeDecoderLayer)
    attention = read.self_attention(require_type(layer.self_attn, qwen3_moe.Qwen3MoeAttention), qk_norm=True)
    mlp = read.moe(require_type(layer.mlp, qwen3_moe.Qwen3MoeSparseMoeBlock))
    return Layer(read_norm(layer.input_layernorm), attention, read_norm(layer.post_attention_layernorm), mlp)


_MOE = Architecture(qwen2_moe.Qwen2MoeModel, _read_layer, marked_layers)
read_specs = _MOE.read_specs

_DIGESTS = {
    "Qwen3MoeDecoderLayer.forward": "82c8cf720b",
    "Qwen3MoeAttention.forward_prepare_native": "6bbbe7f0de",
    "Qwen3MoeAttention.apply_qk_norm_rope": "7f4ba8cad1",
    "Qwen3MoeAttention.forward_core": "531729632a",
    "Qwen3MoeSparseMoeBlock.forward": "e316ae5fd8",
    "Qwen3MoeSparseMoeBlock.forward_normal": "3d3ed40a2f",
}
SEAMS = (_MOE.seam(SIGNATURE, digest="c5af544085"), *replaced_seams(qwen3_moe.__name__, _DIGESTS))

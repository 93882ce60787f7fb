"""Describes the layers of Qwen2 and Qwen3 to the fused step. Qwen3 has a QK norm."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.models import qwen2, qwen3

from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.features.fused.architecture import SIGNATURE, Architecture, listed_layers
from sglang_xpu.integration.features.fused.blocks import Layer
from sglang_xpu.integration.features.fused.reading import Reader, read_norm, replaced_seams, require_type
from sglang_xpu.ops.core.spec import Spec


def _read_layer(read: Reader, layer: Any) -> Layer:
    require_type(layer, qwen2.Qwen2DecoderLayer, qwen3.Qwen3DecoderLayer)
    block = require_type(layer.self_attn, qwen2.Qwen2Attention, qwen3.Qwen3Attention)
    attention = read.self_attention(block, qk_norm=type(block) is qwen3.Qwen3Attention)
    mlp = read.mlp(require_type(layer.mlp, qwen2.Qwen2MLP))
    return Layer(read_norm(layer.input_layernorm), attention, read_norm(layer.post_attention_layernorm), mlp)


_QWEN2 = Architecture(qwen2.Qwen2Model, _read_layer, listed_layers)
_QWEN3 = Architecture(qwen3.Qwen3Model, _read_layer, listed_layers)


def read_specs(layers: Layers) -> Iterator[Spec]:
    yield from _QWEN2.read_specs(layers)
    yield from _QWEN3.read_specs(layers)


_DIGESTS = {
    "qwen2.Qwen2DecoderLayer.forward": "f06895dbb6",
    "qwen2.Qwen2Attention.forward": "5fd3e2a422",
    "qwen2.Qwen2MLP.forward": "7afaf98466",
    "qwen3.Qwen3DecoderLayer.forward": "ed87eba11b",
    "qwen3.Qwen3Attention.forward": "3753d53f15",
    "qwen3.Qwen3Attention.forward_prepare_native": "eb09c7ed67",
}
SEAMS = (
    _QWEN2.seam(SIGNATURE, digest="9b9bb74882"),
    _QWEN3.seam(SIGNATURE, digest="7bf7e3aa2b"),
    *replaced_seams("sglang.srt.models", _DIGESTS),
)

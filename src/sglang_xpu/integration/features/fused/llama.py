"""Describes Llama's layers to the fused step. SGLang builds Mistral and Phi-3 from the same classes."""

from typing import Any

from sglang.srt.models import llama

from sglang_xpu.integration.features.fused.architecture import SIGNATURE, Architecture, listed_layers
from sglang_xpu.integration.features.fused.blocks import Layer
from sglang_xpu.integration.features.fused.reading import Reader, read_norm, replaced_seams, require_type


def _read_layer(read: Reader, layer: Any) -> Layer:
    require_type(layer, llama.LlamaDecoderLayer)
    attention = read.self_attention(require_type(layer.self_attn, llama.LlamaAttention))
    mlp = read.mlp(require_type(layer.mlp, llama.LlamaMLP))
    return Layer(read_norm(layer.input_layernorm), attention, read_norm(layer.post_attention_layernorm), mlp)


_LLAMA = Architecture(llama.LlamaModel, _read_layer, listed_layers)
read_specs = _LLAMA.read_specs

_DIGESTS = {
    "LlamaDecoderLayer.forward": "f06895dbb6",
    "LlamaAttention.forward": "4a60dda3fa",
    "LlamaAttention.forward_prepare_native": "af253c726e",
    "LlamaMLP.forward": "e73b29b4e3",
}
SEAMS = (_LLAMA.seam(SIGNATURE, digest="3eee0cd66c"), *replaced_seams(llama.__name__, _DIGESTS))

"""Llama, and the models that SGLang builds from its classes."""

from typing import Any

from sglang.srt.models import llama

from sglang_xpu.integration.features.fused.halves import Half, Mlp, attention
from sglang_xpu.integration.features.fused.reading import exactly, replaced
from sglang_xpu.integration.features.fused.stack import SIGNATURE, Architecture


def _halves(layer: Any) -> tuple[Half, Half]:
    exactly(layer, llama.LlamaDecoderLayer)
    return (
        attention(layer.input_layernorm, exactly(layer.self_attn, llama.LlamaAttention)),
        Mlp(layer.post_attention_layernorm, exactly(layer.mlp, llama.LlamaMLP)),
    )


_LLAMA = Architecture(llama.LlamaModel, _halves)
read_specs = _LLAMA.read_specs

_BODIES = {
    "LlamaDecoderLayer.forward": "f06895dbb6",
    "LlamaAttention.forward": "4a60dda3fa",
    "LlamaAttention.forward_prepare_native": "af253c726e",
    "LlamaMLP.forward": "e73b29b4e3",
}
SEAMS = (_LLAMA.seam(SIGNATURE, "3eee0cd66c"), *replaced(llama.__name__, _BODIES))

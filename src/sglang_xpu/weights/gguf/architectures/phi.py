"""Phi-3, Phi-3.5 and Phi-4. The file merges q, k and v, and gate and up, as transformers does."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.architectures._decoder import Decoder


def phi3(model: Decoder) -> Fields:
    metadata, hidden, heads = model.metadata, model.hidden, model.heads()
    width, context = metadata.size("feed_forward_length"), metadata.size("context_length")
    for layer in model.layers():
        layer.norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
        layer.linear("attn_qkv", "self_attn.qkv_proj", (heads.queries + 2 * heads.keys) * heads.size, hidden)
        layer.linear("attn_output", "self_attn.o_proj", hidden, heads.queries * heads.size)
        layer.linear("ffn_up", "mlp.gate_up_proj", 2 * width, hidden)
        layer.linear("ffn_down", "mlp.down_proj", hidden, width)
    fields = {
        "intermediate_size": width,
        "original_max_position_embeddings": metadata.size("rope.scaling.original_context_length", context),
        "sliding_window": metadata.size("attention.sliding_window", 0, least=0) or None,
        "rope_parameters": model.rope(heads, partial=True),
    }
    return model.ends("Phi3ForCausalLM", "phi3") | heads.fields() | fields


ARCHITECTURES = {"phi3": phi3}

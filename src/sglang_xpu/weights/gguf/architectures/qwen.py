"""Qwen2, Qwen2.5, Qwen3 and Qwen3's MoE. The converter only renames their weights and stacks the experts."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.architectures._decoder import Decoder


def qwen2(model: Decoder) -> Fields:
    heads, width = model.heads(), model.metadata.size("feed_forward_length")
    for layer in model.layers():
        layer.norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
        layer.attention(heads, qkv_bias=True)
        layer.mlp(width)
    fields = {"intermediate_size": width, "rope_parameters": model.rope(heads)}
    return model.ends("Qwen2ForCausalLM", "qwen2") | heads.fields() | fields


def _qwen3_attention(model: Decoder) -> Fields:
    heads = model.heads()
    for layer in model.layers():
        layer.norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
        layer.attention(heads)
        layer.head_norms(heads)
    return heads.fields() | {"rope_parameters": model.rope(heads)}


def qwen3(model: Decoder) -> Fields:
    fields, width = _qwen3_attention(model), model.metadata.size("feed_forward_length")
    for layer in model.layers():
        layer.mlp(width)
    return model.ends("Qwen3ForCausalLM", "qwen3") | fields | {"intermediate_size": width}


def qwen3_moe(model: Decoder) -> Fields:
    fields, (count, used) = _qwen3_attention(model), model.expert_counts()
    width = model.metadata.size("expert_feed_forward_length")
    model.metadata.expect("expert_shared_feed_forward_length", 0)
    for layer in model.layers():
        layer.linear("ffn_gate_inp", "mlp.gate", count, model.hidden)
        layer.experts(count, width)
    fields |= {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width}
    return model.ends("Qwen3MoeForCausalLM", "qwen3_moe") | fields | {"norm_topk_prob": True}


ARCHITECTURES = {"qwen2": qwen2, "qwen3": qwen3, "qwen3moe": qwen3_moe}

"""gpt-oss. The converter takes its experts' gate and up apart, and `loading.stacking` interleaves them again."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.architectures._decoder import Decoder

SWIGLU_LIMIT = 7.0  # the file does not hold it, and llama.cpp assumes this value too


def gpt_oss(model: Decoder) -> Fields:
    metadata, heads, (count, used) = model.metadata, model.heads(), model.expert_counts()
    width, rope = metadata.size("expert_feed_forward_length"), model.rope(heads)
    metadata.expect("rope.freq_base_swa", rope["rope_theta"])
    for layer in model.layers():
        layer.norms(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
        layer.attention(heads, qkv_bias=True, output_bias=True)
        layer.add("attn_sinks.weight", layer.piece("self_attn.sinks", heads.queries))
        layer.linear("ffn_gate_inp", "mlp.router", count, model.hidden, bias=True)
        layer.experts(count, width, bias=True)
    fields = {
        "intermediate_size": width,
        "num_local_experts": count,
        "num_experts_per_tok": used,
        "experts_per_token": used,
        "swiglu_limit": SWIGLU_LIMIT,
        "attention_bias": True,
        "sliding_window": metadata.size("attention.sliding_window"),
        "layer_types": model.layer_types(period=2),
        "rope_parameters": rope,
    }
    return model.ends("GptOssForCausalLM", "gpt_oss") | heads.fields() | fields


ARCHITECTURES = {"gpt-oss": gpt_oss}

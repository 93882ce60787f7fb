"""Llama, Mistral and Granite. The converter reorders the rows of their q and k."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.architectures._decoder import Decoder
from sglang_xpu.weights.refusal import Refusal


def _dense(model: Decoder, architecture: str, model_type: str) -> Fields:
    heads, width = model.heads(), model.metadata.size("feed_forward_length")
    if model.metadata.size("expert_count", 0, least=0):
        raise Refusal(
            f"it has the architecture {model.metadata.prefix} with experts, as Mixtral has, which is not served."
        )
    model.metadata.expect("expert_used_count", 0)
    attention_bias, mlp_bias = (f"blk.0.{name}.bias" in model.catalogue for name in ("attn_output", "ffn_down"))
    for layer in model.layers():
        layer.norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
        layer.attention(heads, paired=True, qkv_bias=attention_bias, output_bias=attention_bias)
        layer.mlp(width, bias=mlp_bias)
    fields = {"intermediate_size": width, "attention_bias": attention_bias, "mlp_bias": mlp_bias}
    return model.ends(architecture, model_type) | heads.fields() | fields | {"rope_parameters": model.rope(heads)}


def llama(model: Decoder) -> Fields:
    """The converter gives Mistral this name too. It drops the sliding window of the first Mistral 7B."""
    return _dense(model, "LlamaForCausalLM", "llama")


def mistral3(model: Decoder) -> Fields:
    """Mistral Small 3 is a Llama. Ministral 3 and Devstral 2 also scale their queries with the position."""
    if "attention.temperature_scale" not in model.metadata:
        return _dense(model, "LlamaForCausalLM", "llama")
    fields = _dense(model, "Ministral3ForCausalLM", "ministral3")
    model.metadata.expect("rope.scaling.type", "yarn")
    fields["rope_parameters"] |= {
        "llama_4_scaling_beta": model.metadata.number("attention.temperature_scale"),
        "mscale": 1.0,
        "mscale_all_dim": model.metadata.number("rope.scaling.yarn_log_multiplier"),
    }
    return fields


def granite(model: Decoder) -> Fields:
    metadata, fields = model.metadata, _dense(model, "GraniteForCausalLM", "granite")
    metadata.expect("rope.scaling.finetuned", True)  # false would turn rope off
    return fields | {
        "attention_multiplier": metadata.positive("attention.scale", fields["head_dim"] ** -0.5),
        "embedding_multiplier": metadata.positive("embedding_scale", 1.0),
        "residual_multiplier": metadata.positive("residual_scale", 1.0),
        "logits_scaling": metadata.positive("logit_scale"),
    }


ARCHITECTURES = {"llama": llama, "mistral3": mistral3, "granite": granite}

"""The language models of Gemma 3 and Gemma 4. The converter adds 1 to Gemma 3's norms, and leaves Gemma 4's alone."""

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf import rope
from sglang_xpu.weights.gguf.architectures._decoder import Decoder, Heads, Layer, minus_one
from sglang_xpu.weights.gguf.catalogue import Piece
from sglang_xpu.weights.refusal import Refusal

NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA3_27B_LAYERS = 62


def _shared_fields(model: Decoder, full_rope: Fields) -> Fields:
    metadata = model.metadata
    sliding_rope = {"rope_type": "default", "rope_theta": metadata.positive("rope.freq_base_swa", 10000.0)}
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": metadata.size("attention.sliding_window"),
        "layer_types": model.layer_types(period=6),
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0.0) or None,
    }


def gemma3(model: Decoder) -> Fields:
    heads, width = model.heads(), model.metadata.size("feed_forward_length")
    for layer in model.layers():
        layer.norms(0, minus_one, **NORMS)
        layer.attention(heads)
        layer.head_norms(heads, minus_one)
        layer.mlp(width)
    # The file does not hold the attention scale. As llama.cpp does, we know the one model that differs by its depth.
    scalar = model.hidden // heads.queries if model.depth == GEMMA3_27B_LAYERS else heads.size
    fields = _shared_fields(model, model.rope(heads)) | {"intermediate_size": width, "query_pre_attn_scalar": scalar}
    return model.ends("Gemma3ForCausalLM", "gemma3_text", minus_one) | heads.fields() | fields


def _gemma4_heads(model: Decoder) -> list[Heads]:
    """Returns each layer's heads. Layers with a sliding window have smaller heads, and may have more key heads."""
    metadata, sizes = model.metadata, {}
    for kind, suffix in ("full_attention", ""), ("sliding_attention", "_swa"):
        sizes[kind] = metadata.size(f"attention.key_length{suffix}")
        metadata.expect(f"attention.value_length{suffix}", sizes[kind])
        metadata.expect(f"rope.dimension_count{suffix}", sizes[kind])
    queries, keys = metadata.size("attention.head_count"), metadata.sizes("attention.head_count_kv", model.depth)
    kinds = model.layer_types(period=6)
    is_regular = len(set(zip(kinds, keys, strict=True))) == len(set(kinds)) == 2 and kinds[-1] == "full_attention"
    if not is_regular or not all(count and queries % count == 0 for count in keys):
        raise Refusal("its gemma4.attention.sliding_window_pattern and head_count_kv do not describe a Gemma 4.")
    return [Heads(queries, count, sizes[kind]) for kind, count in zip(kinds, keys, strict=True)]


def _gemma4_attention(layer: Layer, heads: Heads, has_keys: bool, has_values: bool) -> None:
    """A layer that reads an earlier layer's KV cache needs no k and v, though some files hold them."""
    hidden = layer.model.hidden
    layer.norms(heads.size, attn_q_norm="self_attn.q_norm")
    layer.linear("attn_q", "self_attn.q_proj", heads.queries * heads.size, hidden)
    layer.linear("attn_output", "self_attn.o_proj", hidden, heads.queries * heads.size)
    if has_keys or layer.has("attn_k.weight"):
        layer.norms(heads.size, attn_k_norm="self_attn.k_norm")
        keys, values = (layer.piece(f"self_attn.{part}_proj.weight", heads.keys * heads.size, hidden) for part in "kv")
        layer.add("attn_k.weight", keys if has_values else keys._replace(copied_to=values.name))
        if has_values:
            layer.add("attn_v.weight", values)


def _gemma4_experts(model: Decoder) -> Fields:
    if not model.metadata.size("expert_count", 0, least=0):
        return {}
    (count, used), width = model.expert_counts(), model.metadata.size("expert_feed_forward_length")
    for layer in model.layers():
        layer.linear("ffn_gate_inp", "router.proj", count, model.hidden)
        layer.add("ffn_gate_inp.scale", layer.piece("router.scale", model.hidden))
        layer.add("ffn_down_exps.scale", layer.piece("router.per_expert_scale", count))
        layer.experts(count, width, "experts")
        layer.norms(pre_ffw_norm_2="pre_feedforward_layernorm_2")
        layer.norms(post_ffw_norm_1="post_feedforward_layernorm_1", post_ffw_norm_2="post_feedforward_layernorm_2")
    return {"enable_moe_block": True, "num_experts": count, "top_k_experts": used, "moe_intermediate_size": width}


def _gemma4_layer_inputs(model: Decoder) -> Fields:
    """The small models have a second embedding, of which each layer reads its own columns."""
    if not (size := model.metadata.size("embedding_length_per_layer_input", least=0)):
        return {"hidden_size_per_layer_input": 0}
    add, hidden, total = model.catalogue.add, model.hidden, model.depth * size
    vocabulary = model.catalogue.entry("per_layer_token_embd.weight").shape[0]
    add("per_layer_token_embd.weight", Piece("model.embed_tokens_per_layer.weight", (vocabulary, total)))
    add("per_layer_model_proj.weight", Piece("model.per_layer_model_projection.weight", (total, hidden)))
    add("per_layer_proj_norm.weight", Piece("model.per_layer_projection_norm.weight", (size,)))
    for layer in model.layers():
        layer.linear("inp_gate", "per_layer_input_gate", size, hidden)
        layer.linear("proj", "per_layer_projection", hidden, size)
        layer.norms(post_norm="post_per_layer_input_norm")
    return {"hidden_size_per_layer_input": size, "vocab_size_per_layer_input": vocabulary}


def gemma4(model: Decoder) -> Fields:
    metadata, heads, kinds = model.metadata, _gemma4_heads(model), model.layer_types(period=6)
    if (shared := metadata.size("attention.shared_kv_layers", 0, least=0)) >= model.depth:
        raise metadata.wrong("attention.shared_kv_layers", f"less than {model.depth}")
    widths = metadata.sizes("feed_forward_length", model.depth)
    double_wide = widths[-1] != widths[0]  # the layers that share a KV cache may have twice the MLP
    first_full, first_sliding = kinds.index("full_attention"), kinds.index("sliding_attention")
    keys_as_values = f"blk.{first_full}.attn_v.weight" not in model.catalogue
    for index, layer in enumerate(model.layers()):
        is_shared, has_values = index >= model.depth - shared, kinds[index] != "full_attention" or not keys_as_values
        layer.norms(0, None, **NORMS)
        layer.add("layer_output_scale.weight", layer.piece("layer_scalar", 1))
        _gemma4_attention(layer, heads[index], not is_shared, has_values)
        layer.mlp(widths[0] * (2 if is_shared and double_wide else 1))
    full = heads[first_full]
    if not keys_as_values and full.keys != heads[first_sliding].keys:
        raise metadata.wrong("attention.head_count_kv", "the same for every layer")
    fields = _shared_fields(model, rope.proportional(metadata, model.catalogue, full.size))
    fields |= {"global_head_dim": full.size, "attention_k_eq_v": keys_as_values, "num_kv_shared_layers": shared}
    fields |= {"num_global_key_value_heads": full.keys if keys_as_values else None}
    fields |= {"intermediate_size": widths[0], "use_double_wide_mlp": double_wide}
    fields |= heads[first_sliding].fields() | _gemma4_experts(model) | _gemma4_layer_inputs(model)
    return model.ends("Gemma4ForCausalLM", "gemma4_text") | fields


ARCHITECTURES = {"gemma3": gemma3, "gemma4": gemma4}

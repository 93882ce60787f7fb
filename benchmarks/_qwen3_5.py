"""Writes the configurations of Qwen3.5's language models, for engines that load random weights."""

import transformers

# SMALL is Qwen3.5-4B, LARGE is Qwen3.5-27B, and MOE is Qwen3.5-35B-A3B.
SMALL = {"hidden_size": 2560, "intermediate_size": 9216, "num_attention_heads": 16, "linear_num_value_heads": 32}
SMALL |= {"tie_word_embeddings": True}
LARGE = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48}
MOE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}
MOE |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
MOE |= {"shared_expert_intermediate_size": 512}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}


def write(folder, sizes, layers):
    name = "Qwen3_5Moe" if "num_experts" in sizes else "Qwen3_5"
    getattr(transformers, f"{name}TextConfig")(
        **{"num_key_value_heads": 4} | sizes,
        architectures=[f"{name}ForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=layers,
        full_attention_interval=4,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        head_dim=256,
        linear_num_key_heads=16,
        vocab_size=248320,
        rope_parameters=ROPE,
    ).save_pretrained(folder)
    return folder

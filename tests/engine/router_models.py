"""A tiny model for each kind of router, and for the hybrids. The router's keys are those that transformers saves."""

import torch
import transformers as hf

from tests.engine.attention_models import SIZES, _edit, _saved

ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4}


def _telling(name, weight):
    """transformers starts these at values with which a mistake would not show."""
    if name.endswith(("correction_bias", "expert_bias")):
        return 0.2 * torch.randn_like(weight)
    if name.endswith((".gate.weight", "conv1d.weight", "conv.conv.weight")):
        return 0.3 * torch.randn_like(weight)
    return torch.linspace(-3, 0, len(weight)) if name.endswith("A_log") else weight


def _build(config, **hub):
    return _saved(config, finish=lambda folder: _edit(folder, _telling), **hub)


def deepseek_v2_lite(**hub):
    return _build(hf.DeepseekV2Config(**SIZES | ROUTED | LATENT | {"q_lora_rank": None}), **hub)


def deepseek_v2():
    return _build(hf.DeepseekV2Config(**SIZES | GROUPED | LATENT, topk_method="group_limited_greedy"))


def deepseek_v3():
    return _build(hf.DeepseekV3Config(**SIZES | GROUPED | LATENT, first_k_dense_replace=0))


def glm4_7_flash():
    return _build(hf.Glm4MoeLiteConfig(**SIZES | ROUTED | LATENT))


def ernie4_5():
    experts = {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 32, "moe_layer_start_index": 0}
    return _build(hf.Ernie4_5_MoeConfig(**SIZES | experts))


def minimax_m2():
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}
    return _build(hf.MiniMaxM2Config(**SIZES | experts, head_dim=16), rotary_dim=16, use_qk_norm=True)


def lfm2_moe():
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_dense_layers": 1}
    sizes = SIZES | {"tie_word_embeddings": True, "layer_types": ["conv", "full_attention"]}
    return _build(hf.Lfm2MoeConfig(**sizes | experts, routed_scaling_factor=1.5))


def nemotron3():
    """`n_group` counts the groups of experts, and `n_groups` Mamba's."""
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 8, "ssm_state_size": 16, "chunk_size": 16}
    layers = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"], "head_dim": 16}
    config = hf.NemotronHConfig(**SIZES | GROUPED | mamba | layers, moe_shared_expert_intermediate_size=32)
    return _build(config, hybrid_override_pattern="M*E")


MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}


def granite4_h():
    experts = {"num_local_experts": 4, "intermediate_size": 32, "shared_intermediate_size": 64}
    layers = {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    return _build(hf.GraniteMoeHybridConfig(**SIZES | MAMBA | experts | layers))


def falcon_h1():
    mamba = MAMBA | {"mamba_d_ssm": 128, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    return _build(hf.FalconH1Config(**SIZES | mamba | {"num_hidden_layers": 1}, head_dim=16))

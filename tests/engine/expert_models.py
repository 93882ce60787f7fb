"""A tiny model for each thing that a layer of experts can ask for."""

import torch
import transformers as hf

from tests.engine import hybrid
from tests.engine.attention_models import GEMMA, MIXED, SIZES, _edit, _saved

# The interpreter is slow, and these ops never meet an expert, a quantised weight or an adapter.
QUICK = {"SGLANG_XPU_PROVIDER": "paged_attention=torch,gdn=torch,conv=torch,rope=torch,norm=torch,sampling=torch"}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}


def gemma4():
    """gelu, in its tanh form."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    inputs = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 0}
    return _saved(hf.Gemma4TextConfig(**GEMMA | experts | inputs, global_head_dim=32))


def nemotron():
    """relu2 with no gate, beside a shared expert. SGLang needs a Mamba layer, which is muted so that it cannot err."""

    def muted(folder):
        _edit(folder, lambda name, weight: 0 * weight if name.endswith("out_proj.weight") else weight)

    experts = ROUTED | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 8, "ssm_state_size": 16, "chunk_size": 16}
    layers = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"], "head_dim": 16}
    return _saved(hf.NemotronHConfig(**SIZES | experts | mamba | layers), finish=muted, hybrid_override_pattern="M*E")


def gpt_oss():
    """Clamped at a limit that many gates pass, with biases. No rounding can change a route: all experts are taken."""

    def with_biases(folder):
        _edit(folder, lambda name, weight: 0.3 * torch.randn_like(weight) if name.endswith("proj_bias") else weight)

    rope = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 4.0, "original_max_position_embeddings": 128}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    layer = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 64, "initializer_range": 0.06}
    config = hf.GptOssConfig(**SIZES | layer, head_dim=32, sliding_window=8, layer_types=MIXED, rope_parameters=rope)
    return _saved(config, finish=with_biases, swiglu_limit=0.5, experts_per_token=2, dtype="bfloat16")


def llama4():
    """The router's weight is on the expert's input."""
    text = SIZES | {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 4, "head_dim": 16}
    widths = ("hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim")
    tower = dict.fromkeys(widths, 32) | {"intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    tower |= {"image_size": 28}
    config = hf.Llama4Config(text_config=text | {"use_qk_norm": False}, vision_config=tower, tie_word_embeddings=False)
    return _saved(config, hf.AutoModelForImageTextToText)


def glm4():
    """Its routed experts are scaled, and its shared expert is not."""
    experts = ROUTED | {"moe_intermediate_size": 32, "n_shared_experts": 1, "first_k_dense_replace": 0}
    return _saved(hf.Glm4MoeConfig(**SIZES | experts, head_dim=32))


def granite():
    """Its layer of experts sums over the GPUs by itself."""
    return _saved(
        hf.GraniteMoeConfig(**SIZES | {"intermediate_size": 32}, num_local_experts=4, attention_multiplier=0.25)
    )


def qwen3_5():
    """A gated shared expert, behind a gated delta net."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    sizes = {name: value for name, value in hybrid._text().items() if name != "intermediate_size"}
    config = hf.Qwen3_5MoeTextConfig(**sizes | experts, shared_expert_intermediate_size=64)
    return hybrid._write(config, hf.AutoModelForCausalLM, str)

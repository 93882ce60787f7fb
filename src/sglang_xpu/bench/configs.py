"""A model's sizes on one GPU, from its config alone."""

from typing import Any

import torch
import transformers

from sglang_xpu.ops.models import Model


def read(name: str, dtype: str, tp_size: int, lora_rank: int) -> Model:
    """`name` is a folder or a name on the Hugging Face hub. `dtype` may be "auto", as for SGLang."""
    config = transformers.AutoConfig.from_pretrained(name).get_text_config()

    def field(name: str, default: Any = 0) -> Any:
        return getattr(config, name, None) or default

    def share(name: str, default: int = 0) -> int:
        return -(-field(name, default) // tp_size)

    gemma, rope = "gemma" in config.model_type, field("rope_parameters", {})
    saved = torch.bfloat16 if field("dtype") == torch.bfloat16 or gemma else torch.float16
    head_size = field("head_dim", config.hidden_size // config.num_attention_heads)
    experts = field("num_experts") or field("num_local_experts")
    return Model(
        name,
        saved if dtype == "auto" else getattr(torch, dtype),
        hidden=config.hidden_size,
        intermediate=share("shared_expert_intermediate_size" if experts else "intermediate_size"),
        heads=share("num_attention_heads"),
        kv_heads=share("num_key_value_heads", config.num_attention_heads),
        head_size=head_size,
        rotary=int(head_size * rope.get("partial_rotary_factor", 1)),
        vocab=config.vocab_size,
        activation="gelu_tanh" if gemma else "silu",
        lora_rank=lora_rank,
        lora_slots=8,
        experts=experts,
        top_k=field("num_experts_per_tok"),
        expert_intermediate=share("moe_intermediate_size", field("intermediate_size")) if experts else 0,
        gdn_key_heads=share("linear_num_key_heads"),
        gdn_value_heads=share("linear_num_value_heads"),
        gdn_key_size=field("linear_key_head_dim"),
        gdn_value_size=field("linear_value_head_dim"),
        gdn_conv_width=field("linear_conv_kernel_dim"),
        mrope_sections=tuple(rope.get("mrope_section", ())),
        mrope_interleaved=rope.get("mrope_interleaved", False),
    )

"""A model as the ops see it: the sizes on one GPU. Zero means that it has no such part."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Model:
    name: str
    dtype: torch.dtype
    hidden: int
    intermediate: int  # of the dense MLP
    heads: int
    kv_heads: int
    head_size: int
    rotary: int  # how much of a head rope turns
    vocab: int
    neox: bool = True
    activation: str = "silu"  # or "gelu", "gelu_tanh"
    norm_shift: float = 0.0  # 1 where norms scale by 1 + weight, as Gemma's do
    head_norm: bool = False  # whether q and k are normed per head
    lora_rank: int = 0  # the pool's
    lora_slots: int = 0
    lora_layers: tuple[tuple[int, tuple[int, ...]], ...] | None = None  # (inputs, slices' outputs); None for a Llama's
    lora_embedding: bool = True
    experts: int = 0
    top_k: int = 0
    expert_intermediate: int = 0
    gdn_key_heads: int = 0
    gdn_value_heads: int = 0
    gdn_key_size: int = 0
    gdn_value_size: int = 0
    gdn_conv_width: int = 0
    gdn_state_dtype: torch.dtype = torch.float32
    mrope_sections: tuple[int, ...] = ()
    mrope_interleaved: bool = False
    dit_hidden: int = 0  # these five are a diffusion transformer's
    dit_intermediate: int = 0
    dit_heads: int = 0
    dit_head_size: int = 0
    dit_rotary: int = 0


# fmt: off
MODELS = (
    Model(
        "Llama-3.1-8B", torch.float16, hidden=4096, intermediate=14336, heads=32, kv_heads=8, head_size=128,
        rotary=128, vocab=128256, lora_rank=16, lora_slots=8,
    ),
    Model(
        "Llama-3.2-1B", torch.bfloat16, hidden=2048, intermediate=8192, heads=32, kv_heads=8, head_size=64,
        rotary=64, vocab=128256, lora_rank=64, lora_slots=8,
    ),
    Model(
        "Qwen3-30B-A3B", torch.bfloat16, hidden=2048, intermediate=0, heads=32, kv_heads=4, head_size=128,
        rotary=128, vocab=151936, head_norm=True, lora_rank=16, lora_slots=8, experts=128, top_k=8,
        expert_intermediate=768,
    ),
    Model(
        "Qwen3.5-4B", torch.bfloat16, hidden=2560, intermediate=9216, heads=16, kv_heads=4, head_size=256,
        rotary=64, vocab=248320, norm_shift=1.0, head_norm=True, gdn_key_heads=16, gdn_value_heads=32,
        gdn_key_size=128, gdn_value_size=128, gdn_conv_width=4, mrope_sections=(11, 11, 10), mrope_interleaved=True,
    ),
    Model(
        "MiniMax-H3", torch.bfloat16, hidden=0, intermediate=0, heads=0, kv_heads=0, head_size=0, rotary=0, vocab=0,
        dit_hidden=5376, dit_intermediate=14336, dit_heads=56, dit_head_size=128, dit_rotary=96,
    ),
)
# fmt: on

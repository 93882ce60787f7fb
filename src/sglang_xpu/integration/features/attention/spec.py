"""One attention layer that reads the KV cache."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP16, LLAMA_1B, LLAMA_8B, QWEN3_5, QWEN3_MOE, Spec


@dataclass(frozen=True)
class CachedAttention(Spec):
    heads: int
    kv_heads: int
    head_size: int


EXAMPLES = {
    LLAMA_8B: CachedAttention(FP16, 32, 8, 128),
    LLAMA_1B: CachedAttention(BF16, 32, 8, 64),
    QWEN3_MOE: CachedAttention(BF16, 32, 4, 128),
    QWEN3_5: CachedAttention(BF16, 16, 4, 256),
}

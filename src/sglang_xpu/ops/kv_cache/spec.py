"""The spec of one attention layer's write to the KV cache."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP16, LLAMA_1B, LLAMA_8B, QWEN3_5, QWEN3_MOE, Spec


@dataclass(frozen=True)
class KvStore(Spec):
    width: int  # the number of elements in one token's keys, over all heads


EXAMPLES = {
    LLAMA_8B: [KvStore(FP16, 1024)],
    LLAMA_1B: [KvStore(BF16, 512)],
    QWEN3_MOE: [KvStore(BF16, 512)],
    QWEN3_5: [KvStore(BF16, 1024)],
}

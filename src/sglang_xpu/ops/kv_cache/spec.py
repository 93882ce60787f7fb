"""The KV store of one attention layer."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP16, LLAMA_1B, LLAMA_8B, QWEN3_5, QWEN3_MOE, Spec


@dataclass(frozen=True)
class KvStore(Spec):
    width: int  # of one token's keys, over all heads
    strides: tuple[int, int]  # from one token to the next: of the new keys, then of the new values


EXAMPLES = {
    LLAMA_8B: [KvStore(FP16, 1024, (6144, 6144))],
    LLAMA_1B: [KvStore(BF16, 512, (3072, 3072))],
    QWEN3_MOE: [KvStore(BF16, 512, (5120, 5120))],
    QWEN3_5: [KvStore(BF16, 1024, (1024, 10240))],
}

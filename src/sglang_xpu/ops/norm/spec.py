"""One RMS norm."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP16, LLAMA_1B, LLAMA_8B, QWEN3_5, QWEN3_MOE, Spec


@dataclass(frozen=True)
class Norm(Spec):
    width: int
    shift: float = 0.0  # 1 where the gain is 1 + weight, as in Gemma
    heads: int = 0  # not 0 if the input is [tokens, heads, width], and is read where a projection left it
    gap: int = 0  # what lies between one token's input and the next's


@dataclass(frozen=True)
class ResidualNorm(Spec):
    """A norm of the sum of its input and the residual stream."""

    width: int
    shift: float = 0.0


EXAMPLES = {
    LLAMA_8B: [Norm(FP16, 4096), ResidualNorm(FP16, 4096)],
    LLAMA_1B: [Norm(BF16, 2048), ResidualNorm(BF16, 2048)],
    QWEN3_MOE: [Norm(BF16, 2048), ResidualNorm(BF16, 2048), Norm(BF16, 128)],
    QWEN3_5: [Norm(BF16, 2560, 1.0), ResidualNorm(BF16, 2560, 1.0), Norm(BF16, 256, 1.0)],
}

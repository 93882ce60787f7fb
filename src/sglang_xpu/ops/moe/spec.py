"""The router and the experts of one MoE layer."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, QWEN3_MOE, Spec


@dataclass(frozen=True)
class Router(Spec):
    """`dtype` is that of the logits."""

    experts: int
    top_k: int
    score: str = "softmax"  # or "sigmoid", "sigmoid+bias"
    renormalize: bool = True


@dataclass(frozen=True)
class Experts(Spec):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


EXAMPLES = {QWEN3_MOE: [Router(BF16, 128, 8), Experts(BF16, 128, 8, hidden=2048, intermediate=768)]}

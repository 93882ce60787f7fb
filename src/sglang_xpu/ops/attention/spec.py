"""Describes one attention layer of a diffusion model."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, H3, Spec


@dataclass(frozen=True)
class Attention(Spec):
    heads: int
    head_size: int


EXAMPLES = {
    H3: [Attention(BF16, heads=56, head_size=128)],
    "Stable Diffusion 3.5 Large": [Attention(BF16, heads=38, head_size=64)],
}

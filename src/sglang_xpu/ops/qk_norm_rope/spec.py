"""An attention layer whose head norm and rope SGLang asks for in one call."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP32, QWEN3_MOE
from sglang_xpu.ops.rope.spec import Heads


@dataclass(frozen=True)
class NormedRope(Heads):
    rotary: int  # how much of a head is turned


EXAMPLES = {QWEN3_MOE: [NormedRope(BF16, (32, 4), 128, (5120, 5120), True, FP32, rotary=128)]}

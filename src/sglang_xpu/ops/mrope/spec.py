"""The multimodal rope of one attention layer."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP32, QWEN3_5
from sglang_xpu.ops.rope.spec import Heads


@dataclass(frozen=True)
class MultimodalRope(Heads):
    sections: tuple[int, ...]  # how many pairs follow time, height and width
    interleaved: bool


EXAMPLES = {
    QWEN3_5: [MultimodalRope(BF16, (16, 4), 256, (4096, 1024), True, FP32, sections=(11, 11, 10), interleaved=True)],
}

"""Describes the experts of one MoE layer, as sharded on this GPU."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, GPT_OSS, QWEN3_MOE, Spec
from sglang_xpu.ops.experts.layout import SILU, Nonlinearity
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.mxfp4 import Mxfp4
from sglang_xpu.weights.codecs.plain import PLAIN


@dataclass(frozen=True)
class ExpertLayer(Spec):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    function: Nonlinearity = SILU
    formats: tuple[Codec, Codec] = PLAIN, PLAIN  # of gate_up and of down
    biases: tuple[bool, bool] = False, False
    columns: tuple[int, int] | None = None  # the weights' columns, if an `order` makes them outnumber the inputs
    adapted: bool = False  # whether a call may have `Hooks`, through which LoRA is applied


_INT4, _MXFP4 = Int4(128), Mxfp4()
_CLAMPED = Nonlinearity("clamped", "alternate", 7.0, 1.702)
EXAMPLES = {
    QWEN3_MOE: [
        ExpertLayer(BF16, 128, 8, 2048, 768, adapted=True),
        ExpertLayer(BF16, 128, 8, 2048, 768, formats=(_INT4, _INT4)),
    ],
    GPT_OSS: [ExpertLayer(BF16, 32, 4, 2880, 2880, _CLAMPED, (_MXFP4, _MXFP4), (True, True))],
}

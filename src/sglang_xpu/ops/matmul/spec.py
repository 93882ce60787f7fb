"""Describes one quantised linear layer."""

from dataclasses import dataclass

from sglang_xpu.ops.core.spec import BF16, FP16, LLAMA_1B, LLAMA_8B, QWEN3_5, Spec
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.k_quants import Q4K, Q6K
from sglang_xpu.weights.codecs.mxfp4 import Mxfp4
from sglang_xpu.weights.codecs.nvfp4 import Nvfp4


def op_name(codec: Codec | type[Codec]) -> str:
    """Returns the name of the op that multiplies by a weight in this codec."""
    return f"quant.{codec.name}"


@dataclass(frozen=True)
class QuantMatmul(Spec):
    """A linear layer whose quantised weight is [outputs, columns]."""

    outputs: int
    columns: int
    format: Codec
    bias: bool = False


EXAMPLES = {
    LLAMA_8B: [
        QuantMatmul(FP16, 28672, 4096, Int4(128)),
        QuantMatmul(FP16, 4096, 14336, Int4(128)),
    ],
    LLAMA_1B: [
        QuantMatmul(BF16, 3072, 2048, Int4(32, zeros=True), bias=True),
        QuantMatmul(BF16, 2048, 8192, Int8()),
    ],
    QWEN3_5: [QuantMatmul(BF16, 18432, 2560, codec) for codec in (Fp8(128), Mxfp4(), Nvfp4(), Q4K(), Q6K())],
}

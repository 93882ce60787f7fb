"""ggml's Q4_1, Q5_0 and Q5_1. Codes are integers, and 32 share a float16 scale. Q4_0 is int4, and Q8_0 is int8."""

from dataclasses import dataclass

import triton
import triton.language as tl

from sglang_xpu.weights.codecs._ggml import GgmlCodec
from sglang_xpu.weights.codecs._ggml_scales import OneLevel
from sglang_xpu.weights.codecs.k_quants import five_bits, four_bits
from sglang_xpu.weights.decoding import integers


@triton.jit
def _five_bits_centred(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 5, 16, DTYPE)


@dataclass(frozen=True)
class Q41(GgmlCodec):
    name, bits, planes = "q4_1", 4, (4,)
    scales, triton_numbers = OneLevel(minimums=True), four_bits
    group: int = 32


@dataclass(frozen=True)
class Q50(GgmlCodec):
    name, bits, planes, zero = "q5_0", 5, (4, 1), 16
    scales, triton_numbers = OneLevel(), _five_bits_centred
    group: int = 32


@dataclass(frozen=True)
class Q51(GgmlCodec):
    name, bits, planes = "q5_1", 5, (4, 1)
    scales, triton_numbers = OneLevel(minimums=True), five_bits
    group: int = 32

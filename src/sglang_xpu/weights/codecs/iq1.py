"""ggml's IQ1_S and IQ1_M, widened to a code for each weight. A number is -1, 0 or 1, plus or minus 1/8.

In IQ1_S a whole group shares the sign of that eighth. Negating the group's scale and codes makes it positive, so a code
needs two bits. In IQ1_M only half a group shares it, and a code's third bit says that it is positive.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codecs._ggml import GgmlCodec
from sglang_xpu.weights.codecs._ggml_scales import TwoLevels
from sglang_xpu.weights.decoding import exactly, integers


@triton.jit
def _eighths(codes: tl.tensor, ZERO: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Decodes codes of 5 bits to (code - ZERO) / 8."""
    return exactly(integers(codes, 5, ZERO, DTYPE)) * tl.full((), 0.125, DTYPE), 1.0, 1.0, 0.0


@triton.jit
def _of_two_bits(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return _eighths(codes << 3, 7, DTYPE)


@triton.jit
def _of_three_bits(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Multiplying by 17 puts a copy of the code above it. The mask keeps the copy's low bits, and the code's third."""
    return _eighths(codes * 17 >> 1 & 0b11010 * (0x10001 if codes.dtype == tl.int32 else 1), 9, DTYPE)


@dataclass(frozen=True)
class Iq1S(GgmlCodec):
    name, bits, planes = "iq1_s", 2, (2,)
    scales, triton_numbers = TwoLevels(), _of_two_bits
    group: int = 32
    block: int = 256

    def numbers(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.to(dtype).sub_(7 / 8)


@dataclass(frozen=True)
class Iq1M(GgmlCodec):
    name, bits, planes = "iq1_m", 3, (2, 1)
    scales, triton_numbers = TwoLevels(), _of_three_bits
    group: int = 16
    block: int = 256

    def numbers(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return (codes & 3).to(dtype).add_(codes >> 2, alpha=1 / 4).sub_(9 / 8)

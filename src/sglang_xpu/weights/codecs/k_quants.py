"""ggml's K-quants, Q2_K to Q6_K. Codes are integers, and scales have two levels: a group's, and its block's."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from sglang_xpu.weights.codecs._ggml import GgmlCodec
from sglang_xpu.weights.codecs._ggml_scales import TwoLevels, TwoLevelsWithMinimums
from sglang_xpu.weights.decoding import integers


@triton.jit
def _two_bits(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 2, 0, DTYPE)


@triton.jit
def _three_bits_centred(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 3, 4, DTYPE)


@triton.jit
def four_bits(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 4, 0, DTYPE)


@triton.jit
def five_bits(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 5, 0, DTYPE)


@triton.jit
def _six_bits_centred(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 6, 32, DTYPE)


@dataclass(frozen=True)
class Q2K(GgmlCodec):
    name, bits, planes = "q2_k", 2, (2,)
    scales, triton_numbers = TwoLevelsWithMinimums(torch.uint8), _two_bits
    group: int = 16
    block: int = 256


@dataclass(frozen=True)
class Q3K(GgmlCodec):
    name, bits, planes, zero = "q3_k", 3, (2, 1), 4
    scales, triton_numbers = TwoLevels(), _three_bits_centred
    group: int = 16
    block: int = 256


@dataclass(frozen=True)
class Q4K(GgmlCodec):
    name, bits, planes = "q4_k", 4, (4,)
    scales, triton_numbers = TwoLevelsWithMinimums(torch.int16), four_bits
    group: int = 32
    block: int = 256


@dataclass(frozen=True)
class Q5K(GgmlCodec):
    name, bits, planes = "q5_k", 5, (4, 1)
    scales, triton_numbers = TwoLevelsWithMinimums(torch.int16), five_bits
    group: int = 32
    block: int = 256


@dataclass(frozen=True)
class Q6K(GgmlCodec):
    name, bits, planes, zero = "q6_k", 6, (4, 2), 32
    scales, triton_numbers = TwoLevels(), _six_bits_centred
    group: int = 16
    block: int = 256

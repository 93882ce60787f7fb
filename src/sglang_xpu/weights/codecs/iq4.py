"""ggml's IQ4_NL and IQ4_XS. A code picks one of 16 integers, which lie closer together near zero."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codecs._ggml import GgmlCodec
from sglang_xpu.weights.codecs._ggml_scales import OneLevel, TwoLevels
from sglang_xpu.weights.decoding import halves

LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


@functools.cache
def _levels(device: torch.device) -> Tensor:
    """The table is kept, because a graph cannot capture its copy to the device."""
    return torch.tensor(LEVELS, dtype=torch.int8, device=device)


@triton.jit
def _numbers(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Registers cannot be indexed, so a quartic stands for the table. Rounded down, it is exact, with 0.06 to spare."""
    code = halves(codes).to(tl.float32)
    curve = (((0.00158604 * code + 0.0310864) * code - 1.371927) * code + 24.17383) * code - 126.067
    return tl.floor(curve).to(DTYPE), 1.0, 1.0, 0.0


class _Iq4(GgmlCodec):
    bits, planes, triton_numbers, single_chain = 4, (4,), _numbers, False

    def numbers(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return _levels(codes.device)[codes.int()].to(dtype)


@dataclass(frozen=True)
class Iq4Nl(_Iq4):
    name, scales = "iq4_nl", OneLevel()
    group: int = 32


@dataclass(frozen=True)
class Iq4Xs(_Iq4):
    name, scales = "iq4_xs", TwoLevels()
    group: int = 32
    block: int = 256

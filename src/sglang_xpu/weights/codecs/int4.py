"""int4: a weight is (code - zero point) * scale. Codes and zero points are 0 to 15, and the default zero point is 8.

oneDNN's int4 matmul reads the same tensors as our kernels, if the groups hold whole blocks of the plane.
"""

import torch
import triton
import triton.language as tl

from sglang_xpu.weights.codec import Part
from sglang_xpu.weights.codecs._integer import IntegerCodec
from sglang_xpu.weights.decoding import Decoder, integers
from sglang_xpu.weights.layouts import Plane


@triton.jit
def _unsigned(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 4, 0, DTYPE)


@triton.jit
def _centred(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return integers(codes, 4, 8, DTYPE)


class Int4(IntegerCodec):
    name, bits = "int4", 4
    codes, middle, spread = Part(torch.uint8, 1, Plane(4)), 8, 5.0

    @property
    def decoder(self) -> Decoder:
        return self._decoder(_unsigned if self.zeros else _centred)

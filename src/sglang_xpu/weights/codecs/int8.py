"""int8: a weight is (code - zero point) * scale. Codes and zero points are signed, and the default zero point is 0."""

from typing import Self

import torch
import triton
import triton.language as tl

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._integer import IntegerCodec
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.decoding import Decoder, signed_integers
from sglang_xpu.weights.layouts import Plane


@triton.jit
def _numbers(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return signed_integers(codes, 8, DTYPE)


class Int8(IntegerCodec):
    name, bits, widens = "int8", 8, (Int4.name,)
    codes, middle, spread = Part(torch.int8, 1, Plane(8, torch.int8)), 0, 75.0

    @property
    def decoder(self) -> Decoder:
        return self._decoder(_numbers)

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        """Per-channel scales are always in float32, as there are few of them."""
        return super().parts(dtype if self.group else torch.float32)

    def with_scales_in(self, dtype: torch.dtype) -> Self:
        return super().with_scales_in(dtype) if self.group else self

    def adopt(self, source: Codec, parts: Parts) -> Parts:
        if isinstance(source, Int4):
            unsigned = parts.keys() - {"scales"}
            parts = parts | {name: parts[name].to(torch.int8) - source.middle for name in unsigned}
        return super().adopt(source, parts)

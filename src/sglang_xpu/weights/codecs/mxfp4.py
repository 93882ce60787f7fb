"""MXFP4: a weight is code * 2 ** (scale - 127). A code is an e2m1, and 32 of them share one byte of scale."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._floats import e2m1, e8m0
from sglang_xpu.weights.codecs._scales import isolated, levelling_scales, scaled, typical_exponent
from sglang_xpu.weights.decoding import Decoder, minifloats
from sglang_xpu.weights.layouts import TRANSPOSED, Plane

BIAS = 127


@triton.jit
def _numbers(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return minifloats(codes, 2, 1, DTYPE)


@triton.jit
def _scale(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """A scale is the exponent field of a bfloat16 or a float32."""
    if tl.bfloat16 == DTYPE:
        scale = (entries[0].to(tl.int16) << 7).to(DTYPE, bitcast=True)
    else:
        scale = (entries[0].to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale


@dataclass(frozen=True)
class Mxfp4(Codec):
    name, bits = "mxfp4", 4
    group: int = 32

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        return {"codes": Part(torch.uint8, 1, Plane(4)), "scales": Part(torch.uint8, self.group, TRANSPOSED)}

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return scaled(e2m1(parts["codes"], dtype), e8m0(parts["scales"]), self.group)

    @property
    def decoder(self) -> Decoder:
        return Decoder((4,), (self.group,), _numbers, scale=_scale)

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        tensors["scales"].view(torch.uint8).remainder_(3).add_(BIAS - 1 + typical_exponent(columns, spread=3.0))

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        codes = torch.arange(16, dtype=torch.uint8)
        exponents = (8 * levelling_scales(e2m1(codes, torch.float32), generator)).log2().floor()
        groups = self.parts(torch.float32)["scales"].width(columns)
        scales = (BIAS + exponents).to(torch.uint8).expand(-1, groups)
        return {"codes": isolated(codes, 0, columns, self.bits), "scales": scales}

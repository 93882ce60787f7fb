"""NVFP4: a weight is code * scale * row scale. A code is an e2m1, and 16 of them share a scale, a non-negative e4m3.

A checkpoint has one float32 global scale for each module. It is repeated for each row here, so that q, k and v, or a
layer's experts, each keep their own within one segment.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._floats import E4M3_NAN, e2m1, e4m3
from sglang_xpu.weights.codecs._scales import isolated, levelling_scales, make_scales_plausible, scaled
from sglang_xpu.weights.decoding import Decoder, exactly, minifloats, second_entry
from sglang_xpu.weights.layouts import TRANSPOSED, Plane


@triton.jit
def _numbers(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return minifloats(codes, 2, 1, DTYPE)


@triton.jit
def _scale(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return exactly(minifloats(entries[0].to(tl.int16), 4, 3, DTYPE))


@dataclass(frozen=True)
class Nvfp4(Codec):
    name, bits = "nvfp4", 4
    group: int = 16

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        return {
            "codes": Part(torch.uint8, 1, Plane(4)),
            "scales": Part(torch.uint8, self.group, TRANSPOSED),
            "row_scales": Part(torch.float32, 0, TRANSPOSED),
        }

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return scaled(e2m1(parts["codes"], dtype), e4m3(parts["scales"], dtype) * parts["row_scales"], self.group)

    @property
    def decoder(self) -> Decoder:
        return Decoder((4,), (self.group, 0), _numbers, scale=_scale, row_scale=second_entry)

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        """A producer scales the largest group to 448, so real scales are large. These are 64 to 240."""
        tensors["scales"].view(torch.uint8).bitwise_and_(0x0F).add_(0x68)
        make_scales_plausible(tensors["row_scales"], columns, spread=3.0 * 150)  # typical code * typical scale

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        """The first 16 rows have every code. The rest have every scale, in an order that mixes large and small."""
        row = torch.arange(E4M3_NAN)
        codes = torch.cat([torch.arange(16), 1 + row % 7]).to(torch.uint8)
        scales = torch.cat([torch.full((16,), E4M3_NAN - 1), 37 * row % E4M3_NAN]).to(torch.uint8)
        return {
            "codes": isolated(codes, 0, columns, self.bits),
            "scales": scales[:, None].expand(-1, self.parts(torch.float32)["scales"].width(columns)),
            "row_scales": levelling_scales(e2m1(codes, torch.float32) * e4m3(scales, torch.float32), generator),
        }

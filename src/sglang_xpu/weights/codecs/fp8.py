"""fp8: a weight is code * scale. A code is the bits of a finite e4m3, and the scales, which are few, are in float32."""

from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._floats import E4M3_NAN, e4m3
from sglang_xpu.weights.codecs._scales import isolated, levelling_scales, make_scales_plausible, scaled
from sglang_xpu.weights.decoding import Decoder, first_entry, minifloats
from sglang_xpu.weights.layouts import TRANSPOSED, Plane


@triton.jit
def _numbers(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    return minifloats(codes, 4, 3, DTYPE)


class Fp8(Codec):
    name, bits = "fp8", 8

    @classmethod
    def examples(cls) -> tuple[Self, ...]:
        return cls(128), cls(), cls(16, ordered=True)

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        return {"codes": Part(torch.uint8, 1, Plane(8)), "scales": Part(torch.float32, self.group, TRANSPOSED)}

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return scaled(e4m3(parts["codes"], dtype), parts["scales"], self.group)

    @property
    def decoder(self) -> Decoder:
        if self.group:
            return Decoder((8,), (self.group,), _numbers, scale=first_entry)
        return Decoder((8,), (0,), _numbers, row_scale=first_entry)

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        codes = tensors["codes"].view(torch.uint8)
        codes -= ((codes & E4M3_NAN) == E4M3_NAN).view(torch.uint8)
        make_scales_plausible(tensors["scales"], columns, spread=100.0)

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        codes = torch.arange(256, dtype=torch.uint8)
        codes[(codes & E4M3_NAN) == E4M3_NAN] = 0
        scales = levelling_scales(e4m3(codes, torch.float32), generator)
        groups = self.parts(torch.float32)["scales"].width(columns)
        return {"codes": isolated(codes, 0, columns, self.bits), "scales": scales.expand(-1, groups)}

"""What int4 and int8 share. A weight is (code - zero point) * scale."""

import dataclasses
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._scales import isolated, levelling_scales, make_scales_plausible, scaled
from sglang_xpu.weights.decoding import Decoder, first_entry, second_entry
from sglang_xpu.weights.layouts import TRANSPOSED


class IntegerCodec(Codec):
    codes: ClassVar[Part]
    middle: ClassVar[int]  # the zero point of a weight that stores none
    spread: ClassVar[float]  # about the standard deviation of random codes

    @classmethod
    def examples(cls) -> tuple[Self, ...]:
        awkward = cls(16, zeros=True, ordered=True, scale_dtype=torch.float32)
        return cls(128), cls(zeros=True), cls(32, zeros=True), cls(64, scale_dtype=torch.float16), awkward

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        parts = {"codes": self.codes, "scales": Part(self.scale_dtype or dtype, self.group, TRANSPOSED)}
        if self.zeros:
            parts["zeros"] = Part(torch.int8, self.group, TRANSPOSED)
        return parts

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        return scaled(parts["codes"].to(dtype), parts["scales"], self.group, self._zero_points(parts))

    def _decoder(self, numbers: Any) -> Decoder:
        """`numbers` is the Triton function that decodes codes. It must subtract `middle` if no zero point is stored."""
        scale = {"scale" if self.group else "row_scale": first_entry}
        if self.zeros:
            return Decoder((self.bits,), (self.group, self.group), numbers, zero=second_entry, **scale)
        return Decoder((self.bits,), (self.group,), numbers, **scale)

    def _zero_points(self, parts: Parts) -> Tensor:
        return parts["zeros"] if "zeros" in parts else torch.full_like(parts["scales"], self.middle, dtype=torch.int8)

    def cancelling(self, parts: Parts) -> Tensor:
        return parts["scales"].float().abs() * 2 ** (self.bits + 1)

    def with_scales_in(self, dtype: torch.dtype) -> Self:
        return dataclasses.replace(self, scale_dtype=dtype)

    def adopt(self, source: Codec, parts: Parts) -> Parts:
        return parts | {"zeros": self._zero_points(parts)} if self.zeros else parts

    def blank(self, parts: Parts, padding: Tensor) -> Parts:
        codes = parts["codes"]
        zero_codes = self._zero_points(parts).to(codes.dtype).repeat_interleave(self.group, -1)[..., : len(padding)]
        return parts | {"codes": torch.where(padding, zero_codes, codes)}

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        make_scales_plausible(tensors["scales"], columns, self.spread)
        if self.zeros and self.bits < 8:
            tensors["zeros"] &= 2**self.bits - 1

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        row = torch.arange(2**self.bits)
        zeros = (5 * row + 3) % len(row) if self.zeros else torch.full_like(row, self.middle)  # a permutation
        codes, zeros = row.to(self.codes.dtype), zeros.to(self.codes.dtype)
        groups = self.parts(torch.float32)["scales"].width(columns)
        parts = {
            "codes": isolated(codes, zeros, columns, self.bits),
            "scales": levelling_scales(codes.float() - zeros, generator).expand(-1, groups),
            "zeros": zeros[:, None].to(torch.int8).expand(-1, groups),
        }
        return {name: parts[name] for name in self.part_names}

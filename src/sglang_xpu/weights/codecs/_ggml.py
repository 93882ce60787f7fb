"""What ggml's formats share. A weight is number * scale - minimum.

A format gives its planes of codes, the number that each code stands for, and one of the schemes of `_ggml_scales`.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._ggml_scales import Scales
from sglang_xpu.weights.codecs._scales import scaled
from sglang_xpu.weights.decoding import Decoder
from sglang_xpu.weights.layouts import Plane

PLANE_NAMES = "codes", "high_codes"


class GgmlCodec(Codec):
    pads = False  # most of these formats have no code for a weight of zero

    planes: ClassVar[tuple[int, ...]]  # the bits of each plane, lowest first
    scales: ClassVar[Scales]
    triton_numbers: ClassVar[Any]  # `Decoder.numbers`
    single_chain: ClassVar[bool] = True  # as in `Decoder`
    zero: ClassVar[int] = 0  # the code whose number is 0, if the numbers are consecutive

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        planes = {name: Part(torch.uint8, 1, Plane(bits)) for name, bits in zip(PLANE_NAMES, self.planes, strict=False)}
        return planes | self.scales.parts(self.group, self.block)

    def split(self, codes: Tensor) -> Parts:
        """Returns the planes of uint8 codes."""
        low, *high = self.planes
        return {"codes": codes & 2**low - 1, "high_codes": codes >> low} if high else {"codes": codes}

    def codes(self, parts: Parts) -> Tensor:
        """Returns the whole codes, in uint8."""
        return parts["codes"] | parts["high_codes"] << self.planes[0] if "high_codes" in parts else parts["codes"]

    def numbers(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.to(dtype).sub_(self.zero)

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        exact = torch.promote_types(dtype, torch.float32)
        scales, minimums = self.scales.decode(parts, self.group, self.block)
        weights = scaled(self.numbers(self.codes(parts), exact), scales, self.group)
        if minimums is not None:
            weights -= minimums.repeat_interleave(self.group, -1)[..., : weights.shape[-1]]
        return weights.to(dtype)

    def cancelling(self, parts: Parts) -> Tensor | None:
        scales, minimums = self.scales.decode(parts, self.group, self.block)
        if minimums is None:
            return scales.abs() * 2 ** (self.bits + 1) if self.zero else None
        return scales.abs() * 2**self.bits + minimums.abs()

    @property
    def decoder(self) -> Decoder:
        spans = tuple(part.span for part in self.scales.parts(self.group, self.block).values())
        terms = {"scale": self.scales.scale, "minimum": self.scales.minimum}
        return Decoder(self.planes, spans, self.triton_numbers, **terms, single_chain=self.single_chain)

    def _all_numbers(self) -> Tensor:
        return self.numbers(torch.arange(2**self.bits, dtype=torch.uint8, device="cpu"), torch.float32)

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        self.scales.make_plausible(tensors, columns, spread=float(self._all_numbers().square().mean().sqrt()))

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        """A row has its code in every column, and a scale of zero in all groups but one."""
        codes = torch.arange(2**self.bits, dtype=torch.uint8)[:, None].expand(-1, columns)
        widths = {name: part.width(columns) for name, part in self.parts(torch.float32).items()}
        scales = self.scales.levelling(self._all_numbers(), generator)
        tables = {name: values.expand(-1, widths[name]) for name, values in scales.items()}
        chosen = torch.arange(widths["scales"]) == torch.arange(len(codes))[:, None] % widths["scales"]
        return self.split(codes) | tables | {"scales": tables["scales"].where(chosen, 0)}

"""ggml's IQ2 and IQ3 types. A weight is sign * magnitude * scale, and a codebook holds vectors of magnitudes.

The plane of codes has only the signs. For each slice of 16 columns, `indices` has a byte for each vector. The high half
of a byte of `scales` has the rest of those indices' bits, and its low half s stands for a scale of 2 s + 1.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs._ggml_scales import for_each_group
from sglang_xpu.weights.codecs._scales import levelling_scales, make_scales_plausible, scaled
from sglang_xpu.weights.decoding import Decoder, minifloats
from sglang_xpu.weights.layouts import CODEBOOK, TRANSPOSED, Plane

SLICE = 16
MAGNITUDES = 64  # each is less than this


@triton.jit
def _word(entries: tl.tuple, quarter: tl.tensor) -> tl.tensor:
    high, low = entries[0].to(tl.int32) >> 4, entries[2].to(tl.int32)
    if entries[2].dtype == tl.int16:  # two vectors, each of two words
        vector = quarter >> 1
        word = (low >> 8 * vector & 255 | (high >> 2 * vector & 3) << 8) * 2 + (quarter & 1)
    else:
        word = low >> 8 * quarter & 255 | (high >> quarter & 1) << 8
    return word


@triton.jit
def _numbers(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Read as a float with 5 bits of mantissa, a sign and a magnitude below 64 stand for a 32nd of that integer."""
    return minifloats(codes, 2, 5, DTYPE)


@triton.jit
def _whole_scale(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return ((entries[0].to(tl.int32) & 15) * 64 + 32).to(tl.float32) * entries[1].to(tl.float32)


@triton.jit
def _quarter_scale(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return _whole_scale(entries, DTYPE) * 0.25


@triton.jit
def _eighth_scale(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return _whole_scale(entries, DTYPE) * 0.125


def _swap_middle_bytes(data: Tensor) -> Tensor:
    """Converts between the order of columns and that of a codebook's words, in either direction."""
    return data.unflatten(-1, (-1, 2, 2)).mT.flatten(-3)


def codebook_of(magnitudes: Tensor) -> Tensor:
    """Returns the words of a codebook, given its vectors as [vectors, their length]."""
    return _swap_middle_bytes(magnitudes.to(torch.uint8).flatten()).view(torch.int32)


@dataclass(frozen=True)
class CodebookCodec(Codec):
    bits, pads = 7, False
    group: int = SLICE
    block: int = 256

    vectors: ClassVar[
        int
    ]  # in the codebook. With only 256, the indices need no high bits, and 32 columns share a scale.
    length: ClassVar[int]  # of a vector
    unit: ClassVar[float]  # a factor of every scale
    triton_scale: ClassVar[Any]

    @property
    def _high_bits(self) -> int:
        """The bits of a byte of `scales` that each index of a slice has."""
        return 4 * self.length // SLICE

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        return {
            "codes": Part(torch.uint8, 1, Plane(1)),
            "scales": Part(torch.uint8, math.gcd(32, self.block) if self.vectors == 256 else SLICE, TRANSPOSED),
            "block_scales": Part(torch.float16, self.block, TRANSPOSED),
            "indices": Part(torch.int16 if self.length == 8 else torch.int32, SLICE, TRANSPOSED),
            "codebook": Part(torch.int32, 0, CODEBOOK, per_row=self.vectors * self.length // 4),
        }

    def _scales_by_slice(self, parts: Parts) -> Tensor:
        repeats = self.parts(torch.float32)["scales"].span // SLICE
        return parts["scales"].repeat_interleave(repeats, -1)[..., : parts["indices"].shape[-1]]

    def magnitudes(self, parts: Parts) -> Tensor:
        """Looks up each weight's magnitude, in uint8."""
        low, high = parts["indices"].int()[..., None], self._scales_by_slice(parts).int()[..., None] >> 4
        quarters = torch.arange(4, dtype=torch.int32, device=low.device)
        words_in_vector = self.length // 4
        vector = quarters // words_in_vector
        indices = low >> 8 * vector & 255 | (high >> self._high_bits * vector & 2**self._high_bits - 1) << 8
        words = parts["codebook"].gather(
            -1, (indices * words_in_vector + quarters % words_in_vector).flatten(-2).long()
        )
        return _swap_middle_bytes(words.view(torch.uint8))[..., : parts["codes"].shape[-1]]

    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        odd = 2 * (self._scales_by_slice(parts) & 15) + 1
        scales = odd * for_each_group(parts["block_scales"], odd, self.block // SLICE) * self.unit
        magnitudes = self.magnitudes(parts).to(torch.promote_types(dtype, torch.float32))
        return scaled(magnitudes.where(parts["codes"] == 0, -magnitudes), scales, SLICE).to(dtype)

    @property
    def decoder(self) -> Decoder:
        _, *tables, codebook = self.parts(torch.float32).values()
        spans = tuple(part.span for part in tables)
        return Decoder((1,), spans, _numbers, scale=self.triton_scale, word=_word, codebook=codebook.per_row)

    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        used = self.vectors // 256 - 1  # of an index's high bits
        tensors["scales"] &= 15 | sum(used << shift for shift in range(4, 8, self._high_bits))
        tensors["codebook"].view(torch.uint8).bitwise_and_(MAGNITUDES - 1)
        make_scales_plausible(tensors["block_scales"], columns, spread=36 * 18 * self.unit)

    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        """Vector m of the codebook has only the magnitude m. A row has its own in one slice, and vector 0 elsewhere."""
        vectors = torch.randint(MAGNITUDES, (self.vectors, self.length), generator=generator)
        vectors[:MAGNITUDES] = torch.arange(MAGNITUDES)[:, None]
        row, described = torch.arange(2 * MAGNITUDES)[:, None], self.parts(torch.float32)
        magnitudes, slices = row % MAGNITUDES, described["indices"].width(columns)
        parts = {
            "codes": row // MAGNITUDES,
            "scales": row % 16,
            "block_scales": levelling_scales((magnitudes * (row % 16 * 2 + 1) * self.unit)[:, 0], generator),
            "indices": (magnitudes * 0x01010101).where(torch.arange(slices) == row % slices, 0),
            "codebook": codebook_of(vectors),
        }
        return {
            name: parts[name].to(part.dtype).expand(len(row), part.width(columns)) for name, part in described.items()
        }


class Iq2Xxs(CodebookCodec):
    name, vectors, length, unit, triton_scale = "iq2_xxs", 256, 8, 1 / 8, _eighth_scale


class Iq2Xs(CodebookCodec):
    name, vectors, length, unit, triton_scale = "iq2_xs", 512, 8, 1 / 8, _eighth_scale


class Iq2S(CodebookCodec):
    name, vectors, length, unit, triton_scale = "iq2_s", 1024, 8, 1 / 8, _eighth_scale


class Iq3Xxs(CodebookCodec):
    name, vectors, length, unit, triton_scale = "iq3_xxs", 256, 4, 1 / 4, _quarter_scale


class Iq3S(CodebookCodec):
    name, vectors, length, unit, triton_scale = "iq3_s", 512, 4, 1, _whole_scale

"""The ways in which ggml's formats store scales and minimums, each with its torch and its Triton decoder.

Every scale and minimum is exact in float32, and so is its product with a number.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.weights.codec import Part, Parts
from sglang_xpu.weights.codecs._scales import levelling_scales, make_scales_plausible
from sglang_xpu.weights.decoding import first_entry, second_entry
from sglang_xpu.weights.layouts import TRANSPOSED


class Scales(ABC):
    scale: Any  # `Decoder.scale`
    minimum: Any = None  # `Decoder.minimum`

    @abstractmethod
    def parts(self, group: int, block: int) -> dict[str, Part]:
        """Describes the tables. The first is `scales`, where a zero gives its group a scale of zero."""

    @abstractmethod
    def decode(self, parts: Parts, group: int, block: int) -> tuple[Tensor, Tensor | None]:
        """Returns each group's scale, and its minimum if it has one, in float32."""

    @abstractmethod
    def make_plausible(self, tensors: dict[str, Tensor], columns: int, spread: float) -> None:
        """As `Codec.make_plausible`, for numbers whose root mean square is `spread`."""

    @abstractmethod
    def levelling(self, numbers: Tensor, generator: torch.Generator) -> Parts:
        """Returns tables of [rows, 1] that bring each row's number to about 1/8, with no minimum."""


def for_each_group(values: Tensor, like: Tensor, repeats: int) -> Tensor:
    """Repeats each block's value for its groups, in float32. `like` has a value for each group."""
    return values.float().repeat_interleave(repeats, -1)[..., : like.shape[-1]]


class OneLevel(Scales):
    """Each group has a float16 scale, and may have a float16 minimum."""

    def __init__(self, minimums: bool = False) -> None:
        self.names = ("scales", "minimums") if minimums else ("scales",)
        self.scale, self.minimum = first_entry, second_entry if minimums else None

    def parts(self, group: int, block: int) -> dict[str, Part]:
        return dict.fromkeys(self.names, Part(torch.float16, group, TRANSPOSED))

    def decode(self, parts: Parts, group: int, block: int) -> tuple[Tensor, Tensor | None]:
        return parts["scales"].float(), parts["minimums"].float() if "minimums" in parts else None

    def make_plausible(self, tensors: dict[str, Tensor], columns: int, spread: float) -> None:
        make_scales_plausible(tensors["scales"], columns, spread)
        if "minimums" in tensors:
            make_scales_plausible(tensors["minimums"], columns, spread=2.0)

    def levelling(self, numbers: Tensor, generator: torch.Generator) -> Parts:
        scales = levelling_scales(numbers, generator).half()
        return {name: scales if name == "scales" else torch.zeros_like(scales) for name in self.names}


@triton.jit
def product_of_entries(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return entries[0].to(tl.float32) * entries[1].to(tl.float32)


class TwoLevels(Scales):
    """Each group has an int8 scale, which multiplies its block's float16 scale."""

    def __init__(self) -> None:
        self.scale = product_of_entries

    def parts(self, group: int, block: int) -> dict[str, Part]:
        return {"scales": Part(torch.int8, group, TRANSPOSED), "block_scales": Part(torch.float16, block, TRANSPOSED)}

    def decode(self, parts: Parts, group: int, block: int) -> tuple[Tensor, Tensor | None]:
        return parts["scales"] * for_each_group(parts["block_scales"], parts["scales"], block // group), None

    def make_plausible(self, tensors: dict[str, Tensor], columns: int, spread: float) -> None:
        make_scales_plausible(tensors["block_scales"], columns, spread * 75)

    def levelling(self, numbers: Tensor, generator: torch.Generator) -> Parts:
        scales = torch.randint(1, 32, (len(numbers), 1), generator=generator, dtype=torch.int8)
        return {"scales": scales, "block_scales": levelling_scales(numbers * scales[:, 0], generator).half()}


@triton.jit
def _product_of_halves(entries: tl.tuple, HALF: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = 8 if entries[0].dtype == tl.int16 else 4
    of_group = entries[0].to(tl.int32) >> HALF * BITS & (1 << BITS) - 1
    of_block = (entries[1] >> HALF * 16).to(tl.int16).to(tl.float16, bitcast=True)
    return of_group.to(tl.float32) * of_block.to(tl.float32)


@triton.jit
def _low_halves(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return _product_of_halves(entries, 0)


@triton.jit
def _high_halves(entries: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return _product_of_halves(entries, 1)


class TwoLevelsWithMinimums(Scales):
    """Each group has an unsigned scale and minimum, which multiply its block's float16 scale and minimum.

    An entry has the scale in its low half and the minimum in its high half, so that one load fetches both.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.bits = dtype, 4 * dtype.itemsize  # of a group's entry, and of each half
        self.scale, self.minimum = _low_halves, _high_halves

    def parts(self, group: int, block: int) -> dict[str, Part]:
        return {"scales": Part(self.dtype, group, TRANSPOSED), "block_scales": Part(torch.int32, block, TRANSPOSED)}

    def decode(self, parts: Parts, group: int, block: int) -> tuple[Tensor, Tensor | None]:
        def product(half: int) -> Tensor:
            of_groups = parts["scales"] >> half * self.bits & 2**self.bits - 1
            of_blocks = (parts["block_scales"] >> half * 16).short().view(torch.float16)
            return of_groups * for_each_group(of_blocks, of_groups, block // group)

        return product(0), product(1)

    def make_plausible(self, tensors: dict[str, Tensor], columns: int, spread: float) -> None:
        """A group's numbers have at most 6 bits in a file. The random bits of a block's become floats of 1 to 2."""
        largest = 2 ** min(self.bits, 6) - 1
        tensors["scales"] &= largest | largest << self.bits
        halves = tensors["block_scales"].view(torch.int16).bitwise_and_(~0x7C00).bitwise_or_(0x3C00)
        floats = halves.view(torch.float16)
        make_scales_plausible(floats, columns, spread * largest * 0.8)
        floats[..., 1::2] *= 2 ** int(spread).bit_length() // 2  # so that a minimum matters as much as a code

    def levelling(self, numbers: Tensor, generator: torch.Generator) -> Parts:
        scales = torch.randint(1, 16, (len(numbers), 1), generator=generator, dtype=self.dtype)
        of_blocks = levelling_scales(numbers * scales[:, 0], generator).half()
        return {"scales": scales, "block_scales": of_blocks.view(torch.int16).int()}

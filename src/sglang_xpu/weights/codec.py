"""Defines `Codec`, which is all that the rest of the project knows about a quantised format.

A *code* is one quantised value. A format stores a weight as a few *parts*, such as its codes, scales and zero points.
Readers make those parts from a checkpoint, and each part becomes one tensor on the device.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from sglang_xpu.weights.decoding import Decoder
from sglang_xpu.weights.layouts import Layout, Storage

GROUPS = (16, 32, 64, 128)  # the group sizes that the kernels take, besides a whole row

# Maps each part's name to its values for some rows, as [..., rows, width] with one value in each element.
Parts = dict[str, Tensor]


class Part(NamedTuple):
    dtype: torch.dtype
    span: int  # the number of columns that share one value: 1 for codes, and 0 for a whole row
    layout: Layout
    per_row: int = 1  # the number of values in a row, if the span is 0

    def width(self, columns: int) -> int:
        """Returns the number of values in a row. The last one may cover fewer columns than the others."""
        return math.ceil(columns / self.span) if self.span else self.per_row

    def storage(self, shape: Sequence[int]) -> Storage:
        """Returns the shape and dtype of this part's tensor, for a weight of [(experts,) outputs, columns]."""
        *experts, outputs, columns = shape
        size, dtype = self.layout.storage(outputs, self.width(columns), self.dtype)
        return (*experts, *size), dtype


@dataclass(frozen=True)
class Codec(ABC):
    """A subclass is a format. An instance holds everything about a weight that selects a kernel, except its size."""

    name: ClassVar[str]
    bits: ClassVar[int]  # of one code
    widens: ClassVar[tuple[str, ...]] = ()  # the names of narrower formats, whose weights `adopt` converts exactly
    pads: ClassVar[bool] = True  # whether `blank` can zero columns of padding, which an `ordered` weight needs

    group: int = 0  # the number of columns that share a scale; 0 means per-channel
    zeros: bool = False  # whether the weight has zero points
    ordered: bool = False  # whether the weight has an `order` for its columns, as with GPTQ's act-order
    scale_dtype: torch.dtype | None = None  # for a format whose scales may have any dtype; None means the model's
    block: int = 0  # for a format with two levels of scale: the number of columns that share one of the upper level

    def __str__(self) -> str:
        options = ["zeros"] if self.zeros else []
        if self.ordered:
            options.append("order")
        if self.scale_dtype:
            options.append(str(self.scale_dtype).removeprefix("torch."))
        if self.block != type(self).block:
            options.append(f"block{self.block}")
        return "+".join([f"{self.name}/{self.group}" if self.group else self.name, *options])

    @abstractmethod
    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        """Describes the format's parts for a model of this dtype, with the codes first."""

    @abstractmethod
    def decode(self, parts: Parts, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weights, [..., rows, columns], computed in `dtype`. This is the torch decoder, for any device."""

    @property
    @abstractmethod
    def decoder(self) -> Decoder:
        """The Triton decoder, which the matmul kernels take as a constexpr."""

    @abstractmethod
    def make_plausible(self, tensors: dict[str, Tensor], columns: int) -> None:
        """Turns random device tensors into a valid weight, for which inputs of about 1 give outputs of about 1.

        Integer tensors arrive with random bits, and float ones with standard normal values. They are changed in place,
        element by element, with steps that every device rounds alike.
        """

    @abstractmethod
    def every_code(self, columns: int, generator: torch.Generator) -> Parts:
        """Returns rows that each have one code in a few columns, and weights of zero in the rest.

        A long sum hides a fault in a rare or a small code. These rows cover every code, and their scales bring all
        codes to about the same magnitude.
        """

    @classmethod
    def examples(cls) -> tuple[Self, ...]:
        """Returns the usual codec of this format, and then others that have each of its options, for test cases."""
        return (cls(),)

    @functools.cached_property
    def part_names(self) -> tuple[str, ...]:
        return tuple(self.parts(torch.float32))

    def nbytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        """Returns the device memory that the parts of a weight of [(experts,) outputs, columns] take."""
        storages = (part.storage(shape) for part in self.parts(dtype).values())
        return sum(math.prod(size) * stored.itemsize for size, stored in storages)

    def cancelling(self, parts: Parts) -> Tensor | None:
        """Returns, for each group, the size of the terms that may cancel in a weight, or None if no terms do.

        A kernel may sum x * code in float32 and then subtract the zero point's share, so error bounds need this size.
        """
        return None

    def with_scales_in(self, dtype: torch.dtype) -> Self:
        """Returns the codec for a checkpoint whose scales have this dtype. Most formats fix that dtype themselves."""
        return self

    def adopt(self, source: "Codec", parts: Parts) -> Parts:
        """Returns the same weights as parts of this format, still in the groups of `source`.

        `source` is of this format or one that it `widens`, and has zero points only if this codec has.
        """
        return parts

    def blank(self, parts: Parts, padding: Tensor) -> Parts:
        """Returns the parts with weights of zero in the columns where `padding` is true."""
        return parts | {"codes": parts["codes"].masked_fill(padding, 0)}

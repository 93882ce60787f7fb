"""How a layer's weights lie in SGLang's pool, on the CPU and inside a kernel.

a is [slots, slices * max_rank, inputs]: an adapter of rank r keeps slice s in rows [s * r, (s + 1) * r).
b is [slots, outputs, max_rank], and `edges` bound each slice's outputs. All else in the pool may hold anything.
"""

import itertools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sglang_xpu.ops.core.tiles import cdiv

MOST_SLICES = 4


class Layer(NamedTuple):
    inputs: int
    max_rank: int
    edges: tuple[int, ...]
    x_stride: int

    @property
    def slices(self) -> int:
        return len(self.edges) - 1

    def blocks(self, columns: int) -> int:
        """How many blocks of so many columns cover the outputs, when none may cross from one slice to the next."""
        return sum(cdiv(end - start, columns) for start, end in itertools.pairwise(self.edges))

    def input_constants(self) -> dict[str, Any]:
        return {"INPUTS": self.inputs, "X_STRIDE": self.x_stride, "SLICES": self.slices, "MAX_RANK": self.max_rank}

    def output_constants(self, out_stride: int) -> dict[str, Any]:
        if self.slices > MOST_SLICES:
            raise ValueError(f"A layer may fuse {MOST_SLICES} LoRA projections, not {self.slices}.")
        ends = (*self.edges[1:], *self.edges[-1:] * MOST_SLICES)
        sizes = {"OUT_STRIDE": out_stride, "SLICES": self.slices, "MAX_RANK": self.max_rank}
        return sizes | {f"END{index}": ends[index] for index in range(MOST_SLICES)}


@triton.jit
def adapter(entry: tl.tensor) -> tuple:
    """The slot, rank and scale of a row or tile."""
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2).to(tl.float32, bitcast=True)


@triton.jit
def _cross(
    part: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    NEXT: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    beyond = first >= EDGE
    unused = (WIDTH + span - 1) // span * span - WIDTH  # of the slice's last block
    return part + beyond.to(tl.int32), tl.where(beyond, first - unused, first), tl.where(beyond, NEXT, end)


@triton.jit
def locate(
    block: tl.tensor, span: tl.tensor, END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr, END3: tl.constexpr
) -> tuple:
    """The slice, first column and slice's end for one of `Layer.blocks(span)`."""
    part, first, end = tl.full((), 0, tl.int32), block * span, tl.full((), END0, tl.int32)
    if END1 > END0:
        part, first, end = _cross(part, first, end, span, END0, END1, END0)
    if END2 > END1:
        part, first, end = _cross(part, first, end, span, END1 - END0, END2, END1)
    if END3 > END2:
        part, first, end = _cross(part, first, end, span, END2 - END1, END3, END2)
    return part, first, end


@triton.jit
def excess(sizes: tl.tensor) -> tl.tensor:
    """What a tile of a x is divided by, so that float16 holds the largest of its `sizes`. Ordinarily it is exactly 1.

    One for each row would cost registers. The cap keeps a row of infinities from spoiling the others.
    """
    largest = tl.max(sizes)
    return tl.where(largest > 65504.0, tl.minimum(largest * (1 / 32768), 1024.0), 1.0)


@triton.jit
def within_rank(
    at: tl.tensor, inside: tl.tensor, index: tl.tensor, rank: tl.tensor, MAX_RANK: tl.constexpr
) -> tl.tensor:
    """A tile whose contiguous axis is the rank, zero past the adapter's own.

    A mask on the adapter's rank would force one load for each element, so the rest is read and then dropped.
    """
    return tl.where(index < rank, tl.load(at, inside & (index < MAX_RANK), 0.0), 0.0).to(at.dtype.element_ty)

"""Loads and stores the form in which prefill holds a state: a tuple of float32 strips, and an exponent for each row.

Strip s is [ROWS, STRIP], and holds the columns from s * STRIP on, divided by 2^exponent. The scale keeps the state
within float16's range, in which it is multiplied. On Intel a strip is as wide as a chunk is long, so all the scan's
matmuls have results of one shape. The compiler then gives them one layout, and one's result is the next one's operand
with no trip through shared memory.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.core.descriptors import SHORTEST_ROW_BYTES
from sglang_xpu.ops.gdn.kernels.rule import load

SHORTEST_ROW_BITS = tl.constexpr(8 * SHORTEST_ROW_BYTES)
# A row is scaled so that its largest v is at most this. The row's norm grows at most with the square root of the
# number of tokens, so a million tokens stay within float16's range.
SCALED_MAX = tl.constexpr(16.0)


@triton.jit
def row_exponents(x: tl.tensor) -> tl.tensor:
    """Returns [rows, 1]: the exponent of the least power of two that scales each row of x to below SCALED_MAX."""
    ratio = tl.maximum(tl.max(tl.abs(x), 1), 1e-20) / SCALED_MAX
    # This is floor(log2(ratio)) + 1, read from the float's exponent field, as log2 takes many instructions on NVIDIA.
    return ((ratio.to(tl.int32, bitcast=True) >> 23) - 126).to(tl.float32)[:, None]


@triton.jit
def load_state(
    start: tl.tensor,
    exists: tl.tensor,
    first_row: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    STRIPS: tl.constexpr,
) -> tuple:
    """Returns ROWS rows of a state as scaled strips, and the rows' exponents. A state that does not exist is zero."""
    first_row = tl.where(exists, first_row, HEIGHT)  # rows past the end read as zeros
    strips: tl.tuple = ()
    exponent = tl.full((ROWS, 1), -float("inf"), tl.float32)
    for strip in tl.static_range(STRIPS):
        if WIDTH * start.dtype.element_ty.primitive_bitwidth >= SHORTEST_ROW_BITS:
            tiles = tl.make_tensor_descriptor(start, [HEIGHT, WIDTH], [WIDTH, 1], [ROWS, STRIP])
            loaded = tiles.load([first_row, strip * STRIP]).to(tl.float32)
        else:
            row, column = first_row + tl.arange(0, ROWS)[:, None], strip * STRIP + tl.arange(0, STRIP)[None, :]
            loaded = load(start + row * WIDTH + column, (row < HEIGHT) & (column < WIDTH))
        strips += (loaded,)
        exponent = tl.maximum(exponent, row_exponents(loaded))
    scaled: tl.tuple = ()
    for strip in tl.static_range(STRIPS):
        scaled += (strips[strip] * tl.exp2(-exponent),)
    return scaled, exponent


@triton.jit
def store_state(
    start: tl.tensor,
    strips: tl.tuple,
    exponent: tl.tensor,
    first_row: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    for strip in tl.static_range(STRIPS):
        rounded = (strips[strip] * tl.exp2(exponent)).to(start.dtype.element_ty)
        if WIDTH * start.dtype.element_ty.primitive_bitwidth >= SHORTEST_ROW_BITS:
            tiles = tl.make_tensor_descriptor(start, [HEIGHT, WIDTH], [WIDTH, 1], [ROWS, STRIP])
            tiles.store([first_row, strip * STRIP], rounded)
        else:
            row, column = first_row + tl.arange(0, ROWS)[:, None], strip * STRIP + tl.arange(0, STRIP)[None, :]
            tl.store(start + row * WIDTH + column, rounded, (row < HEIGHT) & (column < WIDTH))

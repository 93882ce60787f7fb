"""Multiplies several rows of inputs by a tile of a weight on Intel's matrix units, with no shared memory.

Both operands come by 2D block loads, straight into the layout that DPAS wants. The weights are the right operand: a
transposed load gives each lane a block of one row, and a shift picks a slice from it. Decoding is elementwise, so it
changes no layout. Intel's Triton deals a program's warps along the rows of x, so most programs have a single warp.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.matmul.kernels.tables import add_group, dequantise, finish, load_entries, look_up, plane_width
from sglang_xpu.weights.decoding import exactly


@triton.jit
def _load_transposed(
    matrix: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    left: tl.tensor,
    start: tl.tensor,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    USE: tl.constexpr,
) -> tl.tensor:
    """Returns 16 elements from `start` of OUTPUTS rows from `left`, as [16, OUTPUTS]. It takes every STRIDE-th row.

    Intel's Triton folds `.T` into a load only if the result has one use. So each USE of a block has a descriptor of
    another height, which stops the compiler from merging the loads.
    """
    height = tl.minimum(height, left + OUTPUTS + USE)
    blocks = tl.make_tensor_descriptor(matrix, [height, width], [width * STRIDE, 1], [OUTPUTS, 16])
    return blocks.load([left, start]).T


@triton.jit
def _plane_codes(
    plane: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    left: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLICE: tl.constexpr,
    SINGLE_CHAIN: tl.constexpr,
) -> tl.tensor:
    """Returns one plane's bits of a slice's codes, as int16 [16, OUTPUTS].

    Without a SINGLE_CHAIN the load becomes a gather anyway, so a block's slices share one.
    """
    PLACE: tl.constexpr = SLICE % (16 // BITS)
    USE: tl.constexpr = PLACE if SINGLE_CHAIN else 0
    width, start = plane_width(columns, BITS), step * (COLUMNS * BITS // 16) + SLICE * BITS // 16 * 16
    words = _load_transposed(plane + first_row * width, height, width, left, start, STRIDE, OUTPUTS, USE)
    return words >> PLACE * BITS & (1 << BITS) - 1


@triton.jit
def _looked_up_bits(tensors: tl.tuple, expert: tl.tensor, entries: tl.tuple, CODEC: tl.constexpr) -> tl.tensor:
    """Returns the codebook's bits of a slice's codes, as int16 [16, OUTPUTS]."""
    column = tl.arange(0, 16)[:, None]
    words = look_up(tensors, expert, entries, 0, CODEC)
    for QUARTER in tl.static_range(1, 4):
        words = tl.where(column >= 4 * QUARTER, look_up(tensors, expert, entries, QUARTER, CODEC), words)
    return (words >> (column & 1) * 16 + (column & 2) * 4 & 127).to(tl.int16)


@triton.jit
def block_matmul(
    x: tl.tensor,
    top: tl.tensor,
    bottom: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    expert: tl.tensor,
    offset: tl.tensor,
    height: tl.tensor,
    left: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of x @ W.T + bias in float32, as [ROWS, OUTPUTS], from row `top` and from output `left`.

    x ends at row `bottom`. W is `height` rows of the weight: every STRIDE-th from row `offset`. `height` is a multiple
    of OUTPUTS, since a masked load of the scales would be a branch in the loop. The sum covers the steps
    from `first` up to `last`, of COLUMNS columns each, and has the bias only if it starts at step 0.

    A scale or a zero point that meets the codes must be in their layout. The compiler loads it so only if it has fewer
    elements than the program has lanes, and otherwise passes the weights through shared memory. So without SCALE_FIRST
    the scales are applied to each group's sums, and a zero point or a minimum costs a second dot, against ones.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    PLANES: tl.constexpr = len(CODEC.planes)
    GROUP: tl.constexpr = COLUMNS if CODEC.group == 0 or CODEC.group > COLUMNS else CODEC.group
    OFFSETS: tl.constexpr = CODEC.zero is not None or CODEC.minimum is not None
    BY_GROUP: tl.constexpr = (OFFSETS or CODEC.scale is not None) and not SCALE_FIRST
    inputs = tl.make_tensor_descriptor(x, [bottom, columns], [columns, 1], [ROWS, 16])
    first_row, n = expert * outputs + offset, offset + (left + tl.arange(0, OUTPUTS)[None, :]) * STRIDE
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for step in range(first, last):
        # The scales are loaded first, so that the thread waits for memory once in a step. Past the last column x is
        # zero, and any finite scale will do.
        of_groups: tl.tuple = ()
        for START in tl.static_range(0, COLUMNS, GROUP):
            column = tl.minimum(step * COLUMNS + START, columns - 1)
            of_groups += (load_entries(tensors, expert, n, column, None, outputs, columns, CODEC),)
        for SLICE in tl.static_range(COLUMNS // 16):
            column, entries = step * COLUMNS + 16 * SLICE, of_groups[16 * SLICE // GROUP]
            if 16 * SLICE % GROUP == 0:
                sums, x_sums = tl.zeros_like(total), tl.zeros_like(total)
            if CODEC.numbers is None:
                matrix = tensors[0] + first_row * columns
                numbers = _load_transposed(matrix, height, columns, left, column, STRIDE, OUTPUTS, 0)
            else:
                codes = tl.zeros((16, OUTPUTS), tl.int16)
                for PLANE in tl.static_range(PLANES - 1, -1, -1):
                    bits = _plane_codes(
                        tensors[PLANE], first_row, height, left, step, columns,
                        CODEC.planes[PLANE], STRIDE, OUTPUTS, COLUMNS, SLICE, CODEC.single_chain,
                    )  # fmt: skip
                    codes = codes << CODEC.planes[PLANE] | bits
                if CODEC.word is not None:
                    codes = codes << 7 | _looked_up_bits(tensors, expert, entries, CODEC)
                if SCALE_FIRST:
                    # Intel's GPUs have no bfloat16 arithmetic, so the numbers stay in float16.
                    numbers = dequantise(exactly(CODEC.numbers(codes, tl.float16)), entries, CODEC, DTYPE)
                else:
                    numbers = exactly(CODEC.numbers(codes, DTYPE))
            xs = inputs.load([top, column])
            if BY_GROUP:
                sums = tl.dot(xs, numbers, sums)
                if OFFSETS:
                    x_sums = tl.dot(xs, tl.full((16, OUTPUTS), 1, DTYPE), x_sums)
                if 16 * (SLICE + 1) % GROUP == 0:
                    total = add_group(total, sums, x_sums, entries, CODEC)
            else:
                total = tl.dot(xs, numbers, total)
    return finish(total, tensors, bias, expert, n, None, first == 0, outputs, columns, CODEC)


@triton.jit
def store_block(
    out: tl.tensor, total: tl.tensor, top: tl.tensor, bottom: tl.tensor, left: tl.tensor, width: tl.tensor
) -> None:
    """Stores a tile from row `top` and column `left` of `out` [bottom, width]."""
    results = tl.make_tensor_descriptor(out, [bottom, width], [width, 1], [total.shape[0], total.shape[1]])
    results.store([top, left], total.to(out.dtype.element_ty))

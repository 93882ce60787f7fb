"""Multiplies several rows of inputs by a tile of a weight, with `tl.dot` and tensors of pointers.

The weights are the left operand, which NVIDIA's matrix units take from registers. Codes are decoded two at a time, one
in each half of a 32-bit word, and those two are adjacent columns, as the matrix units want them.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.matmul.kernels.tables import (
    dequantise,
    less_zero,
    load_entries,
    look_up,
    plane_width,
    with_looked_up_pairs,
)
from sglang_xpu.weights.decoding import exactly


@triton.jit
def _plane_codes(
    plane: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns one plane's bits of a tile's codes, as int32 [rows, COLUMNS / 2] with a code in each half."""
    OUTPUTS: tl.constexpr = rows.shape[0]
    WORDS: tl.constexpr = COLUMNS * BITS // 32
    word, width = step * WORDS + tl.arange(0, WORDS), plane_width(columns, BITS) // 16 * 8
    places = plane.to(tl.pointer_type(tl.int32)) + (rows * width)[:, None] + word[None, :]
    words = tl.load(places, real[:, None] & (word < width)[None, :], 0)
    for LEVEL in tl.static_range(4):  # shifts by 8, 4, 2 and 1 bring each slice to the lowest bits of a copy
        if 8 >> LEVEL >= BITS:
            words = tl.join(words, words >> (8 >> LEVEL))
    slices = words.reshape(OUTPUTS, WORDS // 8, 8, 16 // BITS).permute(0, 1, 3, 2)
    return slices.reshape(OUTPUTS, COLUMNS // 2) & ((1 << BITS) - 1) * 0x10001


@triton.jit
def load_tile(
    tensors: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    step: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Loads the quantised rows `n`, from column step * COLUMNS.

    Returns their numbers as [rows, groups, the columns of a group], and their tables' entries as [rows, groups, 1].
    """
    OUTPUTS: tl.constexpr = n.shape[0]
    PLANES: tl.constexpr = len(CODEC.planes)
    # We load at least two scales, even if both are of one group: the compiler does not prefetch fewer with the codes.
    GROUPS: tl.constexpr = 1 if CODEC.group == 0 else COLUMNS // CODEC.group if CODEC.group < COLUMNS else 2
    rows = expert * outputs + n.to(tl.int64)
    codes = tl.zeros((OUTPUTS, COLUMNS // 2), tl.int32)
    for PLANE in tl.static_range(PLANES - 1, -1, -1):
        bits = _plane_codes(tensors[PLANE], rows, real, step, columns, CODEC.planes[PLANE], COLUMNS)
        codes = codes << CODEC.planes[PLANE] | bits
    # Past the last column x is zero, so any finite scale will do.
    column = tl.minimum(step * COLUMNS + tl.arange(0, GROUPS)[None, :] * (COLUMNS // GROUPS), columns - 1)
    entries = load_entries(tensors, expert, n[:, None], column, real[:, None], outputs, columns, CODEC)
    of_groups = [entry[:, :, None] for entry in entries]
    if CODEC.word is not None:
        codes = with_looked_up_pairs(codes, look_up(tensors, expert, of_groups, tl.arange(0, 4)[None, None, :], CODEC))
    return exactly(CODEC.numbers(codes, DTYPE)).reshape(OUTPUTS, GROUPS, COLUMNS // GROUPS), of_groups


@triton.jit
def tile_matmul(
    x: tl.tensor,
    m: tl.tensor,
    live: tl.tensor,
    tensors: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    CODEC: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> tl.tensor:
    """Returns weight[n] @ x[m].T in float32, without the row scales and the bias, which `finish` applies.

    It covers the steps from `first` up to `last`, of COLUMNS columns each. Without SCALE_FIRST, the scale is applied to
    each step's sums, so a step must lie within one group, and the codec must have no minimum.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    OUTPUTS: tl.constexpr = n.shape[0]
    # This scale only shows its dtype. If that is not bfloat16, a bfloat16 model scales in float32. So the numbers are
    # decoded in float16, which converts to float32 in one step.
    scale = tl.full((), 1, DTYPE)
    if SCALE_FIRST and CODEC.scale is not None:
        scale = CODEC.scale(load_entries(tensors, expert, n, 0, real, outputs, columns, CODEC), DTYPE)
    NUMBERS: tl.constexpr = tl.float16 if tl.bfloat16 == DTYPE and scale.dtype != DTYPE else DTYPE
    rows = x + m.to(tl.int64)[:, None] * columns
    total = tl.zeros((OUTPUTS, m.shape[0]), tl.float32)
    for step in range(first, last):
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        xs = tl.load(rows + column, live[:, None] & (column < columns), 0.0).T
        if CODEC.numbers is None:
            places = tensors[0] + ((expert * outputs + n.to(tl.int64)) * columns)[:, None] + column
            total = tl.dot(tl.load(places, real[:, None] & (column < columns), 0.0), xs, total, input_precision="ieee")
        else:
            numbers, entries = load_tile(tensors, expert, n, real, step, outputs, columns, CODEC, NUMBERS, COLUMNS)
            if SCALE_FIRST:
                weights = dequantise(numbers, entries, CODEC, DTYPE).reshape(OUTPUTS, COLUMNS)
                total = tl.dot(weights, xs, total, input_precision="ieee")
            else:
                sums = tl.dot(less_zero(numbers, entries, CODEC).reshape(OUTPUTS, COLUMNS), xs, input_precision="ieee")
                total += sums * tl.max(CODEC.scale(entries, tl.float32).to(tl.float32), 1)
    return total

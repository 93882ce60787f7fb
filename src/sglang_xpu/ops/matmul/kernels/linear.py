"""The kernels of a linear layer. Sizes are run-time arguments, so a model's layers share each binary.

Each matmul's body is a function of the program's index, so that the fused step can run other programs beside it.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.matmul.kernels.blocks import block_matmul, store_block
from sglang_xpu.ops.matmul.kernels.row import row_matmul
from sglang_xpu.ops.matmul.kernels.tables import dequantise, finish
from sglang_xpu.ops.matmul.kernels.tile import load_tile, tile_matmul

BAND = tl.constexpr(8)  # tiles of rows that run side by side, so that both their inputs and the weights stay cached


@triton.jit
def linear_row_program(
    program: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    CODEC: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Computes out = x @ weight.T + bias without `tl.dot`. A program owns OUTPUTS outputs of one row of x.

    Programs that read the same weights are adjacent, so they share the cache.
    """
    row, n = (program % rows).to(tl.int64), program // rows * OUTPUTS + tl.arange(0, OUTPUTS)
    x += row * (columns if order is None else inputs)
    # A linear layer has no routes or routing weights, one expert and one choice.
    total = row_matmul(
        x, tensors, order, bias, None, None, n, n < outputs, 1, outputs, columns, inputs, CODEC, 1, SPANS
    )
    tl.store(out + row * outputs + n, cast_reduced(total, out.dtype.element_ty), n < outputs)


@triton.jit
def linear_tile_program(
    program: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_LOADS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> None:
    """Computes x @ weight.T + bias. A program owns a tile of ROWS x OUTPUTS, and one split of the columns.

    Each split writes its sums to `partial` [splits, rows, outputs]. If `splits` is 0, the whole sums go to `out`.
    BLOCK_LOADS chooses `block_matmul` over `tile_matmul`. Both explain COLUMNS and SCALE_FIRST.
    """
    down, across = (rows + ROWS - 1) // ROWS, (outputs + OUTPUTS - 1) // OUTPUTS
    split, tile = program // (down * across), program % (down * across)
    band, tile = tile // (BAND * across), tile % (BAND * across)
    band_height = tl.minimum(down - band * BAND, BAND)
    top, left = (band * BAND + tile % band_height) * ROWS, tile // band_height * OUTPUTS
    steps, parts = (columns + COLUMNS - 1) // COLUMNS, tl.maximum(splits, 1)
    first, last = split * steps // parts, (split + 1) * steps // parts
    partial += (split * rows).to(tl.int64) * outputs
    if BLOCK_LOADS:  # W is the whole weight: expert 0, offset 0, height `outputs` and STRIDE 1
        total = block_matmul(
            x, top, rows, tensors, bias, 0, 0, outputs, left, first, last, outputs, columns,
            CODEC, 1, ROWS, OUTPUTS, COLUMNS, SCALE_FIRST,
        )  # fmt: skip
        if splits == 0:
            store_block(out, total, top, rows, left, outputs)
        else:
            store_block(partial, total, top, rows, left, outputs)
    else:
        m, n = top + tl.arange(0, ROWS), left + tl.arange(0, OUTPUTS)
        live, real = m < rows, n < outputs
        total = tile_matmul(x, m, live, tensors, 0, n, real, first, last, outputs, columns, CODEC, COLUMNS, SCALE_FIRST)
        total = finish(total, tensors, bias, 0, n[:, None], real[:, None], split == 0, outputs, columns, CODEC).T
        at, inside = m.to(tl.int64)[:, None] * outputs + n[None, :], live[:, None] & real[None, :]
        if splits == 0:
            tl.store(out + at, total.to(out.dtype.element_ty), inside)
        else:
            tl.store(partial + at, total, inside)


@kernel
def linear_row(
    x: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    inputs: tl.int32,
    rows: tl.int32,
    CODEC: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    linear_row_program(
        tl.program_id(0), x, out, tensors, order, bias, outputs, columns, inputs, rows, CODEC, OUTPUTS, SPANS
    )


@kernel
def linear_tile(
    x: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    rows: tl.int32,
    splits: tl.int32,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_LOADS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> None:
    linear_tile_program(
        tl.program_id(0), x, out, partial, tensors, bias, outputs, columns, rows, splits,
        CODEC, ROWS, OUTPUTS, COLUMNS, BLOCK_LOADS, SCALE_FIRST,
    )  # fmt: skip


@kernel
def merge_splits(
    partial: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    rows: tl.int32,
    splits: tl.int32,
    SPLITS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Adds up `splits` partial sums, at most SPLITS, in a fixed order. A program owns ELEMENTS elements of `out`."""
    at, size = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS), rows * outputs
    total = tl.zeros((ELEMENTS,), tl.float32)
    for SPLIT in tl.static_range(SPLITS):
        total += tl.load(partial + SPLIT * size + at, (at < size) & (splits > SPLIT), 0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), at < size)


@kernel
def unpack_weights(
    out: tl.tensor,
    tensors: tl.tuple,
    outputs: tl.tensor,
    columns: tl.tensor,
    top: tl.int32,
    count: tl.int32,
    CODEC: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Dequantises each expert's weights into `out` [experts, count, columns]. A program owns OUTPUTS x COLUMNS.

    It starts from row `top`, a multiple of OUTPUTS (rounding it tells the compiler). A linear layer is one expert.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    # Each weight is rounded once. The arithmetic is in DTYPE if that is enough for that, and otherwise in float32.
    SCALE_DTYPE: tl.constexpr = tensors[len(CODEC.planes)].dtype.element_ty
    ARITHMETIC: tl.constexpr = DTYPE if SCALE_DTYPE == DTYPE and CODEC.row_scale is None else tl.float32
    step, row, expert = (
        tl.program_id(0),
        tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS),
        tl.program_id(2).to(tl.int64),
    )
    n, real = top // OUTPUTS * OUTPUTS + row, row < count
    numbers, entries = load_tile(tensors, expert, n, real, step, outputs, columns, CODEC, ARITHMETIC, COLUMNS)
    values = dequantise(numbers, entries, CODEC, ARITHMETIC).reshape(OUTPUTS, COLUMNS)
    values = finish(values, tensors, None, expert, n[:, None], real[:, None], False, outputs, columns, CODEC)
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places = out + (expert * count + row)[:, None] * columns + column
    tl.store(places, values.to(DTYPE), real[:, None] & (column < columns))

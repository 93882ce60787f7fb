"""The kernels of a quantised linear layer. Sizes are run-time arguments, so a model's layers share each binary.

The package's docstring defines the arguments. Triton specialises on `outputs`, and so knows the scales' alignment.
"""

import triton.language as tl

from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.quant.kernels.row import row_matmul
from sglang_xpu.ops.quant.kernels.tile import tile_matmul, weight_tile


@kernel
def quant_row(
    x: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    units: tl.int32,
    inputs: tl.int32,
    rows: tl.int32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Computes out = x @ weight.T + bias without `tl.dot`. A program owns OUTPUTS outputs of one row of x.

    Programs that read the same weights are adjacent in the grid, so they share the cache.
    """
    row, n = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows * OUTPUTS + tl.arange(0, OUTPUTS)
    x += row * (units * UNIT if order is None else inputs)
    real = n < outputs
    total = row_matmul(
        x,
        codes,
        scales,
        zeros,
        order,
        bias,
        None,  # routes
        None,  # routing_weights
        n,
        real,
        1,  # experts
        outputs,
        units,
        inputs,
        CODE,
        GROUP,
        UNIT,
        1,  # CHOICES
        SPANS,
    )
    tl.store(out + row * outputs + n, cast_reduced(total, out.dtype.element_ty), real)


@kernel
def quant_tile(
    x: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    units: tl.int32,
    inputs: tl.int32,
    rows: tl.int32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes out = x @ weight.T + bias. A program owns a tile of ROWS x OUTPUTS, and one split of the columns.

    If there are several splits, they write their sums to `partial`, which `quant_merge` adds up.
    """
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split, splits, steps = tl.program_id(2), tl.num_programs(2), (units * UNIT + COLUMNS - 1) // COLUMNS
    first, last, live, real = split * steps // splits, (split + 1) * steps // splits, m < rows, n < outputs
    total = tile_matmul(
        x,
        m,
        live,
        codes,
        scales,
        zeros,
        order,
        n,
        real,
        first,
        last,
        outputs,
        units,
        inputs,
        CODE,
        GROUP,
        UNIT,
        COLUMNS,
    )
    if bias is not None:
        total += tl.load(bias + n, real & (split == 0), 0.0).to(tl.float32)[:, None]
    at, inside = (split * rows + m).to(tl.int64)[:, None] * outputs + n[None, :], live[:, None] & real[None, :]
    if splits == 1:
        tl.store(out + at, total.T.to(out.dtype.element_ty), inside)
    else:
        tl.store(partial + at, total.T, inside)


@kernel
def quant_merge(
    partial: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    rows: tl.int32,
    splits: tl.int32,
    SPLITS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Adds up the splits' partial sums in a fixed order. A program owns ELEMENTS elements of `out`."""
    at, size = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS), rows * outputs
    total = tl.zeros((ELEMENTS,), tl.float32)
    for SPLIT in tl.static_range(SPLITS):
        total += tl.load(partial + SPLIT * size + at, (at < size) & (splits > SPLIT), 0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), at < size)


@kernel
def quant_unpack(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,
    units: tl.int32,
    top: tl.int32,
    count: tl.int32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Dequantises each expert's weights into `out` [experts, count, columns]. A program owns OUTPUTS x COLUMNS.

    It starts from row `top`, a multiple of OUTPUTS (rounding it tells the compiler). A linear layer is one expert.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    row, start = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(0) * COLUMNS
    n, real, expert, columns = top // OUTPUTS * OUTPUTS + row, row < count, tl.program_id(2).to(tl.int64), units * UNIT
    codes += expert * outputs * (units * (UNIT // 2 if CODE == "int4" or CODE == "mxfp4" else UNIT))
    scale_offset = expert * outputs * ((columns + GROUP - 1) // GROUP if GROUP else 1)
    scales += scale_offset
    if zeros is not None:
        zeros += scale_offset
    values = weight_tile(codes, scales, zeros, n, real, start, outputs, units, DTYPE, CODE, GROUP, UNIT, COLUMNS)
    values = values.permute(0, 2, 3, 1).reshape(OUTPUTS, COLUMNS)
    if GROUP == 0:
        values = (values.to(tl.float32) * tl.load(scales + n, real, 0.0).to(tl.float32)[:, None]).to(DTYPE)
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (expert * count + row)[:, None] * columns + column, values, real[:, None] & (column < columns))

"""The kernels of a linear layer. Sizes are given at run time, so that a model's layers share each binary.

`outputs` is specialised, as Triton does it, for the alignment of the scales.
"""

import triton.language as tl

from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.quant.kernels.row import row_product
from sglang_xpu.ops.quant.kernels.tile import tile_product, weight_tile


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
    """A program owns OUTPUTS of one row. Those that read the same weights run together, and share the cache."""
    row, n = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows * OUTPUTS + tl.arange(0, OUTPUTS)
    x += row * (units * UNIT if order is None else inputs)
    real = n < outputs
    total = row_product(
        x,
        codes,
        scales,
        zeros,
        order,
        bias,
        None,
        None,
        n,
        real,
        1,
        outputs,
        units,
        inputs,
        CODE,
        GROUP,
        UNIT,
        1,
        SPANS,
    )
    tl.store(out + row * outputs + n, total.to(out.dtype.element_ty), real)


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
    """A program owns ROWS x OUTPUTS and one split of the columns. Several splits write `partial`, for `quant_merge`."""
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split, splits, steps = tl.program_id(2), tl.num_programs(2), (units * UNIT + COLUMNS - 1) // COLUMNS
    first, last, live, real = split * steps // splits, (split + 1) * steps // splits, m < rows, n < outputs
    total = tile_product(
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
    """Adds the splits in order."""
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
    """out [experts, count, columns] gets each expert's weights, from row `top` on. That is a multiple of OUTPUTS."""
    TYPE: tl.constexpr = out.dtype.element_ty
    row, start = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(0) * COLUMNS
    n, real, expert, columns = top // OUTPUTS * OUTPUTS + row, row < count, tl.program_id(2).to(tl.int64), units * UNIT
    codes += expert * outputs * (units * (UNIT // 2 if CODE == "int4" or CODE == "mxfp4" else UNIT))
    before = expert * outputs * ((columns + GROUP - 1) // GROUP if GROUP else 1)
    scales += before
    if zeros is not None:
        zeros += before
    values = weight_tile(codes, scales, zeros, n, real, start, outputs, units, TYPE, CODE, GROUP, UNIT, COLUMNS)
    values = values.permute(0, 2, 3, 1).reshape(OUTPUTS, COLUMNS)
    if GROUP == 0:
        values = (values.to(tl.float32) * tl.load(scales + n, real, 0.0).to(tl.float32)[:, None]).to(TYPE)
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (expert * count + row)[:, None] * columns + column, values, real[:, None] & (column < columns))

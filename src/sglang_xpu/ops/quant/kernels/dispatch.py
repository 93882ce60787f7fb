"""Chooses a linear layer's kernel by the number of rows: the row kernel, the tile kernel, or dequantise and matmul."""

import torch
from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.quant.kernels import plans
from sglang_xpu.weights.weight import Segment

SCRATCH = 1 << 26  # about the most weights that are dequantised at a time


def unpack(weight: Segment, dtype: torch.dtype, first: int = 0, count: int = 0) -> Tensor:
    """Dequantises `count` rows from row `first`, which is a multiple of 256. If `count` is 0, it takes all rows."""
    codes, scales, zeros, _, _ = plans.arguments(weight)
    assert codes is not None
    if scales is None:
        return codes
    (plan, column_tiles), count = plans.unpack(weight.codec, weight.columns), count or weight.outputs
    out = codes.new_empty((*codes.shape[:-2], count, weight.columns), dtype=dtype)
    grid = column_tiles, cdiv(count, plan.outputs), codes.shape[:-2].numel()
    plan.launch(grid, out, codes, scales, zeros, weight.outputs, plan.units, first, count)
    return out


def _dequantise_and_matmul(x: Tensor, weight: Segment, out: Tensor) -> None:
    x = x if weight.order is None else x.index_select(1, weight.order)
    # The fewest equal slabs of at most SCRATCH weights, each rounded up to 256 rows.
    step = cdiv(weight.outputs, 256 * cdiv(weight.outputs * weight.columns, SCRATCH)) * 256
    for first in range(0, weight.outputs, step):
        part = out[:, first : first + step]
        if weight.bias is None:
            torch.mm(x, unpack(weight, x.dtype, first, part.shape[1]).T, out=part)
        else:
            torch.addmm(weight.bias[first : first + step], x, unpack(weight, x.dtype, first, part.shape[1]).T, out=part)


def linear(x: Tensor, weight: Segment) -> Tensor:
    if x.dim() != 2:
        return linear(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], weight.outputs)
    x = x.contiguous()
    (rows, inputs), outputs, columns = x.shape, weight.outputs, weight.columns
    if inputs != columns and weight.order is None:
        raise ValueError(f"The weight has {columns} columns, and its input {inputs}.")
    out, (row_kernel_max, dequantise_min) = x.new_empty((rows, outputs)), plans.limits()
    tensors = plans.arguments(weight)
    if rows <= row_kernel_max:
        plan = plans.row(weight.codec, columns)
        plan.launch((rows * cdiv(outputs, plan.outputs),), x, out, *tensors, outputs, plan.units, inputs, rows)
    elif rows < dequantise_min:
        plan = plans.tile(weight.codec, columns, x.dtype, 16 if rows <= 16 else 32 if rows <= 32 else 64)
        row_tiles, output_tiles = cdiv(rows, plan.rows), cdiv(outputs, plan.outputs)
        splits = plan.splits(row_tiles * output_tiles)
        partial = x.new_empty(splits * rows * outputs if splits > 1 else 1, dtype=torch.float32)
        plan.launch((row_tiles, output_tiles, splits), x, out, partial, *tensors, outputs, plan.units, inputs, rows)
        if splits > 1:
            merge = plans.merge()
            merge((cdiv(rows * outputs, merge.constants["ELEMENTS"]),), partial, out, outputs, rows, splits)
    else:
        _dequantise_and_matmul(x, weight, out)
    return out

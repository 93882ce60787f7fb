"""Chooses a linear layer's kernel by the number of rows: the row kernel, the tile kernel, or dequantise and matmul."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu.ops.core.descriptors import BASE_ALIGNMENT
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.matmul.kernels import plans
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment

SCRATCH = 1 << 26  # about the most weights that are dequantised at a time


class Call(NamedTuple):
    """A launch of `linear_row` or `linear_tile` that is ready to make."""

    launch: Binding
    programs: int
    arguments: tuple[Any, ...]
    result: Tensor  # [rows, outputs] in the dtype of x, or float32 sums [splits, rows, outputs] that must be added up

    def run(self) -> Tensor:
        self.launch((self.programs,), *self.arguments)
        return self.result


def check_shapes(inputs: int, weight: Segment) -> None:
    if weight.columns % 8:
        raise ValueError(f"A weight's columns must be a multiple of 8, and this one has {weight.columns}.")
    if inputs != weight.columns and weight.order is None:
        raise ValueError(f"The weight has {weight.columns} columns, and its input {inputs}.")


def _ordered(x: Tensor, weight: Segment) -> Tensor:
    return x if weight.order is None else x.index_select(1, weight.order)


def prepare(x: Tensor, weight: Segment, in_parts: bool = False) -> Call:
    """Prepares the matmul of a contiguous x [rows, inputs]. With `in_parts`, the caller adds up float32 splits."""
    (rows, inputs), (codec, tensors, outputs, columns, order, bias, _) = x.shape, weight
    check_shapes(inputs, weight)
    if rows <= plans.limits()[0]:  # few enough for the row kernel
        launch = plans.row(codec)
        out = x.new_empty((1, rows, outputs), dtype=torch.float32) if in_parts else x.new_empty((rows, outputs))
        programs = rows * cdiv(outputs, launch.constants["OUTPUTS"])
        return Call(launch, programs, (x, out, tensors, order, bias, outputs, columns, inputs, rows), out)

    plan = plans.tile(codec, x.dtype, outputs, columns, rows)
    x, tiles = _ordered(x, weight), cdiv(rows, plan.rows) * plan.tiles_across
    if x.data_ptr() % BASE_ALIGNMENT:
        x = x.clone()
    # The kernel writes `partial`, or `out` if `splits` is 0. The other only gives a dtype, so one binary serves both.
    if (splits := plan.splits(tiles, merged=not in_parts)) > 1 or in_parts:
        partial = x.new_empty((splits, rows, outputs), dtype=torch.float32)
        return Call(
            plan.launch, splits * tiles, (x, x, partial, tensors, bias, outputs, columns, rows, splits), partial
        )
    out, partial = x.new_empty((rows, outputs)), x.new_empty(1, dtype=torch.float32)
    return Call(plan.launch, tiles, (x, out, partial, tensors, bias, outputs, columns, rows, 0), out)


def unpack(weight: Segment, dtype: torch.dtype, first: int = 0, count: int = 0) -> Tensor:
    """Dequantises `count` rows from row `first`, which is a multiple of 256. If `count` is 0, it takes all rows."""
    codes, count = weight.tensors[0], count or weight.outputs
    if weight.codec == PLAIN:
        return codes[..., first : first + count, :]
    launch, experts = plans.unpack(weight.codec), codes.shape[:-2]
    out = codes.new_empty((*experts, count, weight.columns), dtype=dtype)
    grid = cdiv(weight.columns, launch.constants["COLUMNS"]), cdiv(count, launch.constants["OUTPUTS"]), experts.numel()
    launch(grid, out, weight.tensors, weight.outputs, weight.columns, first, count)
    return out


def _dequantise_and_matmul(x: Tensor, weight: Segment) -> Tensor:
    check_shapes(x.shape[1], weight)
    x, out = _ordered(x, weight), x.new_empty((len(x), weight.outputs))
    # The fewest equal slabs of at most SCRATCH weights, each rounded up to 256 rows.
    slab = cdiv(weight.outputs, 256 * cdiv(weight.outputs * weight.columns, SCRATCH)) * 256
    for first in range(0, weight.outputs, slab):
        part = out[:, first : first + slab]
        if weight.bias is None:
            torch.mm(x, unpack(weight, x.dtype, first, part.shape[1]).T, out=part)
        else:
            torch.addmm(weight.bias[first : first + slab], x, unpack(weight, x.dtype, first, part.shape[1]).T, out=part)
    return out


def linear(x: Tensor, weight: Segment) -> Tensor:
    if x.dim() != 2:
        return linear(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], weight.outputs)
    x, rows = x.contiguous(), x.shape[0]
    if rows >= plans.limits()[1]:
        return _dequantise_and_matmul(x, weight)
    result = prepare(x, weight).run()
    if result.dim() == 2:
        return result
    merge, out = plans.merge(), x.new_empty((rows, weight.outputs))
    merge((cdiv(out.numel(), merge.constants["ELEMENTS"]),), result, out, weight.outputs, rows, result.shape[0])
    return out

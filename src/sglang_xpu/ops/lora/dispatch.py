"""Picks the kernels for a batch.

| Batch | Kernels | Why |
|---|---|---|
| Few tokens, eager | one fused row kernel | the host's time for each launch is the cost |
| Few tokens, in a graph | row shrink, row expand | launches are free there, and many short programs end soonest |
| Many tokens | tile shrink, tile expand | a tile reads its adapter once |
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.lora import plain, plans
from sglang_xpu.ops.lora.layout import Layer
from sglang_xpu.ops.lora.routing import Routing


def linear(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    """What `base()` returns, with each row's update added in place. Its rows must be contiguous."""
    tokens, inputs = x.shape
    routing.check(tokens)
    if not tokens:
        return base()
    x_stride, step = x.stride()
    if step != 1:
        x, x_stride = x.contiguous(), inputs
    limits = plans.limits()
    if routing.slots:
        by_row = tokens <= limits.row_tokens or not limits.matrix_units
        return _in_two(base, x, a, b, Layer(inputs, b.shape[2], edges, x_stride), routing, by_row)
    if tokens > limits.fused_tokens:
        if limits.matrix_units:
            return _in_two(base, x, a, b, Layer(inputs, b.shape[2], edges, x_stride), routing, False)
        if routing.order is None:  # long runs: torch reaches the matrix units that Triton cannot
            return plain.linear(base, x, a, b, edges, routing)
    out = base()
    launch, grid, repeats = plans.fused(inputs, b.shape[2], edges, x_stride, out.stride(0), tokens)
    launch(grid, out, x, a, b, routing.rows, repeats)
    return out


def _in_two(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, layer: Layer, routing: Routing, by_row: bool
) -> Tensor:
    tokens, grouped = x.shape[0], routing.order is not None
    tables: tuple[Tensor | None, ...]
    if by_row:
        count, tables, shrink = tokens, (routing.rows,), plans.shrink_rows(layer)
    else:
        aligned = x.dtype == a.dtype and (x.data_ptr() | a.data_ptr()) % 16 == (layer.inputs | layer.x_stride) % 8 == 0
        count, tables = routing.tile_count(tokens), (routing.tiles, routing.order)
        shrink = plans.shrink_tiles(layer, grouped, routing.tile_rows, aligned)
    low = x.new_empty((tokens, shrink.splits, a.shape[1]), dtype=torch.float32)
    first = functools.partial(shrink.launch, (count, shrink.splits, shrink.rank_blocks), x, a, *tables, low)
    if routing.slots and plans.limits().overlap and device.module().is_current_stream_capturing():
        out = _side_by_side(first, base)
    else:
        first()
        out = base()
    if by_row:
        expand = plans.expand_rows(layer, out.stride(0), shrink.splits)
    else:
        expand = plans.expand_tiles(layer, out.stride(0), shrink.splits, grouped, routing.tile_rows)
    expand.launch((count, expand.blocks), out, low, b, *tables)
    return out


@functools.cache
def _side_stream() -> Any:
    return device.module().Stream()


def _side_by_side(aside: Callable[[], None], base: Callable[[], Tensor]) -> Tensor:
    main, side = device.module().current_stream(), _side_stream()
    side.wait_stream(main)
    with device.module().stream(side):
        aside()
    out = base()
    main.wait_stream(side)
    return out


def embedding(out: Tensor, ids: Tensor, a: Tensor, b: Tensor, routing: Routing) -> None:
    """Adds each row's update to the base model's embeddings `out`."""
    routing.check(len(ids))
    launch, blocks = plans.embed(a.shape[2], b.shape[1], out.stride(0), b.shape[2])
    launch((len(ids), blocks), out, ids.contiguous(), a, b, routing.rows)

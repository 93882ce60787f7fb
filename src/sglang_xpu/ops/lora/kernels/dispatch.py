"""Picks the kernels for a batch.

| Batch | Kernels | Why |
|---|---|---|
| Few tokens, eager | one fused row kernel | the CPU's time for each launch is the cost |
| Few tokens, in a graph | row shrink, row expand | launches are free there, and many short programs end soonest |
| Many tokens | tile shrink, tile expand | a tile reads its adapter once |
| Any, if rows must not depend on the batch | one fused row kernel | each path sums in its own order |
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.core.descriptors import describable
from sglang_xpu.ops.lora import fallback
from sglang_xpu.ops.lora.kernels import plans
from sglang_xpu.ops.lora.kernels.pool import Layer
from sglang_xpu.ops.lora.layout import Routing

Path = Literal["fused", "rows", "tiles", "torch"]


def choose(x: Tensor, routing: Routing) -> tuple[Tensor, int, Path]:
    """`x` with contiguous rows, the distance between them, and the path that suits this batch."""
    (tokens, inputs), (stride, step), limits = x.shape, x.stride(), plans.limits()
    routing.check(tokens)
    if step != 1:
        x, stride = x.contiguous(), inputs
    elif tokens == 1:  # a lone row may claim any stride, and each would compile a kernel
        stride = inputs
    if limits.invariant:
        return x, stride, "fused"
    if routing.slots:
        return x, stride, "rows" if tokens <= limits.row_tokens or not limits.matrix_units else "tiles"
    if tokens > limits.fused_tokens:
        if limits.matrix_units:
            return x, stride, "tiles"
        if routing.order is None:  # long runs: torch reaches the matrix units that Triton cannot
            return x, stride, "torch"
    return x, stride, "fused"


def linear(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    """What `base()` returns, with each row's update added in place. Its rows must be contiguous."""
    x, x_stride, path = choose(x, routing)
    tokens, inputs = x.shape
    if path == "fused":
        out = base()
        launch, grid, repeats = plans.fused(inputs, b.shape[2], edges, x_stride, out.stride(0), tokens)
        launch(grid, out, x, a, b, routing.rows, repeats)
        return out
    if path == "torch":
        return fallback.linear(base, x, a, b, edges, routing)
    layer = Layer(inputs, b.shape[2], edges, x_stride)
    out, low = shrink_beside(base, x, a, layer, routing, path)
    if path == "rows":
        launch, blocks = plans.expand_rows(layer, out.stride(0), low.shape[1])
        launch((tokens, blocks), out, low, b, routing.rows)
    else:
        grouped = routing.order is not None
        launch, blocks = plans.expand_tiles(layer, out.stride(0), low.shape[1], grouped, routing.tile_rows)
        launch((routing.tile_count(tokens), blocks), out, low, b, routing.tiles, routing.order)
    return out


def shrink_beside(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, layer: Layer, routing: Routing, path: Path
) -> tuple[Tensor, Tensor]:
    """The base product, and a x as [tokens, splits, slices * max_rank]."""
    tokens = x.shape[0]
    tables: tuple[Tensor | None, ...]
    if path == "rows":
        count, tables, shrink = tokens, (routing.rows,), plans.shrink_rows(layer)
    else:
        aligned = x.dtype == a.dtype and (x.data_ptr() | a.data_ptr()) % 16 == 0
        aligned = aligned and describable(layer.inputs, layer.x_stride, x.itemsize)
        count, tables = routing.tile_count(tokens), (routing.tiles, routing.order)
        shrink = plans.shrink_tiles(layer, routing.order is not None, routing.tile_rows, aligned)
    low = x.new_empty((tokens, shrink.splits, a.shape[1]), dtype=torch.float32)
    first = functools.partial(shrink.launch, (count, shrink.splits, shrink.rank_blocks), x, a, *tables, low)
    if routing.slots and plans.limits().overlap and device.module().is_current_stream_capturing():
        return _side_by_side(first, base), low
    first()
    return base(), low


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

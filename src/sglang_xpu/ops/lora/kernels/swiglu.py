"""Launches `swiglu_kernels`, on the paths that `dispatch` picks."""

from collections.abc import Callable

from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.activation.kernels import gated
from sglang_xpu.ops.core.launch import Binding
from sglang_xpu.ops.core.tiles import cdiv, next_power_of_2
from sglang_xpu.ops.lora import fallback
from sglang_xpu.ops.lora.kernels import dispatch, plans, swiglu_kernels, tables
from sglang_xpu.ops.lora.kernels.pool import Layer
from sglang_xpu.ops.lora.layout import Routing


def swiglu(
    base: Callable[[], Tensor], x: Tensor, a: Tensor, b: Tensor, edges: tuple[int, ...], routing: Routing
) -> Tensor:
    """silu(gate) * up, for the two equal slices that `linear` would give. It may overwrite what `base()` returns."""
    x, x_stride, path = dispatch.choose(x, routing)
    (tokens, inputs), width = x.shape, edges[1]
    if path == "fused":
        product = base()
        out = product.new_empty((tokens, width))
        launch, grid, repeats = _fused(inputs, b.shape[2], width, x_stride, product.stride(0), tokens)
        launch(grid, out, product, x, a, b, routing.rows, repeats)
    elif path == "torch":
        product = fallback.linear(base, x, a, b, edges, routing)
        gated(product, out := product.new_empty((tokens, width)), "silu")
    else:
        layer = Layer(inputs, b.shape[2], edges, x_stride)
        product, low = dispatch.shrink_beside(base, x, a, layer, routing, path)
        out = product.new_empty((tokens, width))
        if path == "rows":
            launch, blocks = _rows(layer, product.stride(0), low.shape[1])
            launch((tokens, blocks), out, product, low, b, routing.rows)
        else:
            launch, blocks = _tiles(
                layer, product.stride(0), low.shape[1], routing.order is not None, routing.tile_rows
            )
            count, others = routing.tile_count(tokens), 0 if routing.tiled else cdiv(tokens, routing.tile_rows)
            tables = routing.tiles, routing.order, routing.rows
            launch((count + others, blocks), out, product, low, b, *tables, count, tokens)
    return out


@planned
def _fused(
    inputs: int, max_rank: int, width: int, x_stride: int, base_stride: int, tokens: int
) -> tuple[Binding, tuple[int, int], int]:
    tiles, ranks = tables.SWIGLU_FUSED.pick(), plans.row_ranks(max_rank)
    repeats = plans.repeats(cdiv(width, tiles["COLUMNS"]), tiles.pop("waves"), tokens)
    launch = swiglu_kernels.lora_fused_swiglu.bind(
        INPUTS=inputs,
        X_STRIDE=x_stride,
        BASE_STRIDE=base_stride,
        WIDTH=width,
        MAX_RANK=max_rank,
        RANKS=ranks,
        RANK_BLOCKS=next_power_of_2(cdiv(max_rank, ranks)),
        **tiles,
    )
    return launch, (tokens, cdiv(width, repeats * tiles["COLUMNS"])), repeats


def _sizes(layer: Layer, base_stride: int, splits: int) -> dict[str, int]:
    return {"BASE_STRIDE": base_stride, "WIDTH": layer.edges[1], "MAX_RANK": layer.max_rank, "SPLITS": splits}


@planned
def _rows(layer: Layer, base_stride: int, splits: int) -> plans.Expand:
    tiles = tables.SWIGLU_ROWS.pick()
    launch = swiglu_kernels.lora_swiglu_row.bind(
        **_sizes(layer, base_stride, splits),
        SPLIT_BLOCK=next_power_of_2(splits),
        RANKS=plans.row_ranks(layer.max_rank),
        **tiles,
    )
    return plans.Expand(launch, cdiv(layer.edges[1], tiles["COLUMNS"]))


@planned
def _tiles(layer: Layer, base_stride: int, splits: int, grouped: bool, rows: int) -> plans.Expand:
    tiles = (tables.SWIGLU_GROUPED if grouped else tables.SWIGLU_PREFILL).pick()
    span, ranks = tiles["COLUMNS"] * tiles.pop("repeats"), plans.tile_ranks(layer.max_rank, tiles.pop("RANKS"))
    launch = swiglu_kernels.lora_swiglu_tile.bind(
        **_sizes(layer, base_stride, splits), SPAN=span, ROWS=rows, RANKS=ranks, **tiles
    )
    return plans.Expand(launch, cdiv(layer.edges[1], span))

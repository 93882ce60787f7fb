"""Launches the experts' kernels. A few tokens need two launches and no sort. `reference` says what the op does."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.experts import fallback
from sglang_xpu.ops.experts.kernels import plans
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.matmul.kernels.dispatch import check_shapes, unpack
from sglang_xpu.ops.moe.kernels.choices import scaled_sum
from sglang_xpu.ops.moe.kernels.grouping import align
from sglang_xpu.weights.weight import Segment


class Pairs(NamedTuple):
    """A batch's (token, expert) pairs, and the size of the blocks that they are sorted into."""

    routes: Tensor
    block: int  # pairs in a block, or `plans.UNSORTED`
    aligned: tuple[Tensor, ...] = ()  # `moe.align`'s sorted pairs, blocks' experts and total; empty if unsorted


class Matmul(NamedTuple):
    """One of the layer's two matmuls, with its epilogue."""

    weight: Segment
    function: Nonlinearity | None = None
    routing_weights: Tensor | None = None

    @property
    def gated(self) -> bool:
        return self.function is not None and self.function.rows != "ungated"

    @property
    def width(self) -> int:
        """The number of results for each pair."""
        return self.weight.outputs // 2 if self.gated else self.weight.outputs

    def arguments(self) -> tuple[Any, ...]:
        """Returns the arguments that follow x and `out` in `expert_row`, `expert_tile` and `expert_blocks`."""
        weight, constants = self.weight, _limit_and_alpha(self.function)
        return weight.tensors, weight.bias, self.routing_weights, self.width, weight.columns, *constants

    def tiles_across(self, weight_rows: int) -> int:
        """Returns the grid's width, for programs that each read this many rows of the weight."""
        return cdiv(self.width, weight_rows // 2 if self.gated else weight_rows)

    def takes_block_loads(self, x: Tensor) -> bool:
        return plans.takes_block_loads(self.weight.codec, x.dtype, self.width, self.weight.columns)


def _sort_pairs(routes: Tensor, experts: int, block: int) -> Pairs:
    if block == plans.UNSORTED:
        return Pairs(routes, block)
    # Each expert can leave one block partly filled, and so can the pairs that have no valid expert.
    blocks = routes.numel() // block + min(routes.numel(), experts + 1)
    aligned = routes.new_empty(blocks * block), routes.new_empty(blocks), routes.new_empty(1)
    align(routes, experts, block, *aligned)
    return Pairs(routes, block, aligned)


def _limit_and_alpha(function: Nonlinearity | None) -> tuple[float, float]:
    return (function.limit or math.inf, function.alpha) if function else (0.0, 0.0)


def _by_rows(
    x: Tensor, matmul: Matmul, routes: Tensor, choices: int = 1, scale: float = 1.0, updates: Tensor | None = None
) -> Tensor:
    """Returns the results of unsorted pairs, summed `choices` at a time with any `updates`, and scaled."""
    weight, (rows, inputs), count = matmul.weight, x.shape, routes.numel()
    launch, out = plans.row(weight.codec, matmul.function, choices), x.new_empty((count // choices, matmul.width))
    tiles = matmul.tiles_across(launch.constants["OUTPUTS"])
    band = math.gcd(tiles, plans.WIDEST_BAND)
    grid = band, count // choices, tiles // band
    routing = count // rows, routes, weight.experts  # pairs_per_x, routes and experts
    launch(grid, x, out, *matmul.arguments(), weight.order, inputs, *routing, scale, updates)
    return out


def _gather(x: Tensor, weight: Segment, pairs: Pairs) -> Tensor:
    """Returns a row of x for each sorted pair, with its columns in the weight's order."""
    launch, (rows, inputs), count, places = plans.gather(), x.shape, pairs.routes.numel(), len(pairs.aligned[0])
    out, grid = x.new_empty((places, weight.columns)), (places, cdiv(weight.columns, launch.constants["ELEMENTS"]))
    launch(grid, x, out, weight.order, inputs, weight.columns, *pairs.aligned, count, count // rows, pairs.block)
    return out


def _by_blocks(gathered: Tensor, matmul: Matmul, pairs: Pairs, sorted_out: bool = False) -> Tensor:
    """Returns a row of results for each pair, or with `sorted_out` for each row of `gathered`."""
    launch = plans.blocks(matmul.weight.codec, gathered.dtype, matmul.width, matmul.function, pairs.block, sorted_out)
    out = gathered.new_empty((len(gathered) if sorted_out else pairs.routes.numel(), matmul.width))
    grid = matmul.width // launch.constants["OUTPUTS"], len(pairs.aligned[1])
    launch(grid, gathered, out, *matmul.arguments(), *pairs.aligned, pairs.routes.numel())
    return out


def _multiply(x: Tensor, matmul: Matmul, pairs: Pairs) -> Tensor:
    """Returns a row of results for each pair. x has a row for each token, or for each pair."""
    weight, count = matmul.weight, pairs.routes.numel()
    if not pairs.aligned:
        return _by_rows(x, matmul, pairs.routes)
    if matmul.takes_block_loads(x):
        return _by_blocks(_gather(x, weight, pairs), matmul, pairs)
    launch, out = plans.tile(weight.codec, x.dtype, matmul.function, pairs.block), x.new_empty((count, matmul.width))
    grid = matmul.tiles_across(launch.constants["OUTPUTS"]), len(pairs.aligned[1])
    source = x if weight.order is None else _gather(x, weight, pairs)
    launch(grid, source, out, *matmul.arguments(), *pairs.aligned, count, count // len(x))
    return out


def _activate(both: Tensor, width: int, function: Nonlinearity, updates: Tensor | None) -> Tensor:
    """Returns the activation of `both`, the gate and up results. It also zeroes `updates`, if that is given."""
    launch, out = plans.activation(function), both.new_empty((len(both), width))
    grid, hidden = (len(both), cdiv(width, launch.constants["ELEMENTS"])), 0 if updates is None else updates.shape[2]
    launch(grid, both, out, width, *_limit_and_alpha(function), updates, hidden)
    return out


def experts(
    x: Tensor,
    routes: Tensor,
    weights: Tensor,
    gate_up: Segment,
    down: Segment,
    function: Nonlinearity,
    scale: float = 1.0,
    hooks: Hooks | None = None,
) -> Tensor:
    tokens, top_k = routes.shape
    block = plans.block(tokens, top_k, gate_up.experts)
    if block == plans.BY_TORCH or not tokens:
        return fallback.experts(x, routes, weights, gate_up, down, function, scale, hooks, unpack)
    x, weights, pairs = x.contiguous(), weights.contiguous(), _sort_pairs(routes.contiguous(), gate_up.experts, block)
    first, second = Matmul(gate_up, function), Matmul(down, routing_weights=weights)
    check_shapes(x.shape[1], gate_up)
    check_shapes(first.width, down)
    if hooks:
        both = _multiply(x, Matmul(gate_up), pairs)
        hooks.after_gate_up(x, both.view(tokens, top_k, -1), weights, routes)
        updates = x.new_empty((tokens, top_k, down.outputs)) if block == plans.UNSORTED else None
        inner = _activate(both, first.width, function, updates)
        if updates is not None:
            # The hook goes first, so that down can still sum a token's experts. One expert's short row would leave
            # most of the row kernel's threads idle.
            hooks.after_down(inner, updates, weights, routes)
            return _by_rows(inner, second, pairs.routes, top_k, scale, updates)
        results = _multiply(inner, second, pairs)
        hooks.after_down(inner, results.view(tokens, top_k, -1), weights, routes)
    elif block == plans.UNSORTED:
        return _by_rows(_by_rows(x, first, pairs.routes), second, pairs.routes, top_k, scale)
    elif first.takes_block_loads(x) and second.takes_block_loads(x) and down.order is None:
        results = _by_blocks(_by_blocks(_gather(x, gate_up, pairs), first, pairs, sorted_out=True), second, pairs)
    else:
        results = _multiply(_multiply(x, first, pairs), second, pairs)
    out = x.new_empty((tokens, down.outputs))
    scaled_sum(results.view(tokens, top_k, -1), out, scale)
    return out

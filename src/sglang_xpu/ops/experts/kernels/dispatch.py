"""Launches the experts' kernels. A few tokens need two launches and no sort. `reference` says what the op does."""

import math
from typing import NamedTuple

from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.experts import fallback
from sglang_xpu.ops.experts.kernels import plans
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.moe.kernels.choices import scaled_sum
from sglang_xpu.ops.moe.kernels.grouping import align
from sglang_xpu.ops.quant.kernels.dispatch import unpack
from sglang_xpu.ops.quant.kernels.plans import arguments
from sglang_xpu.weights.weight import Segment


class Pairs(NamedTuple):
    """A batch's (token, expert) pairs, and the size of the blocks that they are sorted into."""

    routes: Tensor
    block: int
    aligned: tuple[Tensor, ...] = ()  # `moe.align`'s sorted pairs, blocks' experts and total; empty if unsorted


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


def _output_width(weight: Segment, function: Nonlinearity | None) -> int:
    return weight.outputs // 2 if function and function.rows != "ungated" else weight.outputs


def _matmul(
    x: Tensor,
    weight: Segment,
    pairs: Pairs,
    function: Nonlinearity | None = None,
    routing_weights: Tensor | None = None,
    choices: int = 1,
    scale: float = 1.0,
) -> Tensor:
    """Returns a row of results for each pair. Unsorted pairs can also be summed `choices` at a time, and scaled."""
    plan = plans.matmul(weight.codec, weight.columns, x.dtype, function, pairs.block, choices)
    (rows, inputs), count, width = x.shape, pairs.routes.numel(), _output_width(weight, function)
    if inputs != weight.columns and weight.order is None:
        raise ValueError(f"The experts' weights have {weight.columns} columns, and their input {inputs}.")
    out, output_tiles = x.new_empty((count // choices, width)), cdiv(width, plan.outputs)
    common = (
        x,
        out,
        *arguments(weight),
        routing_weights,
        width,
        plan.units,
        inputs,
        count // rows,
        *_limit_and_alpha(function),
    )
    if pairs.aligned:
        plan.launch((output_tiles, pairs.aligned[1].shape[0]), *common, *pairs.aligned, count)
    else:
        plan.launch((count // choices, output_tiles), *common, pairs.routes, weight.experts, scale)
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
    (tokens, top_k), expert_count = routes.shape, gate_up.experts
    block = plans.block(tokens, top_k, expert_count)
    if block == plans.BY_TORCH or not tokens:
        return fallback.experts(x, routes, weights, gate_up, down, function, scale, hooks, unpack)
    x, weights, pairs = x.contiguous(), weights.contiguous(), _sort_pairs(routes.contiguous(), expert_count, block)
    if hooks:
        both, launch, width = _matmul(x, gate_up, pairs), plans.activation(function), _output_width(gate_up, function)
        hooks.after_gate_up(x, both.view(tokens, top_k, -1), weights, routes)
        inner = x.new_empty((tokens * top_k, width))
        launch(
            (tokens * top_k, cdiv(width, launch.constants["ELEMENTS"])), both, inner, width, *_limit_and_alpha(function)
        )
    else:
        inner = _matmul(x, gate_up, pairs, function)
        if block == plans.UNSORTED:
            return _matmul(inner, down, pairs, routing_weights=weights, choices=top_k, scale=scale)
    results = _matmul(inner, down, pairs, routing_weights=weights).view(tokens, top_k, -1)
    if hooks:
        hooks.after_down(inner, results, weights, routes)
    out = x.new_empty((tokens, down.outputs))
    scaled_sum(results, out, scale)
    return out

"""The experts in torch. The CPU never learns the routes, so the work is the same whatever they are."""

from collections.abc import Callable

import torch
from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.experts.reference import activate
from sglang_xpu.ops.moe.fallback import align
from sglang_xpu.ops.quant.fallback import unpack
from sglang_xpu.ops.quant.layout import Weight

SLAB = 1 << 25  # weights that are gathered and unpacked at a time

Unpack = Callable[[Weight, torch.dtype], Tensor]


def _products(x: Tensor, weight: Weight, rows: Tensor, owners: Tensor, pairs: int, unpack: Unpack) -> Tensor:
    """`rows` is [blocks, pairs in a block], padded with `pairs`, and each block has one owner."""
    out, each = x.new_zeros(pairs + 1, weight.outputs), pairs // len(x)
    step = max(SLAB // (max(weight.outputs, rows.shape[1]) * weight.columns), 1)
    for some, whose in zip(rows.split(step), owners.split(step), strict=True):
        chosen, inputs = weight.of_experts(whose.clamp(min=0)), x[some.clamp(max=pairs - 1) // each]
        if chosen.order is not None:
            inputs = inputs.gather(2, chosen.order.long()[:, None].expand(-1, some.shape[1], -1))
        results = torch.bmm(inputs, unpack(chosen, x.dtype).mT)
        out[some.masked_fill(whose[:, None] < 0, pairs)] = (
            results if chosen.bias is None else results + chosen.bias[:, None]
        )
    return out[:pairs]


def experts(
    x: Tensor,
    routes: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    function: Nonlinearity,
    scale: float = 1.0,
    hooks: Hooks | None = None,
    unpack: Unpack = unpack,
) -> Tensor:
    count, pairs = len(gate_up.codes), routes.numel()
    if not pairs:
        return x.new_empty(0, down.outputs)
    if pairs <= count:
        rows, owners = torch.arange(pairs, device=x.device)[:, None], routes.flatten().long()
        owners = owners.masked_fill(owners >= count, -1)
    else:
        block = cdiv(pairs, count)
        blocks = cdiv(pairs, block) + count + 1
        rows, owners = (torch.empty(size, dtype=torch.long, device=x.device) for size in ((blocks, block), (blocks,)))
        align(routes, count, block, rows.view(-1), owners, routes.new_empty(1))
    both = _products(x, gate_up, rows, owners, pairs, unpack).unflatten(0, routes.shape)
    if hooks:
        hooks.after_gate_up(x, both, weights, routes)
    inner = activate(function, both.float()).to(x.dtype).flatten(0, 1)
    out = _products(inner, down, rows, owners, pairs, unpack).unflatten(0, routes.shape).mul_(weights[..., None])
    if hooks:
        hooks.after_down(inner, out, weights, routes)
    return out.sum(1, dtype=torch.float32).mul_(scale).to(x.dtype)

"""The experts in torch. The routes are never read on the CPU, so the work does not depend on them."""

from collections.abc import Callable

import torch
from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.experts.reference import activate
from sglang_xpu.ops.matmul.fallback import unpack
from sglang_xpu.ops.moe.fallback import align
from sglang_xpu.weights.weight import Segment

WEIGHTS_AT_ONCE = 1 << 25  # limits the experts that are gathered and dequantised together

Unpack = Callable[[Segment, torch.dtype], Tensor]


def _matmuls(x: Tensor, weight: Segment, rows: Tensor, owners: Tensor, pairs: int, unpack: Unpack) -> Tensor:
    """Multiplies each (token, expert) pair's input by its expert's weight.

    `rows` is [blocks, block size] and holds pair numbers, padded with `pairs`. `owners` holds each block's expert.
    """
    out, pairs_per_row = x.new_zeros(pairs + 1, weight.outputs), pairs // len(x)  # padding writes the extra row
    step = max(WEIGHTS_AT_ONCE // (max(weight.outputs, rows.shape[1]) * weight.columns), 1)
    for block_rows, block_owners in zip(rows.split(step), owners.split(step), strict=True):
        chosen = weight.of_experts(block_owners.clamp(min=0))
        inputs = x[block_rows.clamp(max=pairs - 1) // pairs_per_row]
        if chosen.order is not None:
            inputs = inputs.gather(2, chosen.order.long()[:, None].expand(-1, block_rows.shape[1], -1))
        results = torch.bmm(inputs, unpack(chosen, x.dtype).mT)
        out[block_rows.masked_fill(block_owners[:, None] < 0, pairs)] = (
            results if chosen.bias is None else results + chosen.bias[:, None]
        )
    return out[:pairs]


def experts(
    x: Tensor,
    routes: Tensor,
    weights: Tensor,
    gate_up: Segment,
    down: Segment,
    function: Nonlinearity,
    scale: float = 1.0,
    hooks: Hooks | None = None,
    unpack: Unpack = unpack,
) -> Tensor:
    expert_count, pairs = gate_up.experts, routes.numel()
    if not pairs:
        return x.new_empty(0, down.outputs)
    if pairs <= expert_count:
        rows, owners = torch.arange(pairs, device=x.device)[:, None], routes.flatten().long()
        owners = owners.masked_fill(owners >= expert_count, -1)
    else:
        block = cdiv(pairs, expert_count)
        blocks = cdiv(pairs, block) + expert_count + 1  # each expert, and the invalid routes, may leave one partial
        rows, owners = (torch.empty(size, dtype=torch.long, device=x.device) for size in ((blocks, block), (blocks,)))
        align(routes, expert_count, block, rows.view(-1), owners, routes.new_empty(1))
    both = _matmuls(x, gate_up, rows, owners, pairs, unpack).unflatten(0, routes.shape)
    if hooks:
        hooks.after_gate_up(x, both, weights, routes)
    inner = activate(function, both.float()).to(x.dtype).flatten(0, 1)
    out = _matmuls(inner, down, rows, owners, pairs, unpack).unflatten(0, routes.shape).mul_(weights[..., None])
    if hooks:
        hooks.after_down(inner, out, weights, routes)
    return out.sum(1, dtype=torch.float32).mul_(scale).to(x.dtype)

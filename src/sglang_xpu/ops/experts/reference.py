"""The experts, one at a time, in float64."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.quant.layout import Weight
from sglang_xpu.ops.quant.reference import exact

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
}


def activate(function: Nonlinearity, both: Tensor) -> Tensor:
    if function.rows == "ungated":
        return FUNCTIONS[function.name](both)
    gate, up = (both[..., ::2], both[..., 1::2]) if function.rows == "alternate" else both.chunk(2, -1)
    if function.limit:
        gate, up = gate.clamp(max=function.limit), up.clamp(-function.limit, function.limit)
    if function.name == "clamped":
        return gate * (function.alpha * gate).sigmoid() * (up + 1)
    return FUNCTIONS[function.name](gate) * up


def _products(x: Tensor, weight: Weight, routes: Tensor) -> Tensor:
    out = torch.zeros(*routes.shape, weight.outputs, dtype=torch.float64)
    for expert in routes.unique().tolist():
        if 0 <= expert < len(weight.codes):
            out[routes == expert] = exact(x[routes == expert], weight.of_experts(expert))
    return out


def experts(
    x: Tensor,
    routes: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    function: Nonlinearity,
    scale: float = 1.0,
    hooks: Hooks | None = None,
) -> Tensor:
    """x is [tokens, hidden]. int32 `routes` and float32 `weights` are [tokens, top_k].

    A route to no expert adds nothing.
    """
    both = _products(x[:, None].expand(-1, routes.shape[1], -1), gate_up, routes)
    if hooks:
        hooks.after_gate_up(x, both, weights, routes)
    inner = activate(function, both).to(x.dtype)
    out = _products(inner, down, routes) * weights[..., None]
    if hooks:
        hooks.after_down(inner.flatten(0, 1), out, weights, routes)
    return (scale * out.sum(1)).to(x.dtype)

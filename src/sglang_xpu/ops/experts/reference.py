"""The experts, one at a time in float64, and bounds on a kernel's rounding error."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.core.estimate import Estimate, apply_elementwise
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.matmul.reference import estimate, exact
from sglang_xpu.weights.weight import Segment

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
}


def activate(function: Nonlinearity, both: Tensor) -> Tensor:
    return _activate(function, *_gate_and_up(function, both))


def _gate_and_up(function: Nonlinearity, both: Tensor) -> tuple[Tensor, ...]:
    if function.rows == "alternate":
        return both[..., ::2], both[..., 1::2]
    return (both,) if function.rows == "ungated" else both.chunk(2, -1)


def _activate(function: Nonlinearity, gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        return FUNCTIONS[function.name](gate)
    if function.limit:
        gate, up = gate.clamp(max=function.limit), up.clamp(-function.limit, function.limit)
    if function.name == "clamped":
        return gate * (function.alpha * gate).sigmoid() * (up + 1)
    return FUNCTIONS[function.name](gate) * up


def _matmuls(x: Tensor, weight: Segment, routes: Tensor) -> Tensor:
    out = torch.zeros(*routes.shape, weight.outputs, dtype=torch.float64)
    for expert in routes.unique().tolist():
        if 0 <= expert < weight.experts:
            out[routes == expert] = exact(x[routes == expert], weight.of_experts(expert))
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
    """Returns scale times the weighted sum of each token's experts. A route to an invalid expert adds nothing.

    x is [tokens, hidden]. The int32 `routes` and the float32 `weights` are [tokens, top_k].
    """
    both = _matmuls(x[:, None].expand(-1, routes.shape[1], -1), gate_up, routes)
    if hooks:
        hooks.after_gate_up(x, both, weights, routes)
    inner = activate(function, both).to(x.dtype)
    out = _matmuls(inner, down, routes) * weights[..., None]
    if hooks:
        hooks.after_down(inner.flatten(0, 1), out, weights, routes)
    return (scale * out.sum(1)).to(x.dtype)


def _estimates(x: Estimate, weight: Segment, routes: Tensor, dtype: torch.dtype) -> Estimate:
    out = Estimate.exact(torch.zeros(*routes.shape, weight.outputs))
    for expert in range(weight.experts):
        if (own := routes == expert).any():
            inputs = Estimate(x.value[own], x.variance[own])
            out.value[own], out.variance[own] = estimate(inputs, weight.of_experts(expert), dtype)
    return out


def bounds(
    x: Tensor,
    routes: Tensor,
    weights: Tensor,
    gate_up: Segment,
    down: Segment,
    function: Nonlinearity,
    scale: float = 1.0,
    hooks: Hooks | None = None,
) -> Tensor:
    """Follows the steps of `experts`, with a rounding error wherever a kernel or the fallback may store a result."""
    both = _estimates(Estimate.exact(x[:, None].expand(-1, routes.shape[1], -1)), gate_up, routes, x.dtype)
    if hooks:
        hooks.after_gate_up(x, both.value, weights, routes)
        both = both.rounded(x.dtype)
    halves = _gate_and_up(function, both.value)
    inner = apply_elementwise(
        functools.partial(_activate, function), *map(Estimate, halves, _gate_and_up(function, both.variance))
    )
    inner.variance.add_((math.prod(halves) * 2**-22) ** 2)  # gelu's 1 + erf cancels in float32 for a negative gate
    inner = inner.rounded(x.dtype)
    out = _estimates(inner, down, routes, x.dtype).times(weights[..., None])
    if hooks:
        update = torch.zeros_like(out.value)
        hooks.after_down(inner.value.flatten(0, 1), update, weights, routes)
        errors = torch.zeros_like(update)
        hooks.after_down(inner.variance.sqrt().flatten(0, 1), errors, weights, routes)  # a hook is linear
        out = out.plus(Estimate(update, errors.square())).rounded(x.dtype)
    return out.map_both(lambda pairs: pairs.sum(1)).times(scale).rounded(x.dtype).tolerance()

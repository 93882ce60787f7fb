"""The references for the ops of the fused decode step, built from the references of the ops that they combine.

`BOUNDS` follows the same steps with estimates of the rounding error, to find how far a kernel's result may be off.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu.ops.activation import reference as activation
from sglang_xpu.ops.core.estimate import Estimate
from sglang_xpu.ops.fused.layout import Linear, RmsNorm, Rotation
from sglang_xpu.ops.lora import reference as lora
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.ops.norm import reference as norm
from sglang_xpu.ops.quant import reference as quant
from sglang_xpu.ops.rope import reference as rope
from sglang_xpu.weights.weight import Segment

Step = Callable[..., Any]
Pair = tuple[Tensor, Tensor]


class Steps(NamedTuple):
    """The fused ops, composed of the given implementations of their steps.

    Each op returns its result and the new residual, and changes none of its arguments. `before` is the projection
    before the norm, and `after` is the one after it. `width` is that of the gate.
    """

    matmul: Step
    lora: Step
    add_rms: Step
    rope: Step
    qk_norm_rope: Step
    gated: Step

    def _project(self, x: Tensor, layer: Linear, routing: Routing | None, *widths: int) -> Tensor:
        weight, _, a, b = layer
        out = self.matmul(x, weight) if isinstance(weight, Segment) else weight(x)
        if routing is None or a is None:
            return out
        edges = 0, *itertools.accumulate(widths or out.shape[1:])
        return self.lora(lambda: out, x, a, b, edges, routing)

    def norm(
        self, x: Tensor, before: Linear | None, residual: Tensor | None, gain: RmsNorm, routing: Routing | None
    ) -> Pair:
        x = x.clone() if before is None else self._project(x, before, routing)
        residual = torch.zeros_like(x) if residual is None else residual.clone()
        self.add_rms(x, residual, *gain)
        return x, residual

    def qkv(
        self,
        x: Tensor,
        before: Linear | None,
        residual: Tensor | None,
        gain: RmsNorm,
        routing: Routing | None,
        after: Linear,
        rotation: Rotation,
    ) -> Pair:
        x, residual = self.norm(x, before, residual, gain, routing)
        out, size = self._project(x, after, routing, *rotation.widths), rotation.cache.shape[1]
        q, k, _ = (part.unflatten(1, (-1, size)) for part in out.split(rotation.widths, 1))
        if rotation.q_weight is None:
            self.rope(q, k, rotation.positions, rotation.cache, size, rotation.neox)
        else:
            weights = rotation.q_weight, rotation.k_weight
            self.qk_norm_rope(q, k, *weights, rotation.positions, rotation.cache, rotation.neox, rotation.eps)
        return out, residual

    def swiglu(
        self,
        x: Tensor,
        before: Linear | None,
        residual: Tensor | None,
        gain: RmsNorm,
        routing: Routing | None,
        after: Linear,
        width: int,
    ) -> Pair:
        x, residual = self.norm(x, before, residual, gain, routing)
        self.gated(self._project(x, after, routing, width, width), out := x.new_empty((len(x), width)), "silu")
        return out, residual


STEPS = Steps(quant.linear, lora.linear, norm.add_rms, rope.rope, rope.qk_norm_rope, activation.gated)


def _projected(x: Estimate, layer: Linear, routing: Routing | None, dtype: torch.dtype, *widths: int) -> Estimate:
    """Estimates `Steps._project`. An external matmul must be a `functools.partial` of `F.linear`, as in the cases."""
    weight: Any = layer.weight
    if not isinstance(weight, Segment):
        weight = Segment.plain(weight.keywords["weight"], bias=weight.keywords["bias"])
    out = quant.estimate(x, weight, dtype)
    if routing is None or layer.a is None or layer.b is None:
        return out
    return lora.estimate(out, x, layer.a, layer.b, (0, *itertools.accumulate(widths or [weight.outputs])), routing)


def _normed(x: Estimate, gain: Tensor, eps: float, dtype: torch.dtype) -> Estimate:
    return x.times((x.value.square().mean(-1, keepdim=True) + eps).rsqrt() * gain).rounded(dtype)


def _norm(
    x: Tensor, before: Linear | None, residual: Tensor | None, gain: RmsNorm, routing: Routing | None
) -> tuple[Estimate, Estimate]:
    stream = Estimate.exact(x) if before is None else _projected(Estimate.exact(x), before, routing, x.dtype)
    stream = (stream if residual is None else stream.plus(Estimate.exact(residual))).rounded(x.dtype)
    return _normed(stream, gain.shift + gain.weight.float(), gain.eps, x.dtype), stream


def _norm_bounds(**norm_args: Any) -> Pair:
    normed, stream = _norm(**norm_args)
    return normed.tolerance(), stream.tolerance()


def _qkv_bounds(after: Linear, rotation: Rotation, **norm_args: Any) -> Pair:
    (normed, stream), dtype, size = _norm(**norm_args), norm_args["x"].dtype, rotation.cache.shape[1]
    out = _projected(normed, after, norm_args["routing"], dtype, *rotation.widths)
    q, k, _ = map(Estimate, *(tensor.split(rotation.widths, 1) for tensor in out))
    for part, gain in (q, rotation.q_weight), (k, rotation.k_weight):
        heads = part.map_both(lambda rows: rows.unflatten(1, (-1, size)))
        rotated = (heads if gain is None else _normed(heads, gain, rotation.eps, dtype)).rounded(dtype)
        first, second = rope.pairs_of(rotated.variance, size, size, rotation.neox)
        second.copy_(first.copy_(first.maximum(second)))  # rope mixes the errors of a pair
        heads.variance.copy_(rotated.variance)
    return out.tolerance(), stream.tolerance()


def _swiglu_bounds(after: Linear, width: int, **norm_args: Any) -> Pair:
    (normed, stream), dtype = _norm(**norm_args), norm_args["x"].dtype
    gate_up = _projected(normed, after, norm_args["routing"], dtype, width, width)
    return lora.swiglu_estimate(gate_up, dtype).tolerance(), stream.tolerance()


BOUNDS: dict[str, Callable[..., Pair]] = {"norm": _norm_bounds, "qkv": _qkv_bounds, "swiglu": _swiglu_bounds}

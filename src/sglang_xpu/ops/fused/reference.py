"""The references for the ops of the fused step, built from the references of the ops that they combine.

`BOUNDS` follows the same steps with estimates of the rounding error, to find how far a kernel's result may be off.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu.ops.activation import reference as activation
from sglang_xpu.ops.core.estimate import Estimate, apply_elementwise
from sglang_xpu.ops.fused.layout import Linear, Pending, RmsNorm, Rope, SharedExpert
from sglang_xpu.ops.lora import reference as lora
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.ops.matmul import reference as quant
from sglang_xpu.ops.norm import reference as norms
from sglang_xpu.ops.rope import reference as ropes
from sglang_xpu.weights.weight import Segment, Weight

Step = Callable[..., Any]


def _edges(linear: Linear) -> tuple[int, ...]:
    return 0, *itertools.accumulate(linear.widths)


def _gates_last(qkv: Tensor, qkv_proj: Linear, rope: Rope) -> Tensor:
    """Moves the output gates from between the heads of q to the end, if there are any."""
    if not rope.gated:
        return qkv
    q_and_gates, k, v = qkv.split(qkv_proj.widths, 1)
    q, gates = q_and_gates.unflatten(1, (-1, 2, rope.head_size)).unbind(2)
    return torch.cat([q.flatten(1), k, v, gates.flatten(1)], 1)


def _q_and_k(qkv: Tensor, qkv_proj: Linear, rope: Rope) -> tuple[Tensor, Tensor]:
    """Returns views of q and k by head, in the result of `_gates_last`."""
    q_width, k_width = qkv_proj.widths[0] // (2 if rope.gated else 1), qkv_proj.widths[1]
    q, k = qkv[:, :q_width], qkv[:, q_width : q_width + k_width]
    return q.unflatten(1, (-1, rope.head_size)), k.unflatten(1, (-1, rope.head_size))


def _gain(norm: RmsNorm) -> Tensor:
    return norm.shift + norm.weight.float()


class Steps(NamedTuple):
    """The fused ops, composed of the given implementations of their steps.

    Each op returns its results and then the new residual, and changes none of its arguments.
    """

    matmul: Step
    lora: Step
    add_rms: Step
    rope: Step
    qk_norm_rope: Step
    gated: Step

    def _project(self, x: Tensor, linear: Linear, routing: Routing | None) -> Tensor:
        if isinstance(linear.weight, Weight):
            out = torch.cat([self.matmul(x, segment) for segment in linear.weight.segments], 1)
        else:
            out = linear.weight(x)
        if routing is None or linear.a is None:
            return out
        return self.lora(lambda: out, x, linear.a, linear.b, _edges(linear), routing)

    def _swiglu(self, x: Tensor, gate_up_proj: Linear, routing: Routing | None) -> Tensor:
        out = x.new_empty((len(x), gate_up_proj.widths[0]))
        self.gated(self._project(x, gate_up_proj, routing), out, "silu")
        return out

    def norm(self, pending: Pending, norm: RmsNorm, routing: Routing | None) -> tuple[Tensor, Tensor]:
        x = pending.x.clone() if pending.out_proj is None else self._project(pending.x, pending.out_proj, routing)
        x = x if pending.routed is None else x + pending.routed
        residual = torch.zeros_like(x) if pending.residual is None else pending.residual.clone()
        self.add_rms(x, residual, *norm)
        return x, residual

    def qkv(
        self, pending: Pending, norm: RmsNorm, routing: Routing | None, qkv_proj: Linear, rope: Rope, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`positions` is int64 [tokens]."""
        x, residual = self.norm(pending, norm, routing)
        out = _gates_last(self._project(x, qkv_proj, routing), qkv_proj, rope)
        q, k = _q_and_k(out, qkv_proj, rope)
        if rope.q_norm and rope.k_norm:
            gains = _gain(rope.q_norm), _gain(rope.k_norm)
            self.qk_norm_rope(q, k, *gains, positions, rope.cache, rope.neox, rope.q_norm.eps)
        else:
            self.rope(q, k, positions, rope.cache, rope.head_size, rope.neox)
        return out, residual

    def gdn(
        self, pending: Pending, norm: RmsNorm, routing: Routing | None, qkvz_proj: Linear, ba_proj: Linear
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, residual = self.norm(pending, norm, routing)
        return self._project(x, qkvz_proj, routing), self._project(x, ba_proj, routing), residual

    def swiglu(
        self, pending: Pending, norm: RmsNorm, routing: Routing | None, gate_up_proj: Linear
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.norm(pending, norm, routing)
        return self._swiglu(x, gate_up_proj, routing), residual

    def moe(
        self, pending: Pending, norm: RmsNorm, routing: Routing | None, router: Linear, shared: SharedExpert | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Returns the norm's output, the router's logits, the input of the shared down_proj, and the residual."""
        x, residual = self.norm(pending, norm, routing)
        logits = self._project(x, router, routing)
        if shared is None:
            return x, logits, None, residual
        factor = (x.float() @ shared.gate.float().T).sigmoid()
        return x, logits, (self._swiglu(x, shared.gate_up_proj, routing) * factor).to(x.dtype), residual


STEPS = Steps(quant.linear, lora.linear, norms.add_rms, ropes.rope, ropes.qk_norm_rope, activation.gated)


def _projected(x: Estimate, linear: Linear, routing: Routing | None, dtype: torch.dtype) -> Estimate:
    """Estimates `Steps._project`. An external matmul must be a `functools.partial` of `F.linear`, as in the cases."""
    weight: Any = linear.weight
    segments = weight.segments if isinstance(weight, Weight) else [Segment.plain(*weight.keywords.values())]
    values, variances = zip(*(quant.estimate(x, segment, dtype) for segment in segments), strict=True)
    out = Estimate(torch.cat(values, 1), torch.cat(variances, 1))
    if routing is None or linear.a is None or linear.b is None:
        return out
    return lora.estimate(out, x, linear.a, linear.b, _edges(linear), routing)


def _normed(x: Estimate, norm: RmsNorm, dtype: torch.dtype) -> Estimate:
    return x.times((x.value.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * _gain(norm)).rounded(dtype)


def _add_norm(pending: Pending, norm: RmsNorm, routing: Routing | None) -> tuple[Estimate, Estimate]:
    """Estimates `Steps.norm`."""
    hidden, dtype = Estimate.exact(pending.x), pending.x.dtype
    if pending.out_proj:
        hidden = _projected(hidden, pending.out_proj, routing, dtype)
    if pending.routed is not None:
        hidden = hidden.plus(Estimate.exact(pending.routed)).rounded(dtype)
    hidden = (hidden if pending.residual is None else hidden.plus(Estimate.exact(pending.residual))).rounded(dtype)
    return _normed(hidden, norm, dtype), hidden


def _tolerances(*results: Estimate) -> list[Tensor]:
    return [result.tolerance() for result in results]


def _norm_bounds(pending: Pending, norm: RmsNorm, routing: Routing | None) -> list[Tensor]:
    return _tolerances(*_add_norm(pending, norm, routing))


def _qkv_bounds(
    pending: Pending, norm: RmsNorm, routing: Routing | None, qkv_proj: Linear, rope: Rope, positions: Tensor
) -> list[Tensor]:
    (x, residual), dtype = _add_norm(pending, norm, routing), pending.x.dtype
    out = _projected(x, qkv_proj, routing, dtype).map_both(lambda qkv: _gates_last(qkv, qkv_proj, rope))
    q, k = map(Estimate, _q_and_k(out.value, qkv_proj, rope), _q_and_k(out.variance, qkv_proj, rope))
    for heads, head_norm in (q, rope.q_norm), (k, rope.k_norm):
        rotated = (_normed(heads, head_norm, dtype) if head_norm else heads).rounded(dtype)
        first, second = ropes.pairs_of(rotated.variance, rope.head_size, rope.cache.shape[1], rope.neox)
        second.copy_(first.copy_(first.maximum(second)))  # rope mixes the errors of a pair
        heads.variance.copy_(rotated.variance)
    return _tolerances(out, residual)


def _gdn_bounds(
    pending: Pending, norm: RmsNorm, routing: Routing | None, qkvz_proj: Linear, ba_proj: Linear
) -> list[Tensor]:
    (x, residual), dtype = _add_norm(pending, norm, routing), pending.x.dtype
    return _tolerances(_projected(x, qkvz_proj, routing, dtype), _projected(x, ba_proj, routing, dtype), residual)


def _swiglu_bounds(pending: Pending, norm: RmsNorm, routing: Routing | None, gate_up_proj: Linear) -> list[Tensor]:
    (x, residual), dtype = _add_norm(pending, norm, routing), pending.x.dtype
    return _tolerances(lora.swiglu_estimate(_projected(x, gate_up_proj, routing, dtype), dtype), residual)


def _moe_bounds(
    pending: Pending, norm: RmsNorm, routing: Routing | None, router: Linear, shared: SharedExpert | None
) -> list[Tensor]:
    (x, residual), dtype = _add_norm(pending, norm, routing), pending.x.dtype
    logits = _projected(x, router, routing, dtype)
    if shared is None:
        return _tolerances(x, logits, residual)
    swiglu = lora.swiglu_estimate(_projected(x, shared.gate_up_proj, routing, dtype), dtype)
    gate = x.linear(Estimate.exact(shared.gate))
    gated = apply_elementwise(lambda swiglu, gate: swiglu * gate.sigmoid(), swiglu, gate).rounded(dtype)
    return _tolerances(x, logits, gated, residual)


BOUNDS: dict[str, Callable[..., list[Tensor]]] = {
    "norm": _norm_bounds,
    "qkv": _qkv_bounds,
    "gdn": _gdn_bounds,
    "swiglu": _swiglu_bounds,
    "moe": _moe_bounds,
}

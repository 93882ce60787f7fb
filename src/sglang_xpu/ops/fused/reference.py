"""The fused ops as the steps that they stand for, each by the reference of its own family."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu.ops.activation import reference as activation
from sglang_xpu.ops.fused.layout import Gain, Linear, Rotation
from sglang_xpu.ops.lora import reference as lora
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.ops.norm import reference as norm
from sglang_xpu.ops.qk_norm_rope import reference as qk_norm_rope
from sglang_xpu.ops.quant import reference as quant
from sglang_xpu.ops.quant.layout import Weight
from sglang_xpu.ops.rope import reference as rope

Step = Callable[..., Any]
Pair = tuple[Tensor, Tensor]


class Steps(NamedTuple):
    """Each op returns its result and the new residual, and changes none of its arguments."""

    product: Step
    adapted: Step
    add_rms: Step
    rope: Step
    qk_norm_rope: Step
    gated: Step

    def _project(self, x: Tensor, layer: Linear, routing: Routing | None, *widths: int) -> Tensor:
        weight, _, a, b = layer
        out = self.product(x, weight) if isinstance(weight, Weight) else weight(x)
        if routing is None or a is None:
            return out
        edges = 0, *itertools.accumulate(widths or out.shape[1:])
        return self.adapted(lambda: out, x, a, b, edges, routing)

    def norm(
        self, x: Tensor, before: Linear | None, residual: Tensor | None, gain: Gain, routing: Routing | None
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
        gain: Gain,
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
        gain: Gain,
        routing: Routing | None,
        after: Linear,
        width: int,
    ) -> Pair:
        x, residual = self.norm(x, before, residual, gain, routing)
        self.gated(self._project(x, after, routing, width, width), out := x.new_empty((len(x), width)), "silu")
        return out, residual


STEPS = Steps(quant.linear, lora.linear, norm.add_rms, rope.rope, qk_norm_rope.qk_norm_rope, activation.gated)

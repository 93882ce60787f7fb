"""Describes a decoder layer as two blocks, each after a norm.

A block holds the arguments of its fused op, a function for what follows that op, and its output projection.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sglang_xpu.ops.fused.layout import Linear, RmsNorm, Rope, SharedExpert
from sglang_xpu.ops.fused.spec import Projection


class LinearLayer(NamedTuple):
    linear: Linear
    spec: Projection
    wrapper: Any  # SGLang's LoRA wrapper of the layer, or None


class Attention(NamedTuple):
    qkv_proj: LinearLayer
    rope: Callable[[], Rope]  # a function, because SGLang replaces the cos/sin cache when it lengthens it
    attend: Callable[[Tensor, Any], Tensor]  # takes the result of `fused.qkv`, and the batch
    out_proj: LinearLayer


class GatedDeltaNet(NamedTuple):
    qkvz_proj: LinearLayer
    ba_proj: LinearLayer
    delta_rule: Callable[[Tensor, Tensor, Any], Tensor]  # the convolution and the gated norm too
    out_proj: LinearLayer


class Mlp(NamedTuple):
    gate_up_proj: LinearLayer
    out_proj: LinearLayer


class Moe(NamedTuple):
    """The last three fields belong to the shared expert, if there is one."""

    router: LinearLayer
    experts: Callable[[Tensor, Tensor], Tensor]  # takes the norm's output and the router's logits
    shared_proj: LinearLayer | None = None
    shared_gate: Tensor | None = None
    out_proj: LinearLayer | None = None

    @property
    def shared(self) -> SharedExpert | None:
        if self.shared_proj is None or self.shared_gate is None:
            return None
        return SharedExpert(self.shared_proj.linear, self.shared_gate)


class Unfused(NamedTuple):
    """A block that runs SGLang's code after the fused norm."""

    forward: Callable[[Tensor, Tensor, Any], Tensor]  # takes the norm's output, the positions and the batch
    out_proj: None = None


Block = Attention | GatedDeltaNet | Mlp | Moe | Unfused


class Layer(NamedTuple):
    attention_norm: RmsNorm
    attention: Attention | GatedDeltaNet | Unfused
    mlp_norm: RmsNorm
    mlp: Mlp | Moe | Unfused

    def linears(self) -> list[LinearLayer]:
        return [field for field in (*self.attention, *self.mlp) if isinstance(field, LinearLayer)]

"""The quantisation method for MoE layers. It creates and loads the experts' quantised weights."""

import functools
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.integration.features.moe.experts import ExpertsMethod
from sglang_xpu.integration.features.quantisation import weight_loader
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.loading import placement
from sglang_xpu.weights.loading.placement import Placement, Shard
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.weight import Segment

WEIGHT_NAMES = ("w13_weight", "w2_weight")  # the parameter names that models' loaders expect


def method_for(layer: Any, prefix: str, plan: Plan) -> "QuantisedExperts | None":
    """Returns the method for an MoE layer, or None if its experts stay in 16 bits."""
    hidden, intermediate, dtype = layer.hidden_size, layer.intermediate_size_per_partition, torch.get_default_dtype()
    shards = Shard(hidden, hidden, dtype), Shard(intermediate, intermediate * layer.moe_tp_size, dtype)
    placements = tuple(map(placement.common, plan.of_experts(prefix), shards))
    return None if all(held.codec == PLAIN for held in placements) else QuantisedExperts(prefix, plan, placements)


def _load_stacked(layer: Any, parameter: Tensor, loaded: Tensor, *args: Any, **kwargs: Any) -> None:
    """Loads this rank's experts from a tensor that stacks all of them. SGLang's loader does not select them."""
    layer.weight_loader_fused(parameter, loaded.chunk(layer.moe_ep_size)[layer.moe_ep_rank], *args, **kwargs)


class QuantisedExperts(ExpertsMethod):
    def __init__(self, prefix: str, plan: Plan, placements: tuple[Placement, ...]) -> None:
        """`placements` are those of gate_up and of down. Each is one segment, which holds all the experts."""
        self.prefix, self.plan, self.placements = prefix, plan, placements

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        intermediate, loader = intermediate_size_per_partition, extra["weight_loader"]
        if loader == layer.weight_loader_fused:
            loader = functools.partial(_load_stacked, layer)
        gate_up_width = intermediate * (2 if layer.moe_runner_config.is_gated else 1)
        sizes = (gate_up_width, hidden_size), (hidden_size, intermediate)
        self.slots: list[Slot] = []
        for name, held, (outputs, inputs) in zip(WEIGHT_NAMES, self.placements, sizes, strict=True):
            self.slots.append(Slot(layer, name, (num_experts, outputs, inputs), [(outputs, held)], params_dtype))
            weight_loader.expose(self.slots[-1], loader)
            bias: Any = None
            if layer.with_bias:
                bias = torch.nn.Parameter(torch.zeros(num_experts, outputs, dtype=params_dtype), requires_grad=False)
                bias.weight_loader = loader
            layer.register_parameter(f"{name}_bias", bias)

    def wrap_loaders(self, layer: Any) -> None:
        for slot, shards in zip(self.slots, (1, layer.moe_tp_size), strict=True):  # only down's inputs are sharded
            weight_loader.wrap(slot, self.prefix, shards * slot.shape[-1], self.plan.rounds)

    def process_weights_after_loading(self, layer: Any) -> None:
        for slot in self.slots:
            slot.finish_loading()

    def formats(self, layer: Any) -> tuple[Codec, Codec]:
        return self.slots[0].codecs[0], self.slots[1].codecs[0]

    def weights(self, layer: Any) -> tuple[Segment, Segment]:
        return self.slots[0].weight(layer.w13_weight_bias).only, self.slots[1].weight(layer.w2_weight_bias).only

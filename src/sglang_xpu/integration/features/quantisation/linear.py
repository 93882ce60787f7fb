"""The quantisation method for linear layers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.linear import LinearBase, RowParallelLinear
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor

from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.features.quantisation import weight_loader
from sglang_xpu.ops.matmul.spec import QuantMatmul, op_name
from sglang_xpu.providers import serve
from sglang_xpu.providers.onednn import needs_rounded_scales
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.loading import placement
from sglang_xpu.weights.loading.placement import Shard
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.weight import Segment


def method_for(layer: Any, prefix: str, plan: Plan) -> "QuantisedLinear | None":
    """Returns the method for a layer, or None if its whole weight stays in 16 bits."""
    inputs = layer.input_size
    shards = get_group_rank_size(layer.tp_group)[1] if isinstance(layer, RowParallelLinear) else 1
    shard = Shard(inputs // shards, inputs, torch.get_default_dtype())
    quantised = any(placement.common([scheme], shard).codec != PLAIN for scheme in plan.of_layer(prefix))
    return QuantisedLinear(prefix, plan, inputs) if quantised else None


class QuantisedLinear(LinearMethodBase):
    def __init__(self, prefix: str, plan: Plan, total_inputs: int) -> None:
        self.prefix, self.plan, self.total_inputs = prefix, plan, total_inputs

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        shard = Shard(input_size_per_partition, self.total_inputs, params_dtype)
        segments = placement.segments(self.plan.of_layer(self.prefix), output_partition_sizes, shard)
        shape = sum(output_partition_sizes), shard.inputs
        self.slot = Slot(layer, "weight", shape, segments, params_dtype, needs_rounded_scales=needs_rounded_scales)
        self.slots = (self.slot,)
        weight_loader.expose(self.slot, extra["weight_loader"])

    def wrap_loaders(self, layer: Any) -> None:
        weight_loader.wrap(self.slot, self.prefix, self.total_inputs, self.plan.rounds)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.slot.finish_loading()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        results = [matmul(x, segment) for segment in self.slot.weight(bias).segments]
        return results[0] if len(results) == 1 else torch.cat(results, -1)


def matmul(x: Tensor, segment: Segment) -> Tensor:
    if segment.codec == PLAIN:
        return F.linear(x, segment.decode(dtype=x.dtype), segment.bias)
    return serve(op_name(segment.codec), x.numel() // x.shape[-1])(x, segment)


def read_specs(layers: Layers) -> Iterator[QuantMatmul]:
    for layer in layers.of(LinearBase):
        if isinstance(method := layer.quant_method, QuantisedLinear):
            for segment in method.slot.weight().segments:
                for bias in {False, layer.bias is not None}:  # a caller may add the bias itself
                    if segment.codec != PLAIN:
                        yield QuantMatmul(method.slot.dtype, segment.outputs, segment.columns, segment.codec, bias)

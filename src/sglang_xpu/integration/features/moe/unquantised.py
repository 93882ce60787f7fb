"""Gives unquantised experts to our op, unless the user has chosen one of SGLang's runners."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.utils import current_moe_backends
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.utils.common import set_weight_attrs

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.moe.experts import ExpertsMethod
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment


class UnquantisedExperts(ExpertsMethod):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        with_bias: bool = False,
        **attributes: Any,
    ) -> None:
        """Creates the parameters under SGLang's names, without its padding for Intel's wheel or its float32 biases."""
        inner = intermediate_size_per_partition
        gate_up_rows = 2 * inner if layer.moe_runner_config.is_gated else inner
        shapes = {"w13_weight": [gate_up_rows, hidden_size], "w2_weight": [hidden_size, inner]}
        if with_bias:
            shapes |= {"w13_weight_bias": [gate_up_rows], "w2_weight_bias": [hidden_size]}
        for name, shape in shapes.items():
            parameter = torch.nn.Parameter(torch.empty(num_experts, *shape, dtype=params_dtype), requires_grad=False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, attributes)

    def formats(self, layer: Any) -> tuple[Codec, Codec]:
        return PLAIN, PLAIN

    def weights(self, layer: Any) -> tuple[Segment, Segment]:
        biases = (layer.w13_weight_bias, layer.w2_weight_bias) if layer.with_bias else (None, None)
        return Segment.plain(layer.w13_weight, bias=biases[0]), Segment.plain(layer.w2_weight, bias=biases[1])


def _swap_quant_method(create_weights: Callable[..., None], method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Swaps in our quant method. It leaves a subclass of SGLang's, or a wrapped method, as those may do more."""
    ordinary = type(method) is UnquantizedFusedMoEMethod and layer.quant_method is method
    if not ordinary or current_moe_backends().runner_backend_explicit:
        return create_weights(method, layer, *args, **kwargs)
    del layer.quant_method  # SGLang's method is a torch submodule, and torch lets only a module replace one
    layer.quant_method = UnquantisedExperts()
    return layer.quant_method.create_weights(layer, *args, **kwargs)


SEAMS = (
    Seam(
        "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod.create_weights",
        "self, layer, num_experts, hidden_size, intermediate_size_per_partition, params_dtype, with_bias, "
        "**extra_weight_attrs",
        "around",
        reason="Gives 16-bit experts our quant method, whether the layer, model or quant config chose SGLang's.",
        until="16-bit experts can take a registered runner.",
        hook=_swap_quant_method,
        serves="experts",
        digest="5314b3608a",
    ),
)

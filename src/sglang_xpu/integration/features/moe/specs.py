"""Reads the specs of each MoE layer's experts, for our op or for the ops that SGLang's Triton runner calls."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.layers import FusedMoEWithLoRA

from sglang_xpu.integration.core.layers import Layers, unwrapped
from sglang_xpu.integration.features.moe.experts import ExpertsMethod
from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.moe.spec import Experts


def read_specs(layers: Layers) -> Iterator[Spec]:
    with_lora = set(map(unwrapped, layers.of(FusedMoEWithLoRA)))
    loaded = not all(parameter.is_meta for parameter in layers.model.parameters())
    for moe in layers.of(FusedMoE):
        if isinstance(moe.quant_method, ExpertsMethod):
            yield _for_our_op(layers.dtype, moe, loaded, moe in with_lora)
        if moe.runner_backend is None or moe.runner_backend.is_triton():
            intermediate = moe.intermediate_size_per_partition
            yield Experts(layers.dtype, moe.num_experts, moe.top_k, moe.hidden_size, intermediate)
            if moe.moe_runner_config.activation == "silu":
                yield Activation(layers.dtype, intermediate)


def _for_our_op(dtype: torch.dtype, moe: Any, loaded: bool, has_lora: bool) -> ExpertLayer:
    """Raises if our op cannot compute the layer, which is how such a model is refused at launch."""
    method, sizes = moe.quant_method, (moe.hidden_size, moe.intermediate_size_per_partition)
    formats, biases, columns = method.formats(moe), (moe.with_bias, moe.with_bias), sizes
    if loaded:
        gate_up, down = method.weights(moe)
        formats, columns = (gate_up.codec, down.codec), (gate_up.columns, down.columns)
        biases = gate_up.bias is not None, down.bias is not None
    return ExpertLayer(
        dtype,
        moe.num_local_experts,
        moe.top_k,
        *sizes,
        method.function,
        formats,
        biases,
        columns=None if columns == sizes else columns,  # the matmuls' input widths, if the stored weights differ
        adapted=has_lora,
    )

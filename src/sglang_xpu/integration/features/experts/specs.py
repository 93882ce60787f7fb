"""Reads the experts that our op serves."""

from collections.abc import Iterator

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.layers import FusedMoEWithLoRA

from sglang_xpu.integration.core.layers import Layers, unwrapped
from sglang_xpu.integration.features.experts.method import ExpertsMethod
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.experts.spec import ExpertLayer


def read_specs(layers: Layers) -> Iterator[Spec]:
    """Reading `function` is what refuses a layer at launch."""
    adapted = set(map(unwrapped, layers.of(FusedMoEWithLoRA)))
    loaded = not all(parameter.is_meta for parameter in layers.model.parameters())
    for moe in layers.of(FusedMoE):
        if not isinstance(method := moe.quant_method, ExpertsMethod):
            continue
        inputs = moe.hidden_size, moe.intermediate_size_per_partition
        formats, biases, columns = method.formats(moe), (moe.with_bias, moe.with_bias), inputs
        if loaded:
            gate_up, down = method.weights(moe)
            formats, columns = (gate_up.format, down.format), (gate_up.columns, down.columns)
            biases = gate_up.bias is not None, down.bias is not None
        yield ExpertLayer(
            layers.dtype,
            moe.num_local_experts,
            moe.top_k,
            *inputs,
            method.function,
            formats,
            biases,
            columns=None if columns == inputs else columns,
            adapted=moe in adapted,
        )

"""Reads the experts that SGLang's own kernel computes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as configs
from sglang.srt.layers.moe.utils import get_moe_runner_backend

from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.features.moe.spec import ExpertProduct
from sglang_xpu.ops.activation.spec import Activation
from sglang_xpu.ops.core.spec import Spec
from sglang_xpu.ops.moe.spec import Experts


def read_specs(layers: Layers) -> Iterator[Spec]:
    for moe in layers.of(FusedMoE):
        if moe.runner_backend is None or moe.runner_backend.is_triton():  # our op needs none of these
            inner = moe.intermediate_size_per_partition
            yield Experts(layers.dtype, moe.num_experts, moe.top_k, moe.hidden_size, inner)
            if moe.moe_runner_config.activation == "silu":
                yield Activation(layers.dtype, inner)
            yield from _retiled(layers, moe)


def _retiled(layers: Layers, moe: Any) -> Iterator[ExpertProduct]:
    """For a decode step and for a prefill, where our tiles differ from SGLang's."""
    if layers.dtype == torch.float32 or layers.config.quantization or not get_moe_runner_backend().is_triton():
        return
    hidden, inner = moe.hidden_size, moe.intermediate_size_per_partition
    for tokens in 1, moe.num_experts + 1:
        problem = tokens, moe.num_experts, inner, hidden, moe.top_k, None, False
        ours = configs.get_default_config(*problem)
        if ours != inspect.unwrap(configs.get_default_config)(*problem):
            yield ExpertProduct(layers.dtype, moe.top_k, hidden, 2 * inner, False, tuple(ours.items()))
            yield ExpertProduct(layers.dtype, moe.top_k, inner, hidden, True, tuple(ours.items()))

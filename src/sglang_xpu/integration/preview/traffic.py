"""Counts the bytes that a decode step must move. Divided by the memory bandwidth, they bound the step's time."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_xpu.integration.core import unloaded, vocabulary
from sglang_xpu.integration.core.layers import Layers
from sglang_xpu.integration.features.attention import specs as attention
from sglang_xpu.integration.features.lora.layout import layout_of


@dataclass(frozen=True)
class Traffic:
    """The memory traffic of a model on one GPU."""

    dtype: torch.dtype
    layers: int
    dense: int  # the bytes of the linear layers that every token reads, including the LM head
    experts: tuple[tuple[int, float], ...]  # for each MoE layer: its bytes, and the share of them that a token reads
    caches: tuple[tuple[int, int], ...]  # for each attention layer: a token's bytes, and its window or 0
    state: int  # the bytes of one request's recurrent states
    projections: dict[str, tuple[int, int]]  # the input and output sizes of the dense layers that take LoRA
    adapter: int  # the bytes of an adapter of rank 1 on those layers

    def bytes(self, requests: int, context: int) -> float:
        """Returns the bytes of one step, with experts routed at random. A recurrent state is both read and written."""
        # An expert is read unless every request misses it.
        experts = sum(size * (1 - (1 - share) ** requests) for size, share in self.experts)
        cache = sum(size * min(context, window or context) for size, window in self.caches)
        return self.dense + experts + requests * (cache + 2 * self.state)


def of(model: str, **flags: Any) -> Traffic:
    with unloaded.described(model, lora_rank=8, **flags) as layers:
        towers = [each for name, each in layers.model.named_modules() if name.endswith(("visual", "_tower"))]
        unused = {module for tower in towers for module in tower.modules()}
        head = sum(weight.nbytes for weight in vocabulary.heads(layers.model)[:1])
        recurrent = mambaish_config(layers.config)
        adapted = [each for each in layout_of(layers.model).targets if "proj" in each.kind and not each.experts]
        return Traffic(
            dtype=layers.dtype,
            layers=layers.config.hf_text_config.num_hidden_layers,
            dense=head + sum(_bytes(layer) for layer in layers.of(LinearBase) if layer not in unused),
            experts=tuple((_bytes(moe), moe.top_k / moe.num_experts) for moe in layers.of(FusedMoE)),
            caches=_caches(layers),
            state=recurrent.mamba2_cache_params.mamba_cache_per_req if recurrent else 0,
            projections={target.module: (target.inputs, sum(target.widths)) for target in adapted},
            adapter=sum(target.inputs + width for target in adapted for width in target.widths) * layers.dtype.itemsize,
        )


def _bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))


def _caches(layers: Layers) -> tuple[tuple[int, int], ...]:
    """Returns `Traffic.caches`, in the model's dtype. An MLA ("latent") cache holds its values within its keys."""
    specs = (attention.describe(layers, parent, layer) for parent, layer in attention.with_parents(layers))
    return tuple(
        (
            spec.kv_heads * (spec.head_size + spec.value_size * (spec.cache != "latent")) * spec.dtype.itemsize,
            spec.reach,
        )
        for spec in specs
        if spec.cache != "none"
    )

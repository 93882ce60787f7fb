"""Gives a transformers model the weights that the engine serves under --quantization."""

import torch

from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.loading.placement import Shard, common
from sglang_xpu.weights.readers import rounding
from sglang_xpu.weights.stored import Scheme


def round_weights(net: torch.nn.Module, qtype: str, dtype: torch.dtype) -> None:
    """Quantises and dequantises a dense model's linear layers and its head in place, as a server in `dtype` would.

    The model may have peft's wrappers, whose LoRA weights are left alone. A tied embedding changes with the head.
    """
    plan = rounding.plan(qtype)
    for name, layer in net.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".lora_" not in name:
            round_layer(layer, rounding.HEAD if "lm_head" in name.split(".") else plan.of_module(name), dtype)


@torch.no_grad()
def round_layer(layer: torch.nn.Linear, scheme: Scheme | None, dtype: torch.dtype) -> None:
    codec, _ = common([scheme], Shard(layer.in_features, layer.in_features, dtype))
    if codec != PLAIN:
        layer.weight.copy_(codec.decode(rounding.rounded(layer.weight.to(dtype), codec)))

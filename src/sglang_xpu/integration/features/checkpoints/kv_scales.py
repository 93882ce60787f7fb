"""Gives each attention layer the scales that a checkpoint stores for an fp8 KV cache.

SGLang does so only in quantised models, and only in those that hand their quantisation config to attention.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_model, get_spec
from torch import Tensor

from sglang_xpu import settings
from sglang_xpu.weights.checkpoint.audit import Source
from sglang_xpu.weights.refusal import Refusal

logger = logging.getLogger(__name__)

# The scales' names in llmcompressor, ModelOpt, AutoFP8 and Quark. A match gives the block, and what is scaled.
SCALE_NAMES = (
    re.compile(r"(.+?)(?:\.[qkv]_proj|(?<=attn)\.attn)?\.(q|k|v|kv|prob)_scale"),
    re.compile(r"(.+)\.(q|k|v|prob)_(?:proj\.)?output_scale"),
)
ZERO_POINT = re.compile(r".+\.[qkv]_zero_point")  # fp8 has none, but llmcompressor may write zeros


class KvScales:
    def __init__(self) -> None:
        self._blocks: dict[str, dict[str, tuple[str, Tensor]]] = {}  # [attention block]["k" or "v"] = name, scale

    def extract(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Keeps the scales of keys and values, and yields the checkpoint's other tensors.

        Queries and attention probabilities stay in the model's dtype, so their scales are dropped.
        """
        for name, tensor in weights:
            found = name.endswith("_scale") and next(filter(None, (each.fullmatch(name) for each in SCALE_NAMES)), None)
            if found and re.search("attn|attention|mixer", found[1]):
                for letter in {"k", "v"}.intersection(found[2]):
                    self._blocks.setdefault(found[1], {})[letter] = name, tensor.float().cpu()
            elif not (ZERO_POINT.fullmatch(name) and not tensor.float().any()):
                yield name, tensor

    def apply(self, model: Any, config: Any, sources: list[Source]) -> None:
        """Sets the layers' scales. A 16-bit cache needs none, and an MLA cache holds no separate keys and values."""
        dtype = (config.is_draft_model and get_spec().speculative_draft_kv_cache_dtype) or get_model().kv_cache_dtype
        if not (self._blocks and dtype.startswith("fp8")) or config.attention_arch == AttentionArch.MLA:
            return
        # Models rename their modules, so we find a block by where its projections went.
        destinations = {source.name.rsplit(".", 2)[0]: source.target.name for source in sources if source.target}
        stored = {
            destinations[block].rsplit(".", 2)[0]: found
            for block, found in self._blocks.items()
            if block in destinations
        }
        scales: dict[int, tuple[float, float]] = {}  # a layer that reads another's cache shares that layer's id
        for name, block in model.named_modules():
            for layer in (each for each in block.children() if isinstance(each, RadixAttention)):
                if name in stored and not getattr(block, "is_kv_shared_layer", False):
                    scales[layer.layer_id] = _k_and_v_scales(stored[name])
                if layer.layer_id in scales:
                    layer.k_scale_float, layer.v_scale_float = pair = scales[layer.layer_id]
                    device = settings.device_kind()
                    layer.k_scale, layer.v_scale = torch.tensor(pair, dtype=torch.float32, device=device)
        logger.info("sglang-xpu: the KV cache takes the checkpoint's scales in %d layers.", len(scales))


def _k_and_v_scales(stored: dict[str, tuple[str, Tensor]]) -> tuple[float, float]:
    """Returns the k and v scales. Of per-head scales we take the largest, which costs fp8 little precision."""
    for name, tensor in stored.values():
        if not (tensor.numel() and tensor.isfinite().all() and tensor.max() > 0):
            raise Refusal(f"{name} is not a positive number. Leave out --kv-cache-dtype, and it is not needed.")
        if len(stored) == 1:
            raise Refusal(
                f"{name} is there, but not the scale of that layer's {'values' if 'k' in stored else 'keys'}."
            )
    return stored["k"][1].max().item(), stored["v"][1].max().item()

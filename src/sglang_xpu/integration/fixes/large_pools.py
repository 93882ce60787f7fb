"""An Arc A-series card refuses one allocation of 4 GiB, and SGLang sizes its pools by the free memory alone."""

import logging
from collections.abc import Callable
from typing import Any

from sglang_xpu import device
from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

logger = logging.getLogger(__name__)

FEATURE = Feature("pools that an Arc A-series card can allocate", found_in=("1.0.1",))

GIB = 1 << 30


def _held_to(most: int, wanted: int, what: str) -> int:
    if wanted > most:
        logger.info("sglang-xpu: %d %s, not %d: this GPU refuses a tensor of 4 GiB.", most, what, wanted)
    return min(most, wanted)


def _tokens(size: Callable[..., int], pools: Any, token_capacity: int) -> int:
    """A layer's keys and values are one tensor, with up to two pages of padding."""
    from sglang.srt.runtime_context import get_parallel, get_schedule

    if limit := device.current().largest_allocation:
        model, ranks = pools.model_config, get_parallel().attn_tp_size
        if pools.use_mla_backend:
            width = model.kv_lora_rank + model.qk_rope_head_dim
        else:
            width = model.get_num_kv_heads(ranks) * (model.head_dim + model.v_head_dim)
        if pools.is_hybrid_swa:
            width = max(width, model.get_swa_num_kv_heads(ranks) * (model.swa_head_dim + model.swa_v_head_dim))
        most = limit // (width * pools.kv_cache_dtype.itemsize) - 2 * get_schedule().page_size
        return _held_to(most, size(pools, token_capacity), "tokens of KV cache")
    return size(pools, token_capacity)


def _requests(size: Callable[..., int], pools: Any, token_capacity: int) -> int:
    """One int32 table has a row for each request and one to spare, and a column for each token of the context."""
    from sglang.srt.mem_cache.allocation_sizing import get_req_to_token_row_width

    if limit := device.current().largest_allocation:
        most = limit // (4 * get_req_to_token_row_width(pools.model_config.context_len)) - 1
        return _held_to(most, size(pools, token_capacity), "running requests")
    return size(pools, token_capacity)


def _states(take: Callable[..., float], pools: Any, total_rest_memory: float) -> float:
    """The states of all layers are one tensor, and get a share of the GiB on offer. What is held back goes to KV."""
    from sglang.srt.runtime_context import get_schedule

    offered, ratio = total_rest_memory, get_schedule().mamba_full_memory_ratio
    if (limit := device.current().largest_allocation) and ratio > 0:
        offered = min(offered, limit / GIB * (1 + ratio) / ratio)
    return take(pools, offered) + total_rest_memory - offered


def _seam(method: str, signature: str, pool: str, hook: Callable[..., Any]) -> Seam:
    target = f"sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.{method}"
    reason = f"Keeps {pool} under 4 GiB on a card that refuses more."
    return Seam(target, signature, "around", reason, "SGLang asks a device for its largest allocation.", hook)


SEAMS = (
    _seam("_apply_token_constraints", "self, token_capacity", "each layer's KV cache", _tokens),
    _seam("resolve_max_num_reqs", "self, token_capacity", "the table of each request's tokens", _requests),
    _seam("_handle_max_mamba_cache", "self, total_rest_memory", "a hybrid model's pool of states", _states),
)

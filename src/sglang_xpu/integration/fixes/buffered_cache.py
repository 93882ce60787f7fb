"""With buffered decode, SGLang caches a state that lacks a request's last tokens, so a hit answers wrongly."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features import gdn
from sglang_xpu.ops.gdn.fallback.recurrent import folded

FEATURE = Feature(
    "a right radix cache for buffered decode",
    gdn.is_buffered,
    "Leave out --enable-linear-replayssm.",
    found_in=("1.0.1",),
)


def _flush_at_finish(settle: Callable[..., int], storage: Any, sub_pool: str, slot: Tensor) -> int:
    """Applies a finished request's waiting updates in every layer, so that its state lags by no token."""
    lag, pool = settle(storage, sub_pool, slot), storage._allocator.state.pool
    if not lag or pool.replayssm_is_kda:
        return lag
    cache, row = pool.mamba_cache, int(storage._allocator.state_ids(sub_pool).ids(slot))
    ring = cache.replayssm_d, cache.replayssm_k, cache.replayssm_g[..., None]
    states = cache.temporal[:, row]
    states.copy_(folded(states.float(), *(x[:, row, :, :lag].float() for x in ring)))
    return 0


def _seams_of(storage: str) -> tuple[Seam, Seam]:
    until = "SGLang flushes the ring when a request ends."
    reason = "SGLang caches the last flushed state with the newest convolution history."
    return (
        Seam(f"{storage}.settle_replay", "self, sub_pool, slot", "around", reason, until, _flush_at_finish),
        Seam(f"{storage}._allocator", None, "attribute", "Leads to the pool of states.", until),
    )


SEAMS = (
    *_seams_of("sglang.srt.mem_cache.static_kv_storage.StaticKVStorage"),
    *_seams_of("sglang.srt.mem_cache.kv.storage.KVStorage"),
)

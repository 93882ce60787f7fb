"""--enable-linear-replayssm: the settings that it needs, and a whole state for the radix cache."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sglang_xpu.host.seam import Seam
from sglang_xpu.ops.gdn.plain import folded

logger = logging.getLogger(__name__)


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


SEAMS = tuple(
    Seam(
        f"sglang.srt.mem_cache.{storage}.settle_replay",
        "self, sub_pool, slot",
        "around",
        reason="SGLang caches the last flushed state with the newest convolution history, so a hit answers wrongly.",
        until="SGLang flushes the ring when a request ends.",
        hook=_flush_at_finish,
    )
    for storage in ("static_kv_storage.StaticKVStorage", "kv.storage.KVStorage")
)


def resolve_arguments(server_args: Any) -> None:
    if not server_args.enable_linear_replayssm:
        return
    if server_args.enable_mixed_chunk:
        raise ValueError(
            "--enable-linear-replayssm cannot go with --enable-mixed-chunk: a mixed batch would decode from a state "
            "that lacks the buffered tokens."
        )
    if server_args.mamba_radix_cache_strategy == "auto" and not server_args.disable_radix_cache:
        server_args.mamba_radix_cache_strategy, server_args.disable_overlap_schedule = "no_buffer", True
        logger.info(
            "sglang-xpu: --enable-linear-replayssm sets --mamba-radix-cache-strategy no_buffer and "
            "--disable-overlap-schedule, which it needs beside the radix cache."
        )

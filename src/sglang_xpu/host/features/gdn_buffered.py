"""--enable-linear-replayssm: its settings, cursors that stay on the device, and a whole state to cache."""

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


def _prepare(theirs: Callable[..., None], backend: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets SGLang prepare a batch without seeing the cursors, and gives them back; None if decode is not buffered."""
    pool = backend.state_pool
    if not pool.enable_linear_replayssm:
        return theirs(backend, forward_batch, *args, **kwargs)
    cursors, pool.replayssm_write_pos = pool.replayssm_write_pos, None
    try:
        theirs(backend, forward_batch, *args, **kwargs)
    finally:
        pool.replayssm_write_pos = cursors
    return cursors


def _advance(backend: Any, cursors: Tensor) -> Tensor:
    """This step's cursor for each row. Padding moves that of slot 0, which no request holds."""
    slots = backend.forward_metadata.mamba_cache_indices.clamp(min=0).long()
    now = cursors[slots]
    cursors[slots] = (now + 1) % backend.state_pool.linear_replayssm_cache_len
    return now


def _before_eager(theirs: Callable[..., None], backend: Any, forward_batch: Any) -> None:
    cursors = _prepare(theirs, backend, forward_batch)
    if cursors is not None and forward_batch.logical_forward_mode.is_decode_or_idle():
        backend.forward_metadata.replayssm_write_pos = _advance(backend, cursors)


def _before_graph(theirs: Callable[..., None], backend: Any, forward_batch: Any, in_capture: bool = False) -> None:
    cursors = _prepare(theirs, backend, forward_batch, in_capture)
    if cursors is not None and forward_batch.forward_mode.is_decode_or_idle() and not in_capture:
        backend.forward_metadata.replayssm_write_pos.copy_(_advance(backend, cursors))


_CURSORS = tuple(
    Seam(
        f"sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend.{method}",
        signature,
        "around",
        reason="SGLang waits for the device several times a step to move the cursors, which undoes the buffer's gain.",
        until="It moves them without a boolean index or torch.unique.",
        hook=hook,
        family="gdn",
    )
    for method, signature, hook in (
        ("init_forward_metadata", "self, forward_batch", _before_eager),
        ("init_forward_metadata_out_graph", "self, forward_batch, in_capture", _before_graph),
    )
)
SEAMS = _CURSORS + tuple(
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

"""Clamps what SGLang itself stores in an 8-bit KV cache. Its cast turns a value that is too large into NaN or infinity.

Our attention has its own store. SGLang's still runs for a latent cache's first chunk, and wherever its kernels serve.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

FEATURE = Feature("an 8-bit KV cache that holds no NaN", found_in=("1.0.1",))

EIGHT_BITS = (torch.float8_e4m3fn, torch.float8_e5m2)


def _fitted(x: Tensor | None, dtype: torch.dtype, scale: Any = None) -> Tensor | None:
    if x is None or x.dtype == dtype:
        return x
    largest = torch.finfo(dtype).max
    return (x if scale is None else x / scale).clamp(-largest, largest)


def _store_heads(
    store: Callable[..., None],
    pool: Any,
    layer: Any,
    loc_info: Any,
    cache_k: Any,
    cache_v: Any,
    k_scale: Any = None,
    v_scale: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    if pool.dtype in EIGHT_BITS and not pool.is_quantized_kv_cache:
        cache_k, cache_v = _fitted(cache_k, pool.dtype, k_scale), _fitted(cache_v, pool.dtype, v_scale)
        k_scale = v_scale = None
    store(pool, layer, loc_info, cache_k, cache_v, k_scale, v_scale, *args, **kwargs)


def _store_latent(
    store: Callable[..., None], pool: Any, layer: Any, loc_info: Any, cache_k: Any, *args: Any, **kwargs: Any
) -> None:
    store(pool, layer, loc_info, _fitted(cache_k, pool.dtype) if pool.dtype in EIGHT_BITS else cache_k, *args, **kwargs)


def _seam(pool: str, more: str, hook: Callable[..., None]) -> Seam:
    return Seam(
        f"sglang.srt.mem_cache.memory_pool.{pool}.set_kv_buffer",
        f"self, layer, loc_info, cache_k, cache_v, {more}",
        "around",
        reason="A key or value beyond the 8-bit type's range is stored as NaN, which ruins every later token.",
        until="SGLang clamps before it casts.",
        hook=hook,
    )


SEAMS = (
    _seam("MHATokenToKVPool", "k_scale, v_scale, layer_id_override, dcp_kv_mask", _store_heads),
    _seam("MLATokenToKVPool", "layer_id_override", _store_latent),
)

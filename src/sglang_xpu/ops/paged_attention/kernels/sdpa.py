"""A long prefill on a GPU where Triton gets no matrix units: torch gathers the keys, and its SDPA does the rest.

On the Arc A-series our kernel would take minutes over a long prompt, whereas SDPA can use the matrix units. Its memory
is bounded even if it falls back to plain matmuls, since it gets one KV head and a limited number of scores at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.paged_attention import fallback
from sglang_xpu.ops.paged_attention.layout import Batch, Cache, Mask
from sglang_xpu.ops.paged_attention.spec import PagedAttention

SCORES_AT_ONCE = 1 << 25
LONG = 1 << 15  # torch's many launches are worth their cost if the requests average more scores than this for a head


def _most_cached(layer: PagedAttention, batch: Batch) -> int:
    """Returns the most cached keys that a new token can see."""
    return min(batch.longest, layer.reach - 1) if layer.reach else batch.longest


def serves(layer: PagedAttention) -> bool:
    """Returns whether a layer's long prefills come here. Only our kernel gives a request the same bits in any batch."""
    return not device.current().matrix_units and not layer.invariant


def is_long(layer: PagedAttention, batch: Batch) -> bool:
    cached = _most_cached(layer, batch)
    return sum(count * (cached + count) for count in batch.counts) > LONG * len(batch.counts)


def _with_cached(
    pool: Tensor, scale: float, slots: Tensor, real: Tensor, new: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Gathers one head's rows of the cache, and appends the `new` ones. Rows that are not `real` become zero."""
    rows = fallback.as_bits(pool)[slots].view(pool.dtype)
    rows = rows.float() * scale if pool.itemsize == 1 else rows
    rows = rows.to(dtype).where(real[:, None], 0.0)
    return rows if new is None else torch.cat([rows, new])


def _request(
    layer: PagedAttention,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache | None,
    batch: Batch,
    scale: float,
    mask: Mask | None,
    out: Tensor,
) -> None:
    """Computes one request into `out`, which is [tokens, kv_heads, heads of a group, value_size].

    `batch` holds only this request, whose cached length the CPU does not know. So its cached keys are padded at the
    front to `before`, the most that any request can see, which puts the new tokens in known columns.
    """
    count, group, before = len(q), layer.heads // layer.kv_heads, _most_cached(layer, batch)
    q = q.reshape(count, layer.kv_heads, group, layer.head_size)
    index = batch.cached + torch.arange(-before, count, device=q.device)
    real = index >= (batch.cached // layer.chunk * layer.chunk if layer.chunk else 0)  # other slots may hold NaN
    index = index.clamp(min=0)
    stored = slice(None if k is None else before)  # the columns that come from the cache
    if cache is not None:
        slots = batch.table[batch.firsts + index[stored]].long().where(real[stored], 0)
        slots = slots if cache.mapping is None else cache.mapping[slots]
    step = max(SCORES_AT_ONCE // (group * (before + count)), 1)

    for head in range(layer.kv_heads):
        keys, values = (None if x is None else x[:, head] for x in (k, v))
        if cache is not None:
            keys = _with_cached(cache.keys[:, head], cache.k_scale, slots, real[stored], keys, q.dtype)
            values = _with_cached(cache.values[:, head], cache.v_scale, slots, real[stored], values, q.dtype)
        assert keys is not None and values is not None
        for start in range(0, count, step):
            stop = min(start + step, count)
            first = max(before + start - layer.reach + 1, 0) if layer.reach and mask is None else 0
            seen = slice(first, before + stop if layer.causal and mask is None else None)
            rows = torch.arange(start, stop, device=q.device)
            visible = fallback.visible_keys(layer, rows, count, index[None, seen], batch, mask) & real[seen]
            by_head = q[None, start:stop, head].transpose(1, 2), keys[None, None, seen], values[None, None, seen]
            result = F.scaled_dot_product_attention(*by_head, visible[None], scale=scale, enable_gqa=group > 1)
            out[start:stop, head] = result[0].transpose(0, 1)


def prefill(
    layer: PagedAttention,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache | None,
    batch: Batch,
    scale: float,
    sinks: Tensor | None,
    mask: Mask | None,
) -> Tensor:
    """Computes `reference.extend`, or `reference.prompt` if there is no cache."""
    if layer.cap or sinks is not None:  # SDPA has neither
        return fallback.extend(layer, q, k, v, cache, batch, scale, sinks, mask)
    out = q.new_empty((len(q), layer.kv_heads, layer.heads // layer.kv_heads, layer.value_size))
    for rows, keys, values, alone, own_mask in fallback.each_request(k, v, batch, mask):
        _request(layer, q[rows], keys, values, cache, alone, scale, own_mask, out[rows])
    return out.flatten(1)

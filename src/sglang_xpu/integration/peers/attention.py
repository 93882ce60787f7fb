"""SGLang's Triton attention, and torch's flash attention on keys that are not paged."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from sglang_xpu.integration.features.attention import sglang_ops
from sglang_xpu.integration.peers import Call, Peer
from sglang_xpu.ops.paged_attention.layout import Batch, Cache
from sglang_xpu.ops.paged_attention.spec import PagedAttention


def _is_plain(layer: PagedAttention) -> bool:
    unusual = layer.reach or layer.cap or layer.sinks or layer.mapped or layer.cache_dtype or layer.invariant
    return layer.causal and layer.cache == "own" and not unusual


def _decode(layer: PagedAttention, **arguments: Any) -> Call | None:
    """SGLang's time leaves out the write to the KV cache, while our op's time includes it."""
    return sglang_ops.prepare_decode(layer, **arguments) if _is_plain(layer) else None


def _extend(
    layer: PagedAttention, k: Tensor, v: Tensor, cache: Cache | None = None, mask: Any = None, **arguments: Any
) -> Call | None:
    if mask or not _is_plain(layer):
        return None
    return sglang_ops.prepare_prefill(layer, k=k.contiguous(), v=v.contiguous(), cache=cache, **arguments)


def _flash(
    layer: PagedAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scale: float,
    cache: Cache | None = None,
    mask: Any = None,
    **_: Any,
) -> Call | None:
    """Supports only requests with equal cached and equal new lengths. Gathering the cached KV is not timed."""
    requests = len(batch.cached)
    if mask or not _is_plain(layer) or len(set(batch.counts)) > 1 or len(set(batch.cached.tolist())) > 1:
        return None
    q, k, v = (x.unflatten(0, (requests, -1)) for x in (q, k, v))
    if cache:
        slots = batch.table[batch.firsts[:, None] + torch.arange(int(batch.cached[0]), device=q.device)].long()
        k, v = torch.cat([cache.keys[slots], k], dim=1), torch.cat([cache.values[slots], v], dim=1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    if queries not in (1, keys) and q.device.type != "cuda":  # only CUDA's flash has a lower-right causal mask
        return None
    causality = {"is_causal": queries > 1} if queries in (1, keys) else {"attn_mask": causal_lower_right(queries, keys)}

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True, **causality)

    return call


def peers() -> Iterator[Peer]:
    for phase in "decode", "verify", "prefill", "prompt":
        op = f"paged_attention.{phase}"
        yield Peer(op, "triton", _decode if phase == "decode" else _extend)
        yield Peer(op, "torch flash, unpaged", _flash)

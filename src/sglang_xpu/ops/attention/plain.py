"""Attention in torch. q is [batch, queries, heads, head_size]; k and v are [batch, keys, kv_heads, head_size].

A causal mask is aligned to the last query and the last key. A query that sees no key gets zeros, and a log-sum-exp of
minus infinity.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

SCORES_AT_ONCE = 1 << 25


def reference_chunk(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * scale
    if causal:
        queries, keys = scores.shape[2:]
        scores += torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(0.0), v)
    return out.to(q.dtype), scores.logsumexp(-1).float()


def reference_dense(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    return reference_chunk(q, k, v, scale, causal)[0]


def reference_packed(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Sequence[int] | None, scale: float, causal: bool
) -> Tensor:
    return _each_sequence(reference_dense, q, k, v, bounds.tolist(), scale, causal)


def chunk(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """SDPA does not return the log-sum-exp, so this forms the scores itself, for a few queries at a time."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, queries), dtype=torch.float32)
    k, v = (x.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format) for x in (k, v))
    step = max(SCORES_AT_ONCE // max(batch * heads * keys, 1), 1)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = torch.einsum("bqhgd,bhkd->bhgqk", q[:, rows].float().unflatten(2, (kv_heads, -1)), k).mul_(scale)
        if causal:
            last_seen = torch.arange(queries, device=q.device)[rows, None] + keys - queries
            scores.masked_fill_(torch.arange(keys, device=q.device) > last_seen, -torch.inf)
        total = scores.logsumexp(-1)
        weights = scores.sub_(total.clamp(min=torch.finfo().min)[..., None]).exp_()
        out[:, rows] = torch.einsum("bhgqk,bhkd->bqhgd", weights, v).flatten(2, 3)
        lse[:, :, rows] = total.flatten(1, 2)
    return out, lse


def dense(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    if causal and q.shape[1] != k.shape[1]:  # SDPA would align its mask to the first key
        return chunk(q, k, v, scale, causal)[0]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped).transpose(1, 2)


def packed(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, host_bounds: Sequence[int] | None, scale: float, causal: bool
) -> Tensor:
    """Without `host_bounds` it has to wait for the device, as SGLang's own SDPA back end does."""
    return _each_sequence(dense, q, k, v, host_bounds or bounds.tolist(), scale, causal)


def _each_sequence(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[int], scale: float, causal: bool
) -> Tensor:
    out = q.new_empty(q.shape)
    for start, stop in itertools.pairwise(bounds):
        if stop > start:
            out[start:stop] = attend(*(x[None, start:stop] for x in (q, k, v)), scale, causal)[0]
    out[bounds[-1] :] = 0
    return out

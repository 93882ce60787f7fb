"""Attention over the KV cache in torch. `reference` says what each op does.

The CPU does not know the requests' lengths, so each costs as much as `Batch.longest` or the layer's window allows.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.paged_attention.layout import Batch, Cache, Mask
from sglang_xpu.ops.paged_attention.spec import PagedAttention

ELEMENTS_AT_ONCE = 1 << 24  # of the scores, and of the gathered keys
QUERIES_AT_ONCE = 512

# Keys and values [requests, keys, kv_heads, size], then their indices in their requests and whether each is real.
Block = tuple[Tensor, Tensor, Tensor, Tensor]


def _bits(x: Tensor) -> Tensor:
    """Indexing is not implemented for 8-bit floats on every device."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def store(layer: PagedAttention, k: Tensor, v: Tensor, cache: Cache, slots: Tensor) -> None:
    slots = slots if cache.mapping is None else cache.mapping[slots]
    parts = [(k, cache.keys, cache.k_scale), (v, cache.values, cache.v_scale)]
    for rows, pool, scale in parts[:1] if layer.cache == "latent" else parts:
        if pool.itemsize == 1:
            largest = torch.finfo(pool.dtype).max
            rows = (rows.float() * (1 / scale)).clamp(-largest, largest)
        _bits(pool)[slots] = _bits(rows.to(pool.dtype))


def _cached_blocks(layer: PagedAttention, cache: Cache, batch: Batch, new: int, step: int) -> Iterator[Block]:
    """The cached keys that a request's first new token can see, and then `new` more."""
    most = min(batch.longest, layer.reach or batch.longest)
    begin, end = (batch.cached - most).clamp(min=0)[:, None], batch.cached[:, None] + new
    for start in range(0, most + new, step):
        index = begin + torch.arange(start, min(start + step, most + new), device=begin.device)
        real = index < end
        slots = batch.table[(batch.firsts[:, None] + index).where(real, 0)].long().where(real, 0)
        slots = slots if cache.mapping is None else cache.mapping[slots]
        keys, values = (_bits(pool)[slots].view(pool.dtype).float() for pool in (cache.keys, cache.values))
        yield keys * cache.k_scale, values * cache.v_scale, index, real


def _new_blocks(k: Tensor, v: Tensor, cached: Tensor, step: int) -> Iterator[Block]:
    for start in range(0, k.shape[1], step):
        keys, values = k[:, start : start + step].float(), v[:, start : start + step].float()
        index = cached[:, None] + start + torch.arange(keys.shape[1], device=k.device)
        yield keys, values, index, index >= 0


def _visible(layer: PagedAttention, rows: Tensor, count: int, index: Tensor, batch: Batch, mask: Mask | None) -> Tensor:
    """[requests, queries, keys], for these rows of each request's `count` new tokens."""
    cached = batch.cached[:, None, None]
    query_at, key_at = cached + rows[:, None], index[:, None, :]
    visible = (key_at <= query_at) | (not layer.causal)
    if mask is not None:
        column = torch.minimum(key_at, cached + count - 1)
        place = mask.starts[:, None, None] + rows[:, None] * (cached + count) + column
        visible = (key_at < cached) | (mask.allowed[place] != 0)
        if mask.positions is not None:
            positions = mask.positions.view(-1, 1, count)
            query_at = positions[:, 0, rows, None]
            key_at = key_at.where(key_at < cached, positions.gather(2, (column - cached).clamp(min=0)))
    if layer.window:
        visible &= (query_at - key_at if layer.causal else (query_at - key_at).abs()) < layer.window
    if layer.chunk:
        visible &= key_at >= query_at // layer.chunk * layer.chunk
    return visible


def _alike(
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
    """For requests that have equally many new tokens. The softmax is kept as a running maximum and sum."""
    requests, outputs = len(batch.cached), []
    q = q.reshape(requests, -1, layer.kv_heads, layer.heads // layer.kv_heads, layer.head_size)
    count = q.shape[1]
    per_key = requests * max(layer.heads * min(count, QUERIES_AT_ONCE), layer.kv_heads * layer.head_size)
    step = max(ELEMENTS_AT_ONCE // per_key, 16)

    def blocks() -> Iterator[Block]:
        if cache is not None:
            yield from _cached_blocks(layer, cache, batch, count if k is None else 0, step)
        if k is not None and v is not None:
            yield from _new_blocks(k.unflatten(0, (requests, -1)), v.unflatten(0, (requests, -1)), batch.cached, step)

    for start in range(0, count, QUERIES_AT_ONCE):
        queries = q[:, start : start + QUERIES_AT_ONCE].float() * scale
        rows = start + torch.arange(queries.shape[1], device=q.device)
        top = queries.new_full((*queries.shape[:-1], 1), -1e30)
        total, mixed = torch.zeros_like(top), queries.new_zeros((*queries.shape[:-1], layer.value_size))
        if sinks is not None:
            top, total = sinks.float().view(layer.kv_heads, -1, 1).expand_as(top), total + 1
        for keys, values, index, real in blocks():
            visible = _visible(layer, rows, count, index, batch, mask) & real[:, None]
            scores = torch.einsum("rqhgd,rkhd->rqhgk", queries, keys)
            if layer.cap:
                scores = layer.cap * torch.tanh(scores / layer.cap)
            scores = scores.where(visible[:, :, None, None], -torch.inf)
            values = values.where(visible.any(1)[..., None, None], 0.0)  # a slot that nobody sees may hold NaN
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, fade, top = (scores - new_top).exp(), (top - new_top).exp(), new_top
            total = total * fade + weights.sum(-1, keepdim=True)
            mixed = mixed * fade + torch.einsum("rqhgk,rkhd->rqhgd", weights, values)
        outputs.append((mixed / total).to(q.dtype))
    return torch.cat(outputs, dim=1).view(requests * count, -1)


def _requests(batch: Batch) -> Iterator[tuple[slice, slice, Batch]]:
    """Each request that has new tokens: its place in the batch, its rows, and a batch of it alone."""
    row = 0
    for request, count in enumerate(batch.counts):
        if count:
            one = slice(request, request + 1)
            yield one, slice(row, row + count), batch._replace(firsts=batch.firsts[one], cached=batch.cached[one])
        row += count


def prompt(
    layer: PagedAttention, q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, sinks: Tensor | None
) -> Tensor:
    """torch's SDPA serves, unless the layer has a cap or sinks, or the prompt is longer than its window."""
    out = q.new_empty((len(q), layer.heads, layer.value_size))
    q = q.reshape(len(q), layer.heads, layer.head_size)
    for _, rows, alone in _requests(batch):
        if layer.cap or sinks is not None or 0 < layer.reach < rows.stop - rows.start:
            out[rows] = _alike(layer, q[rows], k[rows], v[rows], None, alone, scale, sinks, None).view_as(out[rows])
        else:
            by_head = (x[None, rows].transpose(1, 2) for x in (q, k, v))
            options = {"is_causal": layer.causal, "scale": scale, "enable_gqa": layer.heads != layer.kv_heads}
            out[rows] = F.scaled_dot_product_attention(*by_head, **options)[0].transpose(0, 1)  # type: ignore[arg-type]
    return out.flatten(1)


def extend(
    layer: PagedAttention,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache,
    batch: Batch,
    scale: float,
    sinks: Tensor | None,
    mask: Mask | None,
) -> Tensor:
    if len(q) == len(batch.counts) * min(batch.counts):
        return _alike(layer, q, k, v, cache, batch, scale, sinks, mask)
    out = q.new_empty((len(q), layer.heads * layer.value_size))
    for one, rows, alone in _requests(batch):
        keys, values = (None, None) if k is None or v is None else (k[rows], v[rows])
        part = mask and Mask(mask.allowed, mask.starts[one], None if mask.positions is None else mask.positions[rows])
        out[rows] = _alike(layer, q[rows], keys, values, cache, alone, scale, sinks, part)
    return out


def decode(
    layer: PagedAttention,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache,
    batch: Batch,
    scale: float,
    sinks: Tensor | None,
    slots: Tensor,
) -> Tensor:
    if k is not None and v is not None:
        store(layer, k, v, cache, slots)
    return _alike(layer, q, k, v, cache, batch, scale, sinks, None)

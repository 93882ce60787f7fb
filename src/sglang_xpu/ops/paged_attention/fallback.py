"""Attention over the KV cache in torch. `reference` says what each op does.

The CPU does not know the requests' lengths, so each request costs as much as `Batch.longest`, or as the layer's window
if that is shorter.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_xpu.ops.paged_attention.layout import Batch, Cache, Mask
from sglang_xpu.ops.paged_attention.spec import PagedAttention

ELEMENTS_AT_ONCE = 1 << 24  # limits the scores, and the gathered keys
QUERIES_AT_ONCE = 512

# Keys and values [requests, keys, kv_heads, size], each key's index in its request, and a mask of the valid keys.
Block = tuple[Tensor, Tensor, Tensor, Tensor]


def as_bits(x: Tensor) -> Tensor:
    """Views an 8-bit float tensor as uint8, because some devices cannot index 8-bit floats."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def store(layer: PagedAttention, k: Tensor, v: Tensor, cache: Cache, slots: Tensor) -> None:
    slots = slots if cache.mapping is None else cache.mapping[slots]
    parts = [(k, cache.keys, cache.k_scale), (v, cache.values, cache.v_scale)]
    for rows, pool, scale in parts[:1] if layer.cache == "latent" else parts:
        if pool.itemsize == 1:
            largest = torch.finfo(pool.dtype).max
            rows = (rows.float() * (1 / scale)).clamp(-largest, largest)
        as_bits(pool)[slots] = as_bits(rows.to(pool.dtype))


def _cached_blocks(layer: PagedAttention, cache: Cache, batch: Batch, new: int, step: int) -> Iterator[Block]:
    """Yields, `step` at a time, the cached keys that may be visible, then those of `new` tokens already stored."""
    most = min(batch.longest, layer.reach or batch.longest)
    begin, end = (batch.cached - most).clamp(min=0)[:, None], batch.cached[:, None] + new
    for start in range(0, most + new, step):
        index = begin + torch.arange(start, min(start + step, most + new), device=begin.device)
        real = index < end
        slots = batch.table[(batch.firsts[:, None] + index).where(real, 0)].long().where(real, 0)
        slots = slots if cache.mapping is None else cache.mapping[slots]
        keys, values = (as_bits(pool)[slots].view(pool.dtype).float() for pool in (cache.keys, cache.values))
        yield keys * cache.k_scale, values * cache.v_scale, index, real


def _new_blocks(k: Tensor, v: Tensor, cached: Tensor, step: int) -> Iterator[Block]:
    for start in range(0, k.shape[1], step):
        keys, values = k[:, start : start + step].float(), v[:, start : start + step].float()
        index = cached[:, None] + start + torch.arange(keys.shape[1], device=k.device)
        yield keys, values, index, index >= 0


def visible_keys(
    layer: PagedAttention, rows: Tensor, count: int, index: Tensor, batch: Batch, mask: Mask | None
) -> Tensor:
    """Returns the mask [requests, queries, keys] for these `rows` of `count` new tokens, and the keys at `index`."""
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


def _attend_uniform(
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
    """Computes attention, with an online softmax, for requests that have equally many new tokens."""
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
        row_max = queries.new_full((*queries.shape[:-1], 1), -1e30)
        row_sum, acc = torch.zeros_like(row_max), queries.new_zeros((*queries.shape[:-1], layer.value_size))
        if sinks is not None:
            row_max, row_sum = sinks.float().view(layer.kv_heads, -1, 1).expand_as(row_max), row_sum + 1
        for keys, values, index, real in blocks():
            visible = visible_keys(layer, rows, count, index, batch, mask) & real[:, None]
            scores = torch.einsum("rqhgd,rkhd->rqhgk", queries, keys)
            if layer.cap:
                scores = layer.cap * torch.tanh(scores / layer.cap)
            scores = scores.where(visible[:, :, None, None], -torch.inf)
            values = values.where(visible.any(1)[..., None, None], 0.0)  # a slot that no query sees may hold NaN
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            weights, rescale, row_max = (scores - new_max).exp(), (row_max - new_max).exp(), new_max
            row_sum = row_sum * rescale + weights.sum(-1, keepdim=True)
            acc = acc * rescale + torch.einsum("rqhgk,rkhd->rqhgd", weights, values)
        outputs.append((acc / row_sum).to(q.dtype))
    return torch.cat(outputs, dim=1).view(requests * count, -1)


def each_request(
    k: Tensor | None, v: Tensor | None, batch: Batch, mask: Mask | None
) -> Iterator[tuple[slice, Tensor | None, Tensor | None, Batch, Mask | None]]:
    """Yields each request that has new tokens: its rows of q, and its own part of each argument."""
    row = 0
    for request, count in enumerate(batch.counts):
        one, rows = slice(request, request + 1), slice(row, row + count)
        row += count
        if count:
            keys, values = (None, None) if k is None or v is None else (k[rows], v[rows])
            alone = batch._replace(firsts=batch.firsts[one], cached=batch.cached[one])
            own_mask = mask and Mask(
                mask.allowed, mask.starts[one], None if mask.positions is None else mask.positions[rows]
            )
            yield rows, keys, values, alone, own_mask


def prompt(
    layer: PagedAttention, q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, sinks: Tensor | None
) -> Tensor:
    """Uses torch's SDPA, unless the layer has a soft cap or sinks, or the prompt is longer than its window."""
    out = q.new_empty((len(q), layer.heads, layer.value_size))
    q = q.reshape(len(q), layer.heads, layer.head_size)
    for rows, keys, values, alone, _ in each_request(k, v, batch, None):
        if layer.cap or sinks is not None or 0 < layer.reach < rows.stop - rows.start:
            out[rows] = _attend_uniform(layer, q[rows], keys, values, None, alone, scale, sinks, None).view_as(
                out[rows]
            )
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
    cache: Cache | None,
    batch: Batch,
    scale: float,
    sinks: Tensor | None,
    mask: Mask | None,
) -> Tensor:
    if len(q) == len(batch.counts) * min(batch.counts):  # equal counts, and no padding
        return _attend_uniform(layer, q, k, v, cache, batch, scale, sinks, mask)
    out = q.new_empty((len(q), layer.heads * layer.value_size))
    for rows, keys, values, alone, own_mask in each_request(k, v, batch, mask):
        out[rows] = _attend_uniform(layer, q[rows], keys, values, cache, alone, scale, sinks, own_mask)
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
    return _attend_uniform(layer, q, k, v, cache, batch, scale, sinks, None)

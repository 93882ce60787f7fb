"""Splits a batch's keys among programs, and launches the kernels. `reference` says what each op does."""

import torch
from torch import Tensor

from sglang_xpu.ops.kv_cache import kernels as kv_cache
from sglang_xpu.ops.paged_attention.kernels import plans, sdpa
from sglang_xpu.ops.paged_attention.kernels.attend import TRAILER
from sglang_xpu.ops.paged_attention.layout import Batch, Cache, Mask
from sglang_xpu.ops.paged_attention.spec import PagedAttention

UNSPLIT = 512  # up to this many keys, the merge's launch costs the CPU more than splitting saves the device
SPARE_SPLITS = 8  # extra splits for a long request, in a batch that would fill the device without any
INVARIANT_SPLITS = 16

_TRAILER = TRAILER.value
_THREE_NONES: tuple[Tensor | None, ...] = None, None, None
_NO_CACHE = None, None, None, 1.0, 1.0  # the fields of `Cache`


def _with_stride(x: Tensor, size: int, width: int, alignment: int) -> tuple[Tensor, int]:
    """Returns x and its token stride. A token has `width` elements, in heads of `size`.

    x is copied unless its heads are adjacent and its tokens start on `alignment` bytes. Triton specialises on whether
    16 divides the stride, so that must follow from `width` too, or a second stride could cause a compilation.
    """
    strides = x.stride()
    heads_apart = len(strides) == 3 and strides[1] != size and x.shape[1] > 1
    aligned = (x.data_ptr() | strides[0] * x.itemsize) % alignment == 0 and (strides[0] % 16 == 0) == (width % 16 == 0)
    if heads_apart or strides[-1] != 1 or not aligned:
        return x.clone(memory_format=torch.contiguous_format), width
    return x, strides[0]


def _splits(
    layer: PagedAttention, plan: plans.Plan, programs: int, longest: int, few_queries: bool
) -> tuple[int, int, int]:
    """Returns how many splits to launch, how many a request of usual length uses, and the fewest keys in a split."""
    if layer.invariant:  # a request's splits follow from its own length alone; the // 2 leaves room for new tokens
        return (INVARIANT_SPLITS if few_queries and longest > UNSPLIT // 2 else 1), INVARIANT_SPLITS, UNSPLIT
    longest = min(longest, layer.reach or longest)
    if longest <= UNSPLIT:
        return 1, 1, UNSPLIT
    wanted = max(plan.full // programs, 1)
    # In a decode or verify step, one long request may outlast the rest. It gets at most one split for each 2048 keys.
    spare = min(SPARE_SPLITS * plan.full // programs, SPARE_SPLITS, longest // 2048) if few_queries else 1
    return min(max(wanted, spare), plan.most_splits, -(-longest // plan.shortest)), wanted, plan.shortest


def _attend(
    layer: PagedAttention,
    usual_queries: int,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache | None,
    batch: Batch,
    scale: float,
    sinks: Tensor | None,
    slots: Tensor | None = None,
    mask: Mask | None = None,
) -> Tensor:
    """Launches attention. `usual_queries` is a request's number of new tokens, or 0 for a prefill.

    This runs for every layer of every eager step, so it makes as few Python calls as it can.
    """
    table, firsts, cached, longest, starts, counts, scattered = batch
    page_size = 0 if cache is None else 1 if scattered else layer.page_size
    plan = plans.attention(layer, usual_queries, page_size)
    heads, head_size, value_size = layer.heads, layer.head_size, layer.value_size
    tokens, k_stride, v_stride = q.shape[0], 0, 0
    q, q_stride = _with_stride(q, head_size, heads * head_size, plan.alignment)
    if k is not None and v is not None:
        k, k_stride = _with_stride(k, head_size, layer.kv_heads * head_size, plan.alignment)
        v, v_stride = _with_stride(v, value_size, layer.kv_heads * value_size, plan.alignment)
    requests, most_new = (tokens, 1) if starts is None else (len(counts), max(counts))
    programs_per_request = -(-most_new // plan.tokens) * plan.across
    out = q.new_empty((tokens, heads * value_size))
    if not tokens:
        return out
    splits, wanted, shortest, partial, page_table = 1, 1, 1, None, _THREE_NONES
    if cache is not None:
        if starts is not None:
            tokens = sum(counts)  # q may end in padding
        splits, wanted, shortest = _splits(layer, plan, programs_per_request * requests, longest, usual_queries > 0)
        size = tokens * heads * splits * (value_size + _TRAILER) if splits > 1 else 1
        partial, page_table = q.new_empty(size, dtype=torch.float32), (table, firsts, cached)
    if plan.packed:
        q = q[:tokens].reshape(tokens, layer.kv_heads, -1).transpose(0, 1).contiguous()
        q_stride = q.shape[2]
    keys, values, mapping, k_scale, v_scale = cache or _NO_CACHE
    plan.attend(
        (programs_per_request, requests, splits),
        *(q, k, v, out, partial, keys, values, mapping, *page_table, starts, sinks, slots, *(mask or _THREE_NONES)),
        *(q_stride, k_stride, v_stride, tokens, wanted, shortest, layer.window or layer.chunk),
        *(scale, k_scale, v_scale, 1 / k_scale, 1 / v_scale),
    )
    if splits > 1:
        plan.merge((tokens * heads, plan.merge_across), partial, out, splits)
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
    return _attend(layer, 1, q, k, v, cache, batch, scale, sinks, None if k is None else slots)


def verify(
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
    return _attend(layer, max(layer.drafts, 1), q, k, v, cache, batch, scale, sinks, mask=mask)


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
    if sdpa.serves(layer) and sdpa.is_long(layer, batch):
        return sdpa.prefill(layer, q, k, v, cache, batch, scale, sinks, mask)
    return _attend(layer, 0, q, k, v, cache, batch, scale, sinks, mask=mask)


def prompt(
    layer: PagedAttention, q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, sinks: Tensor | None
) -> Tensor:
    return prefill(layer, q, k, v, None, batch, scale, sinks, None)


def store(layer: PagedAttention, k: Tensor, v: Tensor, cache: Cache, slots: Tensor) -> None:
    values = None if layer.cache == "latent" else cache.values
    kv_cache.store(k.flatten(1), v.flatten(1), cache.keys, values, slots, cache.mapping, cache.k_scale, cache.v_scale)

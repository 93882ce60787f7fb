"""The counting sort behind both aligns, in Triton.

A pair is one of a token's routes, numbered token * top_k + choice. Each adapter slot has a row of the output, where its
pairs lie in rising order, grouped by bucket, each group padded to whole blocks. With adapters a bucket is an expert,
and pairs that have no expert or no adapter are left out. Without, there is one slot, and a leading bucket for the pairs
that have no expert. Every cell is written once, so the order never depends on timing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.launch import Binding, kernel
from sglang_xpu.ops.tiles import Tiles, cdiv

TILES = Tiles(
    "moe.align",
    {"BUCKETS": 16, "PAIRS": 64, "num_warps": 16},
    space={"BUCKETS": (16, 32), "PAIRS": (64, 128), "num_warps": (8, 16)},
    dg2={"PAIRS": 32, "warp_size": 16},
    cuda={"BUCKETS": 32, "PAIRS": 128, "num_warps": 8},
)
ONE_LAUNCH = 512  # up to this many pairs and buckets, it is cheaper for every program to count them all for itself
ENOUGH_PROGRAMS = 2048


@triton.jit
def _bucket_of(
    routes: tl.tensor,
    token_slots: tl.tensor,
    pair: tl.tensor,
    end: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    ADAPTED: tl.constexpr,
) -> tl.tensor:
    """-1 for a pair that does not belong in this program's slot."""
    expert = tl.load(routes + pair, pair < end, -1)
    expert = tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)
    if ADAPTED:
        bucket = tl.where(tl.load(token_slots + pair // TOP_K, pair < end, -1) == tl.program_id(2), expert, -1)
    else:
        bucket = tl.where(pair < end, expert + 1, -1)
    return bucket


@triton.jit
def _tally(
    routes: tl.tensor,
    token_slots: tl.tensor,
    bucket: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    ADAPTED: tl.constexpr,
    BUCKETS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    hits = tl.zeros((BUCKETS, PAIRS), tl.int32)
    for first in range(start, end, PAIRS):
        found = _bucket_of(routes, token_slots, first + tl.arange(0, PAIRS), end, experts, TOP_K, ADAPTED)
        hits += (bucket[:, None] == found[None, :]).to(tl.int32)
    return tl.sum(hits, 1)


@triton.jit
def _look_up(
    counts: tl.tensor, bucket: tl.tensor, spans: tl.tensor, width: tl.tensor, SPANS: tl.constexpr
) -> tl.tensor:
    """How many pairs of this program's slot each bucket has in the first `spans` spans."""
    span = tl.arange(0, SPANS)[:, None]
    at = counts + (tl.program_id(2) * tl.num_programs(1) + span) * width + bucket[None, :]
    return tl.sum(tl.load(at, (span < spans) & (bucket[None, :] < width), 0), 0)


@kernel
def count_pairs(
    routes: tl.tensor,
    token_slots: tl.tensor,
    counts: tl.tensor,
    pairs: tl.int32,
    span_length: tl.int32,
    experts: tl.int32,
    TOP_K: tl.constexpr,
    ADAPTED: tl.constexpr,
    BUCKETS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """counts[slot, span, bucket] = the pairs of that span of the routes that fall in that slot and bucket.

    A program owns BUCKETS buckets of one span and one slot.
    """
    bucket, width = tl.program_id(0) * BUCKETS + tl.arange(0, BUCKETS), experts + (0 if ADAPTED else 1)
    start = tl.program_id(1) * span_length
    end = tl.minimum(start + span_length, pairs)
    count = _tally(routes, token_slots, bucket, start, end, experts, TOP_K, ADAPTED, BUCKETS, PAIRS)
    tl.store(
        counts + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * width + bucket, count, bucket < width
    )


@kernel
def place_pairs(
    routes: tl.tensor,
    token_slots: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    totals: tl.tensor,
    pairs: tl.int32,
    span_length: tl.int32,
    block: tl.int32,
    capacity: tl.int32,
    experts: tl.int32,
    TOP_K: tl.constexpr,
    ADAPTED: tl.constexpr,
    BUCKETS: tl.constexpr,
    PAIRS: tl.constexpr,
    COUNTED: tl.constexpr,
) -> None:
    """A pair goes to its group's start plus the number of earlier pairs in that group.

    rows is [slots, capacity], owners [slots, blocks], totals [slots]. A program owns the pairs of BUCKETS buckets in
    one span and one slot, and a share of that slot's padding. Unless COUNTED there is one span, and `counts` is unused.
    """
    tile, span, slot, spans = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    rows += slot.to(tl.int64) * capacity
    owners += slot.to(tl.int64) * tl.cdiv(capacity, block)
    bucket, lane = tile * BUCKETS + tl.arange(0, BUCKETS), tl.arange(0, PAIRS)
    width = experts + (0 if ADAPTED else 1)

    before, total = 0, 0
    for first in range(0, width, PAIRS if COUNTED else BUCKETS):
        if COUNTED:
            other = first + lane
            sizes = _look_up(counts, other, spans, width, BUCKETS)
        else:
            other = first + tl.arange(0, BUCKETS)
            sizes = _tally(routes, token_slots, other, 0, pairs, experts, TOP_K, ADAPTED, BUCKETS, PAIRS)
        sizes = (sizes + block - 1) // block * block
        before += tl.sum(tl.where(other < tile * BUCKETS, sizes, 0))
        total += tl.sum(sizes)

    if COUNTED:
        count = _look_up(counts, bucket, spans, width, BUCKETS)
        earlier = _look_up(counts, bucket, span, width, BUCKETS)
        own = _look_up(counts, bucket, span + 1, width, BUCKETS) - earlier
    else:
        count = _tally(routes, token_slots, bucket, 0, pairs, experts, TOP_K, ADAPTED, BUCKETS, PAIRS)
        earlier, own = tl.zeros_like(count), count
    padded = (count + block - 1) // block * block
    begin = before + tl.cumsum(padded, 0) - padded

    if tl.sum(own) > 0:  # a request's tokens are adjacent, so most spans hold nothing for most slots
        cursor = begin + earlier
        end = tl.minimum((span + 1) * span_length, pairs)
        for first in range(span * span_length, end, PAIRS):
            found = _bucket_of(routes, token_slots, first + lane, end, experts, TOP_K, ADAPTED)
            hits = (bucket[:, None] == found[None, :]).to(tl.int32)
            place = tl.sum(hits * (cursor[:, None] + tl.cumsum(hits, 1)), 0) - 1  # -1 for another program's pair
            tl.store(rows + place, first + lane, place >= 0)
            tl.store(owners + place // block, found - (width - experts), (place >= 0) & (place % block == 0))
            cursor += tl.sum(hits, 1)

    for first in range(span * 16, block, spans * 16):
        gap = count[:, None] + first + tl.arange(0, 16)[None, :]
        tl.store(rows + begin[:, None] + gap, pairs, gap < padded[:, None])
    share, shares = span * tl.num_programs(0) + tile, spans * tl.num_programs(0)
    for first in range(total + share * 1024, capacity, shares * 1024):
        cell = first + tl.arange(0, 1024)
        tl.store(rows + cell, pairs, cell < capacity)
    for first in range(total // block + share * PAIRS, tl.cdiv(capacity, block), shares * PAIRS):
        tl.store(owners + first + lane, -1, first + lane < tl.cdiv(capacity, block))
    tl.store(totals + slot, total, share == 0)


@planned
def _plan(top_k: int, adapted: bool) -> tuple[Binding, Binding, Binding]:
    fixed = {"TOP_K": top_k, "ADAPTED": adapted} | TILES.pick()
    alone, counted = (place_pairs.bind(COUNTED=counted, **fixed) for counted in (False, True))
    return alone, count_pairs.bind(**fixed), counted


def group(
    routes: Tensor, token_slots: Tensor | None, experts: int, block: int, rows: Tensor, owners: Tensor, totals: Tensor
) -> None:
    """Fills `rows` with pairs, `owners` with each block's expert or -1, and `totals` with each slot's padded length."""
    alone, count, place = _plan(routes.shape[1], token_slots is not None)
    routes = routes.contiguous()
    inputs = routes, routes if token_slots is None else token_slots.contiguous()
    pairs, slots, capacity, width = routes.numel(), totals.shape[0], rows.shape[-1], experts + (token_slots is None)
    tiles, step = cdiv(width, count.constants["BUCKETS"]), count.constants["PAIRS"]
    if max(pairs, width) <= ONE_LAUNCH:
        alone((tiles, 1, slots), *inputs, totals, rows, owners, totals, pairs, pairs, block, capacity, experts)
        return
    # No more spans than a tile has rows, so that their counts are read in one.
    spans = max(min(cdiv(pairs, step), count.constants["BUCKETS"], ENOUGH_PROGRAMS // (tiles * slots)), 1)
    span_length = cdiv(pairs, spans * step) * step
    counts = torch.empty((slots, spans, width), dtype=torch.int32, device=routes.device)
    count((tiles, spans, slots), *inputs, counts, pairs, span_length, experts)
    place((tiles, spans, slots), *inputs, counts, rows, owners, totals, pairs, span_length, block, capacity, experts)


def align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    group(routes, None, experts, block, rows, owners, total)

"""The two halves of a LoRA update, and the sum of a product's parts, for kernels whose main work is something else.

`low` is a x in float32. Each token has [SPLITS, slices, max_rank], of which it is the sum over the splits, and then a
tail. Where x comes from a norm, the splits leave out the norm's factor. The tail then holds the factor that x was
given, and what each program of the norm adds to the sum whose inverse root is the true one.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.lora.kernels.pool import adapter
from sglang_xpu.ops.lora.kernels.row_kernels import FIELDS

SPLITS = tl.constexpr(8)
TAIL = tl.constexpr(16)


@triton.jit
def of_token(low: tl.tensor, token: tl.tensor, SLICES: tl.constexpr, MAX_RANK: tl.constexpr) -> tl.tensor:
    return low + token * (SPLITS * SLICES * MAX_RANK + TAIL)


@triton.jit
def tail(low: tl.tensor, token: tl.tensor, SLICES: tl.constexpr, MAX_RANK: tl.constexpr) -> tuple:
    """Where the terms of the sum are, and where the factor is."""
    terms = of_token(low, token, SLICES, MAX_RANK) + SPLITS * SLICES * MAX_RANK
    return terms, terms + SPLITS


@triton.jit
def shrink(
    job: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    inputs: tl.tensor,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """For a layer of one slice. A job is RANKS rows of a, over one split of one token."""
    BLOCKS: tl.constexpr = (MAX_RANK + RANKS - 1) // RANKS
    token, split, first = (job // (SPLITS * BLOCKS)).to(tl.int64), job // BLOCKS % SPLITS, job % BLOCKS * RANKS
    slot, rank, _ = adapter(rows + token * FIELDS)
    if first < rank:
        index, total = first + tl.arange(0, RANKS), tl.zeros((RANKS,), tl.float32)
        a_rows, live = a + (slot * MAX_RANK + index)[:, None] * inputs, (index < rank)[:, None]
        for start in range(split * DEPTH, inputs, SPLITS * DEPTH):
            column = start + tl.arange(0, DEPTH)[None, :]
            weights = tl.load(a_rows + column, live & (column < inputs), 0.0).to(tl.float32)
            total += tl.sum(weights * tl.load(x + token * inputs + column, column < inputs, 0.0).to(tl.float32), 1)
        tl.store(of_token(low, token, 1, MAX_RANK) + split * MAX_RANK + index, total, index < rank)


@triton.jit
def load_factors(
    b: tl.tensor,
    low: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    slices: tl.tensor,
    index: tl.tensor,
    rank: tl.tensor,
    SLICES: tl.constexpr,
    MAX_RANK: tl.constexpr,
) -> tuple:
    """What `expand` needs for the ranks `index`. Each row of `column` lies in its one of `slices`.

    Loading is a step of its own, so that a kernel can do its other work while these arrive.
    """
    index, split = index[None, None, :], tl.arange(0, SPLITS)[:, None, None]
    inside = inside[:, :, None] & (index < MAX_RANK) & (rank > 0)
    weights = tl.load(b + column[:, :, None] * MAX_RANK + index, inside, 0.0)
    return weights, tl.load(low + (split * SLICES + slices[None, :, None]) * MAX_RANK + index, index < MAX_RANK, 0.0)


@triton.jit
def expand(weights: tl.tensor, lows: tl.tensor, index: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Past the adapter's rank, either may hold anything."""
    used = index[None, None, :] < rank
    weights, lows = tl.where(used, weights, tl.zeros_like(weights)), tl.where(used, lows, 0.0)
    return tl.sum(weights.to(tl.float32) * tl.sum(lows, 0)[:, None, :], 2)


@triton.jit
def sum_parts(at: tl.tensor, inside: tl.tensor, parts: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """A product whose columns were split, added in order. There are at most PARTS."""
    total = tl.load(at, inside, 0.0).to(tl.float32)
    for PART in tl.static_range(1, PARTS):
        total += tl.load(at + PART * stride, inside & (parts > PART), 0.0)
    return total

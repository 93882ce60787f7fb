"""The LoRA shrink and expand that run inside the fused step's kernels, and the workspace between the two.

`low` is that float32 workspace. For each token it holds [SPLITS, SLICES, max_rank], whose sum over the splits is a @ x,
and then a tail. Where a norm feeds two projections, the second one's slices start at MAX_SLICES.

If x comes from the norm kernel, the splits leave out the RMS factor. The tail then holds each norm program's term of
mean(residual^2) + eps, from which the exact factor follows, and the factor that the norm kernel applied to x.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.ops.fused.layout import RANK_LIMIT, Linear
from sglang_xpu.ops.lora.kernels.pool import MAX_SLICES, load_adapter
from sglang_xpu.ops.lora.kernels.row_kernels import FIELDS
from sglang_xpu.ops.lora.layout import Routing

SPLITS = tl.constexpr(8)
SLICES = tl.constexpr(2 * MAX_SLICES)
TAIL = tl.constexpr(16)  # SPLITS terms and one factor, padded


def max_rank(linear: Linear | None, routing: Routing | None) -> int:
    """Returns the rank of the layer's LoRA pool, or 0 if the layer takes no update in this batch."""
    return 0 if linear is None or linear.b is None or routing is None else linear.b.shape[2]


def workspace(x: Tensor, rank: int, routing: Routing) -> Tensor:
    """Allocates `low` for the tokens of x, and a pool of this rank."""
    if rank > RANK_LIMIT:
        raise ValueError(f"The fused kernels take a rank of {RANK_LIMIT} at most, not {rank}.")
    routing.check(len(x))
    return x.new_empty((len(x), SPLITS.value * SLICES.value * rank + TAIL.value), dtype=torch.float32)


@triton.jit
def token_workspace(low: tl.tensor, token: tl.tensor, MAX_RANK: tl.constexpr) -> tl.tensor:
    """Returns the address of a token's part of `low`."""
    return low + token * (SPLITS * SLICES * MAX_RANK + TAIL)


@triton.jit
def tail(low: tl.tensor, token: tl.tensor, MAX_RANK: tl.constexpr) -> tuple:
    """Returns the addresses, in a token's tail, of the terms of the mean square and of the applied RMS factor."""
    terms = token_workspace(low, token, MAX_RANK) + SPLITS * SLICES * MAX_RANK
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
    """low = a @ x, for a layer of one slice.

    A job is RANKS rows of a, over one split of one token's inputs. The splits take turns at DEPTH columns.
    """
    BLOCKS: tl.constexpr = (MAX_RANK + RANKS - 1) // RANKS
    token, split, first = (job // (SPLITS * BLOCKS)).to(tl.int64), job // BLOCKS % SPLITS, job % BLOCKS * RANKS
    slot, rank, _ = load_adapter(rows + token * FIELDS)
    if first < rank:
        index, total = first + tl.arange(0, RANKS), tl.zeros((RANKS,), tl.float32)
        a_rows, live = a + (slot * MAX_RANK + index)[:, None] * inputs, (index < rank)[:, None]
        for start in range(split * DEPTH, inputs, SPLITS * DEPTH):
            column = start + tl.arange(0, DEPTH)[None, :]
            weights = tl.load(a_rows + column, live & (column < inputs), 0.0).to(tl.float32)
            total += tl.sum(weights * tl.load(x + token * inputs + column, column < inputs, 0.0).to(tl.float32), 1)
        tl.store(token_workspace(low, token, MAX_RANK) + split * (SLICES * MAX_RANK) + index, total, index < rank)


@triton.jit
def load_factors(
    b: tl.tensor,
    low: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    slices: tl.tensor,
    index: tl.tensor,
    rank: tl.tensor,
    MAX_RANK: tl.constexpr,
) -> tuple:
    """Loads the tile of b and the sum of `low` that `expand` needs for the ranks `index`.

    Row i of `column` is in slices[i]. The loads are separate from `expand`, so that a kernel can do other work between
    them. Adding the splits here, and not as one tile, leaves that work more registers.
    """
    index = index[None, None, :]
    inside = inside[:, :, None] & (index < MAX_RANK) & (rank > 0)
    weights = tl.load(b + column[:, :, None] * MAX_RANK + index, inside, 0.0)
    low += slices[:, None, None] * MAX_RANK + index
    lows = tl.load(low, index < MAX_RANK, 0.0)
    for SPLIT in tl.static_range(1, SPLITS):
        lows += tl.load(low + SPLIT * SLICES * MAX_RANK, index < MAX_RANK, 0.0)
    return weights, lows


@triton.jit
def expand(weights: tl.tensor, lows: tl.tensor, index: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Returns b times `lows`. Both tiles may hold anything beyond the adapter's rank."""
    used = index[None, None, :] < rank
    weights, lows = tl.where(used, weights, tl.zeros_like(weights)), tl.where(used, lows, 0.0)
    return tl.sum(weights.to(tl.float32) * lows, 2)

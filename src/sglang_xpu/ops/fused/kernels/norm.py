"""The fused step's norm kernel: the output projection's epilogue, the residual add, the norm, and the next shrinks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2
from sglang_xpu.ops.fused.kernels import lora
from sglang_xpu.ops.fused.kernels.lora import SLICES, SPLITS, expand, load_factors, tail, token_workspace
from sglang_xpu.ops.fused.kernels.matmuls import Product, sum_parts
from sglang_xpu.ops.fused.layout import Linear, Pending, RmsNorm
from sglang_xpu.ops.lora.kernels.pool import MAX_SLICES, load_adapter
from sglang_xpu.ops.lora.kernels.row_kernels import FIELDS
from sglang_xpu.ops.lora.layout import Routing

# ELEMENTS is the size of a norm program's tile of b, and A_ELEMENTS that of a shrink program's tiles of a and b. The
# kernel has `num_warps` without LoRA, `lora_warps` with it, and `shared_warps` if several programs share a row.
TILES = Tiles(
    "fused:norm",
    {"ELEMENTS": 16384, "A_ELEMENTS": 8192, "num_warps": 16, "lora_warps": 16, "shared_warps": 16},
    space={"ELEMENTS": (8192, 16384, 32768, 65536), "A_ELEMENTS": (4096, 8192, 16384, 32768)}
    | dict.fromkeys(("num_warps", "lora_warps"), (8, 16, 32))
    | {"shared_warps": (4, 8, 16, 32)},
    dg2={"A_ELEMENTS": 4096},
    cuda={"ELEMENTS": 65536, "lora_warps": 8, "shared_warps": 4},
)


class Normed(NamedTuple):
    """The norm's output, with what an input projection's epilogue needs to correct it and to add the LoRA update."""

    x: Tensor
    low: Tensor | None = None  # None if no input projection takes an update
    rows: Tensor | None = None  # `Routing.rows`
    max_rank: int = 0
    owners: int = 1  # the programs that shared each row. With several, x has only an approximate RMS factor.
    first_slice: int = 0  # where the projection's slices start in `low`

    def for_second_projection(self) -> "Normed":
        return self._replace(first_slice=MAX_SLICES)


@triton.jit
def _hidden_state(
    product: tl.tensor,
    parts: tl.tensor,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    residual: tl.tensor,
    routed: tl.tensor,
    column: tl.tensor,
    HIDDEN: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """Returns product + its LoRA update + residual + routed for this program's token, at `column` [1, columns]."""
    token, inside = tl.program_id(0), column < HIDDEN
    if b is not None:
        slot, rank, scale = load_adapter(rows + token * FIELDS)
    total = sum_parts(product + token * HIDDEN + column, inside, parts, tl.num_programs(0) * HIDDEN)
    if residual is not None:
        total += tl.load(residual + token * HIDDEN + column, inside, 0.0).to(tl.float32)
    if routed is not None:
        total += tl.load(routed + token * HIDDEN + column, inside, 0.0).to(tl.float32)
    if b is not None:
        b, low = b + slot * (HIDDEN * MAX_RANK), token_workspace(low, token, MAX_RANK)
        for first in range(0, rank if MAX_RANK > RANKS else RANKS, RANKS):
            index = first + tl.arange(0, RANKS)
            weights, lows = load_factors(b, low, column, inside, tl.arange(0, 1), index, rank, MAX_RANK)
            total += scale * expand(weights, lows, index, rank)
    return total


@kernel
def fused_norm(
    product: tl.tensor,
    parts: tl.int32,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    residual: tl.tensor,
    routed: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    out: tl.tensor,
    new_residual: tl.tensor,
    first_a: tl.tensor,
    second_a: tl.tensor,
    first_slices: tl.int32,
    second_slices: tl.int32,
    next_low: tl.tensor,
    HIDDEN: tl.constexpr,
    SHIFT: tl.constexpr,
    MAX_RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    OWNERS: tl.constexpr,
    RANKS: tl.constexpr,
    SPLIT_RANKS: tl.constexpr,
    A_ROWS: tl.constexpr,
) -> None:
    """new_residual = product + b @ low + residual + routed; out = rms_norm(new_residual); next_low = a @ out.

    `b` and `low` belong to the output projection. The two a's and `next_low` belong to the input projections.

    A token's first OWNERS programs share its row. If there are several, each reads only its own share of b, so none can
    compute the true RMS factor. They apply the factor of the row without the update, and the input projection's
    epilogue corrects it. This approximate factor keeps `out` near its usual magnitude, which matters because the matmul
    in between may be external.

    Each of the other programs owns A_ROWS rows of an a over one split of the hidden size. It recomputes that split of
    the new residual, and leaves out the RMS factor, which the expand applies.

    The two kinds of program read b in steps of RANKS and of SPLIT_RANKS ranks. COLUMNS is HIDDEN, padded. `product` and
    `parts` are a `Product`'s, and `first_slices` and `second_slices` count the input projections' slices.
    """
    token, job = tl.program_id(0), tl.program_id(1) - OWNERS
    if job < 0:
        column = tl.program_id(1) * (COLUMNS // OWNERS) + tl.arange(0, COLUMNS // OWNERS)[None, :]
        gain = tl.load(weight + column, column < HIDDEN, 0.0)
        if OWNERS > 1:
            whole = tl.arange(0, COLUMNS)[None, :]
            base = _hidden_state(product, parts, None, low, rows, residual, routed, whole, HIDDEN, MAX_RANK, RANKS)
        y = _hidden_state(product, parts, b, low, rows, residual, routed, column, HIDDEN, MAX_RANK, RANKS)
        tl.store(new_residual + token * HIDDEN + column, y.to(new_residual.dtype.element_ty), column < HIDDEN)
        term = tl.sum(y * y) / HIDDEN + eps / OWNERS  # the owners' terms add up to the mean square plus eps
        factor = tl.rsqrt(tl.sum(base * base) / HIDDEN + eps if OWNERS > 1 else term)
        y *= factor * (gain.to(tl.float32) + SHIFT)
        tl.store(out + token * HIDDEN + column, y.to(out.dtype.element_ty), column < HIDDEN)
        if next_low is not None:
            terms_at, applied_at = tail(next_low, token, MAX_RANK)
            tl.store(terms_at + tl.program_id(1), term)
            tl.store(applied_at, factor, tl.program_id(1) == 0)
    elif next_low is not None:
        slot, rank, _ = load_adapter(rows + token * FIELDS)
        block, split, first_blocks = job // SPLITS, job % SPLITS, (first_slices * MAX_RANK + A_ROWS - 1) // A_ROWS
        a, slices, first_slice = first_a, first_slices, block * 0
        if block >= first_blocks:
            a, slices, first_slice, block = second_a, second_slices, first_slice + SLICES // 2, block - first_blocks
        if block * A_ROWS < slices * rank:
            index = block * A_ROWS + tl.arange(0, A_ROWS)
            span = split * (COLUMNS // SPLITS) + tl.arange(0, COLUMNS // SPLITS)[None, :]
            live = index < slices * rank
            a_rows = a + (slot * slices * MAX_RANK + index)[:, None] * HIDDEN
            weights = tl.load(a_rows + span, live[:, None] & (span < HIDDEN), 0.0)
            x = tl.load(weight + span, span < HIDDEN, 0.0).to(tl.float32) + SHIFT
            x *= _hidden_state(product, parts, b, low, rows, residual, routed, span, HIDDEN, MAX_RANK, SPLIT_RANKS)
            # The reshape hides the layout of x, into which Triton would move the tile of a through shared memory.
            x = x.reshape(COLUMNS // SPLITS)[None, :]
            at = (split * SLICES + first_slice + index // rank) * MAX_RANK + index % rank
            tl.store(token_workspace(next_low, token, MAX_RANK) + at, tl.sum(weights.to(tl.float32) * x, 1), live)


@planned
def _plan(hidden: int, shift: float, max_rank: int, owners: int) -> Binding:
    tiles, columns, ranks = TILES.pick(), max(next_power_of_2(hidden), SPLITS.value), next_power_of_2(max_rank)
    split_rows = max(tiles["A_ELEMENTS"] * SPLITS.value // columns, 1)
    return fused_norm.bind(
        HIDDEN=hidden,
        SHIFT=shift,
        MAX_RANK=max_rank,
        COLUMNS=columns,
        OWNERS=owners,
        RANKS=min(max(tiles["ELEMENTS"] * owners // columns, 1), ranks),
        SPLIT_RANKS=min(split_rows, ranks),
        A_ROWS=min(split_rows, 2 * ranks),
        num_warps=tiles["shared_warps" if owners > 1 else "lora_warps" if max_rank else "num_warps"],
    )


def add_norm(
    product: Product,
    pending: Pending,
    norm: RmsNorm,
    routing: Routing | None,
    first: Linear | None = None,
    second: Linear | None = None,
    exact: bool = False,
) -> tuple[Normed, Tensor]:
    """Returns the norm's output and the new residual, and runs the shrinks of the input projections that follow.

    With `exact`, the output has its true RMS factor, so that other kernels than our epilogues can read it.
    """
    tokens, hidden = len(pending.x), len(norm.weight)
    out, new_residual = pending.x.new_empty((tokens, hidden)), pending.x.new_empty((tokens, hidden))
    out_rank, first_rank = lora.max_rank(pending.out_proj, routing), lora.max_rank(first, routing)
    second_rank = lora.max_rank(second, routing)
    b = pending.out_proj.b if pending.out_proj and out_rank else None
    first_a, first_slices = (first.a, len(first.widths)) if first and first_rank else (None, 0)
    second_a, second_slices = (second.a, len(second.widths)) if second and second_rank else (first_a, 0)

    normed = Normed(out)
    if routing and (in_rank := first_rank or second_rank):
        # The correction of the RMS factor needs layers with no bias, and a dtype in which a row cannot overflow first.
        biased = (first and first.biased) or (second and second.biased)
        shares_rows = out_rank and not (exact or biased) and out.dtype != torch.float16
        normed = Normed(
            out, lora.workspace(out, in_rank, routing), routing.rows, in_rank, SPLITS.value if shares_rows else 1
        )

    rank = out_rank or normed.max_rank
    launch = _plan(hidden, norm.shift, rank, normed.owners)
    a_rows = launch.constants["A_ROWS"]
    shrink_programs = SPLITS.value * (cdiv(first_slices * rank, a_rows) + cdiv(second_slices * rank, a_rows))
    launch(
        (tokens, normed.owners + shrink_programs),
        product.sums, product.parts, b, product.low, routing.rows if routing and rank else None,
        pending.residual, pending.routed, norm.weight, norm.eps, out, new_residual,
        first_a if first_slices else second_a, second_a, first_slices, second_slices, normed.low,
    )  # fmt: skip
    return normed, new_residual

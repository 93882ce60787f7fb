"""Adds the LoRA term of an expert's projection. One launch applies both A and B, and keeps A @ x in registers."""

import torch
import triton.language as tl
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.ops.core import invariance
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, next_power_of_2
from sglang_xpu.ops.expert_lora.kernels.index import align
from sglang_xpu.ops.lora.kernels.pool import float16_divisor

PAIR_TILES = Tiles(
    "expert_lora.add:pairs",
    {"ELEMENTS": 8192, "num_warps": 32},  # A token has few pairs, so each program must read its adapter in few steps.
    space={"ELEMENTS": (1024, 2048, 4096, 8192), "num_warps": (4, 8, 16, 32)},
    dg2={"ELEMENTS": 2048, "num_warps": 16},
    cuda={"ELEMENTS": 32768},
)
BLOCK_TILES = Tiles(
    "expert_lora.add:blocks",
    {"ROWS": 16, "ELEMENTS": 1024, "num_warps": 4, "num_stages": 1},
    space={"ROWS": (16, 32), "ELEMENTS": (1024, 2048), "num_warps": (4, 8)},
    cuda={"ROWS": 32, "ELEMENTS": 2048, "num_stages": 3},
)
SORT_THRESHOLD = 8  # sorting pays from this many pairs for each expert; with fewer, few would share their weights


@kernel
def add_by_pair(
    x: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    ranks: tl.tensor,
    a_experts: tl.int32,
    b_experts: tl.int32,
    routes: tl.tensor,
    token_slots: tl.tensor,
    TOP_K: tl.constexpr,
    PAIRS_PER_X: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    WEIGHTED: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes out[pair, part] += weights[pair] * B[slot, expert, part] @ A[slot, expert, part] @ x[row].

    A pair is a token with one of its experts, and its row is pair // PAIRS_PER_X. A is [slots, a_experts, PARTS,
    MAX_RANK, INPUTS] and B is [slots, b_experts, PARTS, OUTPUTS, MAX_RANK]; RANKS is MAX_RANK padded. A part is one
    output of a merged projection, such as gate or up. A program owns one part of one pair, with no sort or `tl.dot`.
    """
    pair, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, expert = tl.load(token_slots + pair // TOP_K).to(tl.int64), tl.load(routes + pair)
    if (slot >= 0) & (expert >= 0) & (expert < tl.maximum(a_experts, b_experts)):
        rank, lane = tl.arange(0, RANKS), tl.arange(0, COLUMNS)
        live = rank < tl.load(ranks + slot)
        a += ((slot * a_experts + tl.minimum(expert, a_experts - 1)) * PARTS + part) * (MAX_RANK * INPUTS)
        b += ((slot * b_experts + tl.minimum(expert, b_experts - 1)) * PARTS + part) * (OUTPUTS * MAX_RANK)
        sums = tl.zeros((RANKS, COLUMNS), tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            column = first + lane[None, :]
            values = tl.load(x + pair // PAIRS_PER_X * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
            tile = tl.load(a + rank[:, None] * INPUTS + column, live[:, None] & (column < INPUTS), 0.0)
            sums += tile.to(tl.float32) * values
        low_rank = tl.sum(sums, 1)
        if WEIGHTED:
            low_rank *= tl.load(weights + pair).to(tl.float32)
        for first in range(0, OUTPUTS, COLUMNS):
            output = first + lane
            # The adapter's rank is masked after the load, because such a mask would stop it from being vectorised.
            inside = (output[:, None] < OUTPUTS) & (rank[None, :] < MAX_RANK)
            factors = tl.load(b + output[:, None] * MAX_RANK + rank[None, :], inside, 0.0).to(tl.float32)
            term = tl.sum(tl.where(live[None, :], factors, 0.0) * low_rank[None, :], 1)
            at = out + (pair * PARTS + part) * OUTPUTS + output
            tl.store(
                at, (tl.load(at, output < OUTPUTS).to(tl.float32) + term).to(out.dtype.element_ty), output < OUTPUTS
            )


@kernel
def add_by_block(
    x: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    ranks: tl.tensor,
    a_experts: tl.int32,
    b_experts: tl.int32,
    rows: tl.tensor,
    owners: tl.tensor,
    pairs: tl.int32,
    PAIRS_PER_X: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes the same as `add_by_pair` with `tl.dot`, for pairs that `align` has sorted into blocks.

    A program owns one part of ROWS pairs that share their slot and expert.
    """
    slot, part = tl.program_id(1).to(tl.int64), tl.program_id(0) % PARTS
    block = slot * (tl.num_programs(0) // PARTS) + tl.program_id(0) // PARTS
    expert = tl.load(owners + block)
    if expert >= 0:
        pair = tl.load(rows + block * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        rank, lane = tl.arange(0, RANKS)[:, None], tl.arange(0, COLUMNS)[None, :]
        live = rank < tl.load(ranks + slot)
        a += ((slot * a_experts + tl.minimum(expert, a_experts - 1)) * PARTS + part) * (MAX_RANK * INPUTS)
        b += ((slot * b_experts + tl.minimum(expert, b_experts - 1)) * PARTS + part) * (OUTPUTS * MAX_RANK)
        low_rank = tl.zeros((ROWS, RANKS), tl.float32)
        for first in range(0, INPUTS, COLUMNS):
            column = first + lane
            values = tl.load(x + pair // PAIRS_PER_X * INPUTS + column, (pair < pairs) & (column < INPUTS), 0.0)
            tile = tl.load(a + rank * INPUTS + column, live & (column < INPUTS), 0.0)
            low_rank = tl.dot(values, tl.trans(tile.to(values.dtype)), low_rank, input_precision="ieee")
        if WEIGHTED:
            low_rank *= tl.load(weights + pair, pair < pairs, 0.0).to(tl.float32)
        divisor = 1.0
        if b.dtype.element_ty == tl.float16:  # A @ x may overflow float16
            divisor = float16_divisor(tl.abs(low_rank))
        narrow = (low_rank * (1 / divisor)).to(b.dtype.element_ty)
        for first in range(0, OUTPUTS, COLUMNS):
            output = first + lane
            factors = tl.load(b + output * MAX_RANK + rank, (output < OUTPUTS) & (rank < MAX_RANK), 0.0)
            term = tl.dot(narrow, tl.where(live, factors, tl.zeros_like(factors)), input_precision="ieee") * divisor
            at, inside = out + (pair * PARTS + part) * OUTPUTS + output, (pair < pairs) & (output < OUTPUTS)
            tl.store(at, (tl.load(at, inside).to(tl.float32) + term).to(out.dtype.element_ty), inside)


@device.planned
def _plan(a: torch.Size, b: torch.Size, top_k: int, weighted: bool) -> tuple[Binding, Binding | None]:
    max_rank, parts = b[3], a[2] // b[3]
    fixed = {"INPUTS": a[3], "OUTPUTS": b[2] // parts, "PARTS": parts, "MAX_RANK": max_rank, "WEIGHTED": weighted}
    fixed["PAIRS_PER_X"] = 1 if weighted else top_k

    def tiled(table: Tiles, smallest_side: int) -> dict[str, int]:
        tiles, ranks = table.pick(), max(next_power_of_2(max_rank), smallest_side)
        columns = min(tiles.pop("ELEMENTS") // ranks, next_power_of_2(max(a[3], b[2])))
        return fixed | tiles | {"RANKS": ranks, "COLUMNS": max(columns, smallest_side)}

    by_pair = add_by_pair.bind(TOP_K=top_k, **tiled(PAIR_TILES, 1))
    if invariance.wanted() or not device.current().matrix_units:
        return by_pair, None
    return by_pair, add_by_block.bind(**tiled(BLOCK_TILES, 16))


def add(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    routes: Tensor,
    token_slots: Tensor,
    ranks: Tensor,
    weights: Tensor | None,
) -> None:
    """Adds each pair's LoRA term to `out` [tokens, top_k, parts * outputs].

    `a` is [slots, experts, parts * max_rank, inputs] and `b` [slots, experts, parts * outputs, max_rank]; either may
    have a single expert, which all experts then share. `x` has a row for each token or, with the routing `weights`
    (the down projection), for each pair. `ranks` holds each slot's LoRA rank.
    """
    if not (a.is_contiguous() and b.is_contiguous() and out.is_contiguous()):
        raise ValueError("Expert LoRA needs contiguous weights and a contiguous output.")
    by_pair, by_block = _plan(a.shape, b.shape, routes.shape[1], weights is not None)
    pairs, experts, parts = routes.numel(), max(a.shape[1], b.shape[1]), by_pair.constants["PARTS"]
    common = x.contiguous(), a, b, out, x if weights is None else weights.contiguous(), ranks, a.shape[1], b.shape[1]
    if by_block is None or pairs < SORT_THRESHOLD * experts:
        by_pair((pairs, parts), *common, routes.contiguous(), token_slots)
        return
    rows, owners, _ = align(routes, token_slots, experts, len(a), by_block.constants["ROWS"])
    by_block((owners.shape[1] * parts, len(a)), *common, rows, owners, pairs)

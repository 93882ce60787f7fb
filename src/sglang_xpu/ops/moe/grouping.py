"""Launches the counting sort of `sort_kernels`: in one launch for a decode batch, and in two for more."""

import torch
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.launch import Binding
from sglang_xpu.ops.moe.sort_kernels import count_pairs, group_pairs, place_pairs
from sglang_xpu.ops.tiles import Tiles, cdiv

TILES = Tiles(
    "moe.align",
    {"BUCKETS": 16, "PAIRS": 64, "SPANS": 16, "num_warps": 16},
    space={"BUCKETS": (16, 32), "PAIRS": (64, 128), "SPANS": (16, 32), "num_warps": (8, 16)},
    dg2={"PAIRS": 32, "warp_size": 16},
    cuda={"BUCKETS": 32, "PAIRS": 128, "SPANS": 32, "num_warps": 8},
)
ONE_LAUNCH = 256  # up to this many pairs and experts, it is cheaper for every program to count them all for itself
ENOUGH_PROGRAMS = 2048


@planned
def _plan(top_k: int, adapted: bool) -> tuple[Binding, Binding, Binding]:
    fixed = {"TOP_K": top_k, "ADAPTED": adapted} | TILES.pick()
    spans = fixed.pop("SPANS")
    return group_pairs.bind(**fixed), count_pairs.bind(**fixed), place_pairs.bind(SPANS=spans, **fixed)


def group(
    routes: Tensor, token_slots: Tensor | None, experts: int, block: int, rows: Tensor, owners: Tensor, totals: Tensor
) -> None:
    """Fills `rows` with pairs, `owners` with each block's expert or -1, and `totals` with each slot's padded length."""
    whole, count, place = _plan(routes.shape[1], token_slots is not None)
    routes, pairs, slots = routes.contiguous(), routes.numel(), totals.shape[0]
    tensors = routes, routes if token_slots is None else token_slots.contiguous(), rows, owners
    sizes = pairs, block, rows.shape[-1], experts
    buckets, step = place.constants["BUCKETS"], place.constants["PAIRS"]
    tiles = cdiv(experts + (token_slots is None), buckets)
    if max(pairs, experts) <= ONE_LAUNCH:
        whole((tiles, 1, slots), *tensors, totals, *sizes)
        return
    spans = max(min(cdiv(pairs, step), place.constants["SPANS"], ENOUGH_PROGRAMS // (tiles * slots)), 1)
    span_length = cdiv(pairs, spans * step) * step
    counts = torch.empty((slots, spans, tiles * buckets), dtype=torch.int32, device=routes.device)
    count((tiles, spans, slots), *tensors, counts, *sizes, span_length)
    place((tiles, spans, slots), *tensors, counts, totals, *sizes, span_length)


def align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    group(routes, None, experts, block, rows, owners, total)

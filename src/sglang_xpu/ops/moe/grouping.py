"""Launches the counting sort of `sort_kernels`: in one launch for a decode batch, and in two for more."""

import torch
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.launch import Binding
from sglang_xpu.ops.moe.sort_kernels import count_pairs, group_pairs, place_pairs
from sglang_xpu.ops.tiles import Tiles, cdiv

FEW_TILES = Tiles(
    "moe.align:few",
    {"BUCKETS": 16, "PAIRS": 64, "num_warps": 16},
    space={"BUCKETS": (16, 32), "PAIRS": (64, 128), "num_warps": (4, 8, 16)},
    dg2={"PAIRS": 32, "warp_size": 16},
    cuda={"BUCKETS": 32, "num_warps": 4},
)
MANY_TILES = Tiles(
    "moe.align:many",
    {"BUCKETS": 16, "PAIRS": 64, "SPANS": 16, "num_warps": 16},
    space={"BUCKETS": (8, 16), "PAIRS": (64, 128, 256), "SPANS": (16, 32), "num_warps": (4, 8, 16)},
    dg2={"PAIRS": 32, "warp_size": 16},
    cuda={"BUCKETS": 8, "PAIRS": 512, "num_warps": 4},
)
ONE_LAUNCH = 256  # up to this many pairs and experts, it is cheaper for every program to count them all for itself
ENOUGH_PROGRAMS = 2048


@planned
def _plan(top_k: int, adapted: bool) -> tuple[Binding, Binding, Binding]:
    few, many = ({"TOP_K": top_k, "ADAPTED": adapted} | table.pick() for table in (FEW_TILES, MANY_TILES))
    spans = many.pop("SPANS")
    return group_pairs.bind(**few), count_pairs.bind(**many), place_pairs.bind(SPANS=spans, **many)


def group(
    routes: Tensor, token_slots: Tensor | None, experts: int, block: int, rows: Tensor, owners: Tensor, totals: Tensor
) -> None:
    """Fills `rows` with pairs, `owners` with each block's expert or -1, and `totals` with each slot's padded length."""
    whole, count, place = _plan(routes.shape[1], token_slots is not None)
    routes, pairs, slots = routes.contiguous(), routes.numel(), totals.shape[0]
    tensors = routes, routes if token_slots is None else token_slots.contiguous(), rows, owners
    sizes, width = (pairs, block, rows.shape[-1], experts), experts + (token_slots is None)
    if max(pairs, experts) <= ONE_LAUNCH:
        whole((cdiv(width, whole.constants["BUCKETS"]), 1, slots), *tensors, totals, *sizes)
        return
    buckets, step = place.constants["BUCKETS"], place.constants["PAIRS"]
    tiles = cdiv(width, buckets)
    spans = max(min(cdiv(pairs, step), place.constants["SPANS"], ENOUGH_PROGRAMS // (tiles * slots)), 1)
    span_length = cdiv(pairs, spans * step) * step
    counts = torch.empty((slots, spans, tiles * buckets), dtype=torch.int32, device=routes.device)
    count((tiles, spans, slots), *tensors, counts, *sizes, span_length)
    place((tiles, spans, slots), *tensors, counts, totals, *sizes, span_length)


def align(routes: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor) -> None:
    group(routes, None, experts, block, rows, owners, total)

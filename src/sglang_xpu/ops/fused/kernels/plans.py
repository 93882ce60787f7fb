"""The tiles and the cached launch plans of the fused decode step. Its matmuls use the tiles of `quant`."""

from typing import Any, NamedTuple

import torch

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, Kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2
from sglang_xpu.ops.fused.kernels import epilogues, matmuls, update
from sglang_xpu.ops.fused.kernels.norm import fused_norm
from sglang_xpu.ops.fused.layout import TOKEN_LIMIT
from sglang_xpu.ops.quant.kernels import plans as quant
from sglang_xpu.weights.codec import Codec

SPLITS, TAIL = update.SPLITS.value, update.TAIL.value  # of the LoRA shrink. A matmul's splits are called parts.
WARPS = (2, 4, 8, 16)

# ELEMENTS is the size of a norm program's tile of b, and A_ELEMENTS that of a shrink program's tiles of a and b. The
# kernel has `num_warps` without LoRA, `lora_warps` with it, and `shared_warps` if several programs share a row.
NORM = Tiles(
    "fused:norm",
    {"ELEMENTS": 16384, "A_ELEMENTS": 8192, "num_warps": 16, "lora_warps": 16, "shared_warps": 16},
    space={"ELEMENTS": (8192, 16384, 32768, 65536), "A_ELEMENTS": (4096, 8192, 16384, 32768)}
    | dict.fromkeys(("num_warps", "lora_warps"), (8, 16, 32))
    | {"shared_warps": (4, 8, 16, 32)},
    dg2={"A_ELEMENTS": 4096},
    cuda={"ELEMENTS": 65536, "lora_warps": 8, "shared_warps": 4},
)
SHRINK = Tiles(
    "fused:shrink",
    {"RANKS": 4, "DEPTH": 512, "num_warps": 4},
    space={"RANKS": (1, 2, 4, 8), "DEPTH": (512, 1024, 2048), "num_warps": WARPS},
    cuda={"RANKS": 2, "DEPTH": 2048, "num_warps": 8},
)
# The shrink that runs in extra programs of a matmul kernel, and so has that kernel's warps.
INLINE_SHRINK = Tiles(
    "fused:riding",  # its key in users' tuning files
    {"RANKS": 4, "DEPTH": 256},
    space={"RANKS": (2, 4, 8, 16), "DEPTH": (256, 512, 1024, 2048)},
    cuda={"RANKS": 8, "DEPTH": 2048},
)
ROPE, SWIGLU = (
    Tiles(
        name,
        {"ELEMENTS": 2048, "num_warps": 4},
        space={"ELEMENTS": (1024, 2048, 4096, 8192), "num_warps": WARPS},
        cuda={"ELEMENTS": 4096},
    )
    for name in ("fused.qkv", "fused.swiglu")
)

_NO_WEIGHT = {"CODE": None, "GROUP": 0, "UNIT": 1, "SPANS": 1}


class Matmul(NamedTuple):
    launch: Binding
    jobs: int  # the number of shrink programs for each token
    quant_plan: quant.Plan


def _shrink_programs(tiles: dict[str, Any], max_rank: int) -> int:
    return SPLITS * cdiv(max_rank, tiles["RANKS"])


def _max_parts(in_parts: bool) -> int:
    return quant.MOST_SPLITS if in_parts else 1


@planned
def shrink(max_rank: int) -> tuple[Binding, int]:
    """Returns the launch and the number of programs for each token."""
    tiles = SHRINK.pick()
    return matmuls.fused_shrink.bind(MAX_RANK=max_rank, **tiles), _shrink_programs(tiles, max_rank)


@planned
def matmul(form: Codec, columns: int, dtype: torch.dtype, tiled: bool, max_rank: int) -> Matmul:
    plan = quant.tile(form, columns, dtype, TOKEN_LIMIT) if tiled else quant.row(form, columns)
    kernel, tiles = matmuls.fused_tile if tiled else matmuls.fused_row, INLINE_SHRINK.pick()
    launch = kernel.bind(**plan.launch.constants, **plan.launch.options, MAX_RANK=max_rank, **tiles)
    return Matmul(launch, _shrink_programs(tiles, max_rank), plan)


@planned
def norm(width: int, shift: float, in_parts: bool, slices: int, max_rank: int, owners: int) -> tuple[Binding, int]:
    """Returns the launch and the number of programs for each token.

    `in_parts` is whether the input is in split-K parts. `slices` counts the next projection's LoRA slices, if any.
    `owners`, here and below, is the number of norm programs that share a token's row.
    """
    tiles, columns, ranks = NORM.pick(), max(next_power_of_2(width), SPLITS), next_power_of_2(max_rank)
    elements, a_elements = tiles["ELEMENTS"], tiles["A_ELEMENTS"]
    a_rows = min(max(a_elements * SPLITS // columns, 1), next_power_of_2(slices * max_rank))
    launch = fused_norm.bind(
        WIDTH=width,
        SHIFT=shift,
        PARTS=_max_parts(in_parts),
        SLICES=slices,
        MAX_RANK=max_rank,
        COLUMNS=columns,
        OWNERS=owners,
        RANKS=min(max(elements * owners // columns, 1), ranks),
        SPLIT_RANKS=min(max(a_elements * SPLITS // columns, 1), ranks),
        A_ROWS=a_rows,
        num_warps=tiles["shared_warps" if owners > 1 else "lora_warps" if max_rank else "num_warps"],
    )
    return launch, owners + SPLITS * cdiv(slices * max_rank, a_rows)


def _epilogue(
    kernel: Kernel, table: Tiles, weight: tuple[Codec, int] | None, in_parts: bool, max_rank: int, **more: Any
) -> tuple[Binding, int]:
    ranks = next_power_of_2(max_rank)
    if weight:
        plan = quant.row(*weight)
        tiles, units = plan.launch.constants | plan.launch.options, plan.units
        tiles["PAIRS"] = tiles.pop("OUTPUTS") // 2
    else:
        tiles, units = table.pick() | _NO_WEIGHT, 0
        tiles["PAIRS"] = max(tiles.pop("ELEMENTS") // (2 * max(ranks, 8)), 1)  # a pair reads two rows of b
    return kernel.bind(**tiles | more, PARTS=_max_parts(in_parts), MAX_RANK=max_rank, RANKS=ranks), units


@planned
def swiglu(weight: tuple[Codec, int] | None, in_parts: bool, max_rank: int, owners: int) -> tuple[Binding, int]:
    """Returns the launch, and its matmul's `units`: the weight's columns divided by the kernel's UNIT.

    `weight` is the format and the columns of the weight if the kernel includes the matmul, and otherwise None.
    """
    return _epilogue(epilogues.fused_swiglu, SWIGLU, weight, in_parts, max_rank, OWNERS=owners)


@planned
def rope(
    weight: tuple[Codec, int] | None,
    in_parts: bool,
    max_rank: int,
    owners: int,
    head_size: int,
    neox: bool,
    qk_norm: bool,
) -> tuple[Binding, int]:
    launch, units = _epilogue(
        epilogues.fused_rope, ROPE, weight, in_parts, max_rank, OWNERS=owners, SIZE=head_size, NEOX=neox
    )
    if qk_norm or launch.constants["PAIRS"] > next_power_of_2(head_size // 2):
        launch = epilogues.fused_rope.bind(
            **launch.constants | {"PAIRS": next_power_of_2(head_size // 2)}, **launch.options
        )
    return launch, units

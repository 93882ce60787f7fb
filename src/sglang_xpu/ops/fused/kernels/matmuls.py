"""The fused step's matmul launches. Extra programs run the LoRA shrink, and the next kernel sums any split-K parts."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv
from sglang_xpu.ops.fused.kernels import lora
from sglang_xpu.ops.fused.kernels.lora import SPLITS, shrink
from sglang_xpu.ops.fused.layout import TOKEN_LIMIT, Linear, Pending
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.ops.quant.kernels import dispatch, plans
from sglang_xpu.ops.quant.kernels.row import row_matmul
from sglang_xpu.ops.quant.kernels.tile import tile_matmul
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment, Weight

MOST_PARTS = tl.constexpr(plans.MOST_SPLITS)

SHRINK = Tiles(
    "fused:shrink",
    {"RANKS": 4, "DEPTH": 512, "num_warps": 4},
    space={"RANKS": (1, 2, 4, 8), "DEPTH": (512, 1024, 2048), "num_warps": (2, 4, 8, 16)},
    cuda={"RANKS": 2, "DEPTH": 2048, "num_warps": 8},
)
# The shrink that runs in extra programs of a matmul kernel, and so has that kernel's warps.
INLINE_SHRINK = Tiles(
    "fused:riding",  # its key in users' tuning files
    {"RANKS": 4, "DEPTH": 256},
    space={"RANKS": (2, 4, 8, 16), "DEPTH": (256, 512, 1024, 2048)},
    cuda={"RANKS": 8, "DEPTH": 2048},
)
# The row kernel's tiles for an unquantised weight, whose few outputs must spread over many programs.
NARROW = Tiles(
    "fused:narrow",
    {"OUTPUTS": 2, "SPANS": 128, "num_warps": 8, "warp_size": 16},
    space={"OUTPUTS": (2, 4), "SPANS": (64, 128, 256), "num_warps": (4, 8, 16)},
    cuda={"SPANS": 1024},
)


class Product(NamedTuple):
    """A matmul's result, before its epilogue."""

    sums: Tensor  # [tokens, outputs], or float32 split-K parts [parts, tokens, outputs]
    parts: int = 1
    low: Tensor | None = None  # the result of the LoRA shrink


@triton.jit
def sum_parts(at: tl.tensor, inside: tl.tensor, parts: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Sums a `Product`'s parts in a fixed order."""
    total = tl.load(at, inside, 0.0).to(tl.float32)
    if at.dtype.element_ty == tl.float32:  # noqa: SIM102 (only this test is decided at compile time)
        if parts > 1:
            for PART in tl.static_range(1, MOST_PARTS):
                total += tl.load(at + PART * stride, inside & (parts > PART), 0.0)
    return total


@kernel
def fused_shrink(
    x: tl.tensor,
    a: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    inputs: tl.tensor,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The LoRA shrink by itself, for a layer whose matmul is external."""
    shrink(tl.program_id(0), x, a, rows, low, inputs, MAX_RANK, RANKS, DEPTH)


@kernel
def fused_row(
    x: tl.tensor,
    a: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    units: tl.int32,
    tokens: tl.int32,
    jobs: tl.int32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out = x @ W.T without matrix units, and low = a @ x.

    The first `jobs` programs run the shrink. Each of the others owns OUTPUTS outputs of one token.
    """
    program, inputs = tl.program_id(0) - jobs, units * UNIT
    if program < 0:
        shrink(tl.program_id(0), x, a, rows, low, inputs, MAX_RANK, RANKS, DEPTH)
    else:
        token, n = (program % tokens).to(tl.int64), program // tokens * OUTPUTS + tl.arange(0, OUTPUTS)
        total = row_matmul(
            x + token * inputs, codes, scales, zeros, order, bias, None, None, n, n < outputs, 1, outputs, units,
            inputs, CODE, GROUP, UNIT, 1, SPANS,
        )  # fmt: skip
        tl.store(out + token * outputs + n, total, n < outputs)


@kernel
def fused_tile(
    x: tl.tensor,
    a: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    units: tl.int32,
    tokens: tl.int32,
    parts: tl.int32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out = x @ W.T on the matrix units, as float32 split-K parts [parts, tokens, outputs], and low = a @ x.

    A matmul program owns OUTPUTS outputs of one part. The shrink's programs come last, so that the matmul's, which are
    few and long, spread evenly over the cores.
    """
    program, inputs, blocks = tl.program_id(0), units * UNIT, (outputs + OUTPUTS - 1) // OUTPUTS
    if program >= parts * blocks:
        if a is not None:
            shrink(program - parts * blocks, x, a, rows, low, inputs, MAX_RANK, RANKS, DEPTH)
    else:
        m, n = tl.arange(0, ROWS), program % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
        part, steps, live, real = program // blocks, (inputs + COLUMNS - 1) // COLUMNS, m < tokens, n < outputs
        total = tile_matmul(
            x, m, live, codes, scales, zeros, order, n, real, part * steps // parts, (part + 1) * steps // parts,
            outputs, units, inputs, CODE, GROUP, UNIT, COLUMNS,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + n, real & (part == 0), 0.0).to(tl.float32)[:, None]
        tl.store(out + (part * tokens + m)[:, None] * outputs + n[None, :], total.T, live[:, None] & real[None, :])


NO_ROW_ARGUMENTS = None, None, None, None, None, 0
NO_ROW_TILES = {"CODE": None, "GROUP": 0, "UNIT": 1, "SPANS": 1}


def row_arguments(segment: Segment) -> tuple[Any, ...]:
    return *plans.arguments(segment), plans.row(segment.codec, segment.columns).units


def row_tiles(codec: Codec, columns: int) -> dict[str, Any]:
    launch = plans.row(codec, columns).launch
    return launch.constants | (NARROW.pick() if codec == PLAIN else launch.options)


def for_row_kernel(x: Tensor, linear: Linear) -> Segment | None:
    """Returns the layer's weight if it is one segment, and the row kernel is the one to multiply x by it."""
    if not isinstance(weight := linear.weight, Weight) or len(weight.segments) > 1:
        return None
    segment = _checked(x, weight.segments[0])
    return segment if segment.codec == PLAIN or len(x) <= plans.limits()[0] else None


def _checked(x: Tensor, segment: Segment) -> Segment:
    if x.shape[1] != segment.columns:
        raise ValueError(f"The weight has {segment.columns} columns, and its input {x.shape[1]}.")
    return segment


def _shrink_programs(tiles: dict[str, Any], max_rank: int) -> int:
    return SPLITS.value * cdiv(max_rank, tiles["RANKS"])


@planned
def _shrink_plan(max_rank: int) -> tuple[Binding, int]:
    """Returns the launch, and its number of programs for each token."""
    tiles = SHRINK.pick()
    return fused_shrink.bind(MAX_RANK=max_rank, **tiles), _shrink_programs(tiles, max_rank)


@planned
def _plan(
    codec: Codec, columns: int, dtype: torch.dtype, tiled: bool, max_rank: int
) -> tuple[Binding, int, plans.Plan]:
    """Returns the launch, its number of shrink programs for each token, and the matmul's plan."""
    plan = plans.tile(codec, columns, dtype, TOKEN_LIMIT) if tiled else plans.row(codec, columns)
    tiles = INLINE_SHRINK.pick()
    launch = (fused_tile if tiled else fused_row).bind(
        **plan.launch.constants, **plan.launch.options, MAX_RANK=max_rank, **tiles
    )
    return launch, _shrink_programs(tiles, max_rank), plan


def _matmul_and_shrink(x: Tensor, segment: Segment, a: Any, rows: Any, low: Any, max_rank: int) -> Product:
    tokens, outputs, tiled = len(x), segment.outputs, len(x) > plans.limits()[0]
    launch, jobs, plan = _plan(segment.codec, segment.columns, x.dtype, tiled, max_rank)
    blocks, jobs = cdiv(outputs, plan.outputs), jobs * tokens
    parts = plan.splits(blocks) if tiled else 1
    out = x.new_empty((parts, tokens, outputs), dtype=torch.float32)
    arguments = x, a, rows, low, out, *plans.arguments(segment), outputs, plan.units, tokens
    launch((jobs + (parts if tiled else tokens) * blocks,), *arguments, parts if tiled else jobs)
    return Product(out, parts, low)


def matmul(x: Tensor, linear: Linear) -> Product:
    """Runs a layer's matmul alone."""
    if not isinstance(weight := linear.weight, Weight):
        return Product(weight(x))
    if len(weight.segments) > 1:
        return Product(torch.cat([dispatch.linear(x, segment) for segment in weight.segments], 1))
    if len(x) <= plans.limits()[0]:
        return Product(dispatch.linear(x, weight.only))
    return _matmul_and_shrink(x, _checked(x, weight.only), None, None, None, 0)


def out_matmul(pending: Pending, routing: Routing | None) -> Product:
    """Runs the matmul of the pending output projection, if there is one, and its LoRA shrink."""
    if (tokens := len(pending.x)) > TOKEN_LIMIT:
        raise ValueError(f"The fused kernels take {TOKEN_LIMIT} tokens at most, not {tokens}.")
    x, linear = pending.x.contiguous(), pending.out_proj
    if linear is None:
        return Product(x)
    if routing is None or not (rank := lora.max_rank(linear, routing)):
        return matmul(x, linear)
    low = lora.workspace(x, rank, routing)
    if isinstance(linear.weight, Weight):
        return _matmul_and_shrink(x, _checked(x, linear.weight.only), linear.a, routing.rows, low, rank)
    if routing.slots or any(
        run.rank for run in routing.runs
    ):  # otherwise no token has an adapter, and none reads `low`
        launch, programs = _shrink_plan(rank)
        launch((tokens * programs,), x, linear.a, routing.rows, low, x.shape[1])
    return Product(linear.weight(x), low=low)

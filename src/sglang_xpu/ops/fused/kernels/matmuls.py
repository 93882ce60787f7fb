"""The fused step's matmul launches. Extra programs run the LoRA shrink, and the next kernel sums any split-K parts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv
from sglang_xpu.ops.fused.kernels import lora
from sglang_xpu.ops.fused.kernels.lora import SPLITS, shrink
from sglang_xpu.ops.fused.layout import TOKEN_LIMIT, Pending
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.ops.matmul.kernels import dispatch, plans
from sglang_xpu.ops.matmul.kernels.linear import linear_row, linear_row_program, linear_tile_program
from sglang_xpu.weights.weight import Segment, Weight

Matmul = Weight | Segment | Callable[[Tensor], Tensor]  # what to multiply by, or an external matmul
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
    jobs: tl.int32,
    matmul_x: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    inputs: tl.int32,
    tokens: tl.int32,
    CODEC: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`linear_row`, whose arguments start at `matmul_x`, after `jobs` programs that compute low = a @ x."""
    program = tl.program_id(0)
    if program < jobs:
        shrink(program, x, a, rows, low, columns, MAX_RANK, RANKS, DEPTH)
    else:
        linear_row_program(
            program - jobs, matmul_x, out, tensors, order, bias, outputs, columns, inputs, tokens, CODEC, OUTPUTS, SPANS
        )


@kernel
def fused_tile(
    x: tl.tensor,
    a: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    jobs: tl.int32,
    matmul_x: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_LOADS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`linear_tile`, whose arguments start at `matmul_x`, and then `jobs` programs that compute low = a @ x.

    The shrink's programs come last, so that the matmul's, which are few and long, spread evenly over the cores.
    """
    program, tiles = tl.program_id(0), tl.num_programs(0) - jobs
    if program < tiles:
        linear_tile_program(
            program, matmul_x, out, partial, tensors, bias, outputs, columns, tokens, splits,
            CODEC, ROWS, OUTPUTS, COLUMNS, BLOCK_LOADS, SCALE_FIRST,
        )  # fmt: skip
    else:
        shrink(program - tiles, x, a, rows, low, columns, MAX_RANK, RANKS, DEPTH)


def suits_row_kernel(x: Tensor) -> bool:
    return len(x) <= plans.limits()[0]


def check_columns(x: Tensor, segment: Segment) -> None:
    """The fused kernels take one width for x and the weight, so they cannot read a weight with padded groups."""
    if x.shape[1] != segment.columns:
        raise ValueError(f"The weight has {segment.columns} columns, and its input {x.shape[1]}.")


def matmul(x: Tensor, weight: Matmul) -> Product:
    """Runs a matmul alone, in the same binaries as an unfused layer."""
    if isinstance(weight, Weight):
        if len(weight.segments) > 1:
            return Product(torch.cat([dispatch.linear(x, segment) for segment in weight.segments], 1))
        weight = weight.only
    if not isinstance(weight, Segment):
        return Product(weight(x))
    if suits_row_kernel(x):
        return Product(dispatch.prepare(x, weight).run())
    sums = dispatch.prepare(x, weight, in_parts=True).run()
    return Product(sums, len(sums))


@planned
def _shrink_plan(max_rank: int) -> tuple[Binding, int]:
    """Returns the launch, and its number of programs for each token."""
    tiles = SHRINK.pick()
    return fused_shrink.bind(MAX_RANK=max_rank, **tiles), SPLITS.value * cdiv(max_rank, tiles["RANKS"])


@planned
def _inline_shrink_plan(matmul: Binding, max_rank: int) -> tuple[Binding, int]:
    """Returns the launch that adds the shrink to a matmul's, and its number of further programs for each token."""
    with_shrink, tiles = fused_row if matmul.kernel is linear_row else fused_tile, INLINE_SHRINK.pick()
    launch = with_shrink.bind(**matmul.constants, **matmul.options, MAX_RANK=max_rank, **tiles)
    return launch, SPLITS.value * cdiv(max_rank, tiles["RANKS"])


def out_matmul(pending: Pending, routing: Routing | None) -> Product:
    """Runs the matmul of the pending output projection, if there is one, and its LoRA shrink."""
    if (tokens := len(pending.x)) > TOKEN_LIMIT:
        raise ValueError(f"The fused kernels take {TOKEN_LIMIT} tokens at most, not {tokens}.")
    x, linear = pending.x.contiguous(), pending.out_proj
    if linear is None:
        return Product(x)
    if routing is None or not (rank := lora.max_rank(linear, routing)):
        return matmul(x, linear.weight)
    low = lora.workspace(x, rank, routing)
    if isinstance(linear.weight, Weight):
        check_columns(x, linear.weight.only)
        call = dispatch.prepare(x, linear.weight.only, in_parts=True)
        launch, jobs = _inline_shrink_plan(call.launch, rank)
        launch((call.programs + tokens * jobs,), x, linear.a, routing.rows, low, tokens * jobs, *call.arguments)
        return Product(call.result, len(call.result), low)
    if routing.slots or any(run.rank for run in routing.runs):  # otherwise no token has an adapter, or reads `low`
        launch, jobs = _shrink_plan(rank)
        launch((tokens * jobs,), x, linear.a, routing.rows, low, x.shape[1])
    return Product(linear.weight(x), low=low)

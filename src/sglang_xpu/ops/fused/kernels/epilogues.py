"""The kernels that finish an input projection: with rope, with SwiGLU, or with nothing more.

Each program owns pairs of the outputs of one token. Given a segment's `tensors`, it computes their matmul itself.
Otherwise it sums the `product` of an earlier launch. It then corrects the norm's RMS factor, and adds the LoRA update.
A launch covers the `count` outputs from `first_output`, so that each segment of a weight can have its own.
`owners` and `first_slice` are `Normed`'s, and RANKS is MAX_RANK padded to a power of two.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.activation.kernels import apply_activation
from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import Binding, Kernel, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2
from sglang_xpu.ops.fused.kernels import matmuls
from sglang_xpu.ops.fused.kernels.lora import SPLITS, expand, load_factors, tail, token_workspace
from sglang_xpu.ops.fused.kernels.matmuls import Matmul, sum_parts
from sglang_xpu.ops.fused.kernels.norm import Normed
from sglang_xpu.ops.fused.layout import Linear, Rope
from sglang_xpu.ops.lora.kernels.pool import MAX_SLICES, load_adapter
from sglang_xpu.ops.lora.kernels.row_kernels import FIELDS
from sglang_xpu.ops.matmul.kernels import plans
from sglang_xpu.ops.matmul.kernels.linear import linear_row
from sglang_xpu.ops.matmul.kernels.row import row_matmul
from sglang_xpu.ops.rope.kernels import pair_columns, rotate
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment, Weight

# These tiles serve a kernel that follows a matmul. One that includes the matmul takes the matmul's tiles.
# ELEMENTS is the size of a program's tile of b.
ROPE, SWIGLU, LINEAR = (
    Tiles(
        name,
        {"ELEMENTS": 2048, "num_warps": 4},
        space={"ELEMENTS": (1024, 2048, 4096, 8192), "num_warps": (2, 4, 8, 16)},
        cuda={"ELEMENTS": 4096},
    )
    for name in ("fused.qkv", "fused.swiglu", "fused:linear")
)
# The row kernel's tiles for an unquantised weight, whose few outputs must spread over many programs.
NARROW = Tiles(
    "fused:narrow",
    {"OUTPUTS": 2, "SPANS": 128, "num_warps": 8, "warp_size": 16},
    space={"OUTPUTS": (2, 4), "SPANS": (64, 128, 256), "num_warps": (4, 8, 16)},
    cuda={"SPANS": 256},
)
GATE_COLUMNS = tl.constexpr(1024)  # a shared expert's gate is read in steps of this many columns


@triton.jit
def _project(
    x: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    first_output: tl.tensor,
    count: tl.tensor,
    product: tl.tensor,
    parts: tl.tensor,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    outputs: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    slices: tl.tensor,
    CODEC: tl.constexpr,
    SPANS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """Returns the projection's finished outputs at `column` [2, PAIRS], for this program's token.

    Row i of `column` is in slice slices[i] of `low`.
    """
    PAIRS: tl.constexpr = column.shape[1]
    token = tl.program_id(0)
    if low is not None:
        terms_at, applied_at = tail(low, token, MAX_RANK)
        owner = tl.arange(0, SPLITS)
        terms, applied = tl.load(terms_at + owner, owner < owners, 0.0), tl.load(applied_at)
    if b is not None:
        slot, rank, scale = load_adapter(rows + token * FIELDS)
        b, index = b + slot * outputs * MAX_RANK, tl.arange(0, RANKS)
        weights, lows = load_factors(
            b, token_workspace(low, token, MAX_RANK), column, inside, slices, index, rank, MAX_RANK
        )
    if product is None:
        n, real = (column - first_output).reshape(2 * PAIRS), inside.reshape(2 * PAIRS)
        total = row_matmul(
            x + token * hidden, tensors, order, bias, None, None, n, real, 1, count, hidden, hidden, CODEC, 1, SPANS
        ).reshape(2, PAIRS)
    else:
        total = sum_parts(product + token * count + (column - first_output), inside, parts, tl.num_programs(0) * count)
    if low is not None:
        exact = tl.rsqrt(tl.sum(terms))
        total *= exact / applied
    if b is not None:
        total += scale * exact * expand(weights, lows, index, rank)
    return total


@kernel
def fused_linear(
    x: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    first_output: tl.tensor,
    count: tl.tensor,
    product: tl.tensor,
    parts: tl.int32,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    owners: tl.int32,
    first_slice: tl.int32,
    out: tl.tensor,
    width0: tl.tensor,
    width1: tl.tensor,
    width2: tl.tensor,
    width3: tl.tensor,
    outputs: tl.tensor,
    CODEC: tl.constexpr,
    SPANS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """out [tokens, outputs] = the projection. The launch's slices have these widths, padded with 0.

    A program owns 2 * PAIRS consecutive outputs of one slice.
    """
    # Skip the slices that end before this program's outputs.
    first, start, width, part = tl.program_id(1) * (2 * PAIRS), first_output, width0, first_slice
    for NEXT in tl.static_range(3):
        beyond, padded = first >= width, (width + 2 * PAIRS - 1) // (2 * PAIRS) * (2 * PAIRS)
        first, start = tl.where(beyond, first - padded, first), tl.where(beyond, start + width, start)
        width, part = tl.where(beyond, width1 if NEXT == 0 else width2 if NEXT == 1 else width3, width), part + beyond
    half = tl.arange(0, 2)
    within = first + half[:, None] * PAIRS + tl.arange(0, PAIRS)[None, :]
    column, inside = start + within, within < width
    total = _project(
        x, tensors, order, bias, hidden, first_output, count, product, parts, b, low, rows, owners, outputs,
        column, inside, part + half * 0, CODEC, SPANS, MAX_RANK, RANKS,
    )  # fmt: skip
    tl.store(out + tl.program_id(0) * outputs + column, cast_reduced(total, out.dtype.element_ty), inside)


@kernel
def fused_swiglu(
    x: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    first_output: tl.tensor,
    count: tl.tensor,
    product: tl.tensor,
    parts: tl.int32,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    owners: tl.int32,
    first_slice: tl.int32,
    out: tl.tensor,
    width: tl.tensor,
    shared_gate: tl.tensor,
    CODEC: tl.constexpr,
    SPANS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """out [tokens, width] = silu(gate) * up, times sigmoid(x @ shared_gate.T) if there is a `shared_gate`.

    A program owns PAIRS pairs of gate and up.
    """
    token, pair, half = tl.program_id(0), tl.program_id(1) * PAIRS + tl.arange(0, PAIRS), tl.arange(0, 2)
    column, inside = half[:, None] * width + pair[None, :], tl.broadcast_to((pair < width)[None, :], (2, PAIRS))
    if shared_gate is not None:
        terms = tl.zeros((GATE_COLUMNS,), tl.float32)
        for start in range(0, hidden, GATE_COLUMNS):
            at = start + tl.arange(0, GATE_COLUMNS)
            values = tl.load(x + token * hidden + at, at < hidden, 0.0).to(tl.float32)
            terms += values * tl.load(shared_gate + at, at < hidden, 0.0).to(tl.float32)
    total = _project(
        x, tensors, order, bias, hidden, first_output, count, product, parts, b, low, rows, owners, 2 * width,
        column, inside, first_slice + half, CODEC, SPANS, MAX_RANK, RANKS,
    )  # fmt: skip
    gate, up = tl.split(total.T)
    result = apply_activation(gate, "silu") * up
    if shared_gate is not None:
        result *= tl.sigmoid(tl.sum(terms))
    tl.store(out + token * width + pair, cast_reduced(result, out.dtype.element_ty), pair < width)


@kernel
def fused_rope(
    x: tl.tensor,
    tensors: tl.tuple,
    order: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    first_output: tl.tensor,
    count: tl.tensor,
    product: tl.tensor,
    parts: tl.int32,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    owners: tl.int32,
    first_slice: tl.int32,
    out: tl.tensor,
    heads: tl.int32,
    kv_heads: tl.int32,
    positions: tl.tensor,
    cache: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.float32,
    shift: tl.float32,
    CODEC: tl.constexpr,
    SPANS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    NEOX: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """out = [rope(q), rope(k), v], with heads of SIZE columns, of which the first ROTARY rotate.

    With `q_weight` and `k_weight`, a QK norm comes first. If GATED, every second one of q's `heads` is an output gate,
    and these move to the end of `out`. A program owns PAIRS pairs of one head, which with a QK norm is the whole head.
    """
    BLOCKS: tl.constexpr = (SIZE // 2 + PAIRS - 1) // PAIRS
    token, outputs = tl.program_id(0), (heads + 2 * kv_heads) * SIZE
    head = first_output // SIZE + tl.program_id(1) // BLOCKS
    pair, half = tl.program_id(1) % BLOCKS * PAIRS + tl.arange(0, PAIRS), tl.arange(0, 2)
    kind = (head >= heads).to(tl.int32) + (head >= heads + kv_heads).to(tl.int32)  # 0 for q, 1 for k and 2 for v
    is_qk, out_head, real = kind < 2, head, pair < SIZE // 2
    if GATED:
        is_gate = (kind == 0) & (head % 2 == 1)
        is_qk = is_qk & ~is_gate
        out_head = tl.where(kind == 0, head // 2, head - heads // 2) + tl.where(is_gate, heads // 2 + 2 * kv_heads, 0)
    first_at, second_at = pair_columns(pair, SIZE, ROTARY // 2, NEOX)
    angle, rotates = cache + tl.load(positions + token) * ROTARY + pair, (pair < ROTARY // 2) & is_qk
    cos, sin = tl.load(angle, rotates, 1.0), tl.load(angle + ROTARY // 2, rotates, 0.0)
    if q_weight is not None:
        gains = tl.where(kind == 0, q_weight, k_weight)
        first_gain, second_gain = tl.load(gains + first_at, real, 0.0), tl.load(gains + second_at, real, 0.0)
    column = head * SIZE + tl.where(half[:, None] == 0, first_at[None, :], second_at[None, :])
    inside = tl.broadcast_to(real[None, :], (2, PAIRS))
    total = _project(
        x, tensors, order, bias, hidden, first_output, count, product, parts, b, low, rows, owners, outputs,
        column, inside, first_slice + kind + half * 0, CODEC, SPANS, MAX_RANK, RANKS,
    )  # fmt: skip
    first, second = tl.split(total.T)
    if q_weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second) / SIZE + eps)
        first *= tl.where(is_qk, factor * (first_gain.to(tl.float32) + shift), 1.0)
        second *= tl.where(is_qk, factor * (second_gain.to(tl.float32) + shift), 1.0)
    first, second = rotate(first, second, cos.to(tl.float32), sin.to(tl.float32))
    out += token * outputs + out_head * SIZE
    tl.store(out + first_at, cast_reduced(first, out.dtype.element_ty), real)
    tl.store(out + second_at, cast_reduced(second, out.dtype.element_ty), real)


class Source(NamedTuple):
    """The outputs that one launch of an epilogue covers, and where they come from."""

    arguments: tuple[Any, ...]  # those that all three kernels take, from x to `owners`
    matmul: Binding | None  # the row kernel's plan, if the epilogue includes the matmul
    slices: slice


def _source(
    normed: Normed, linear: Linear, weight: Matmul, first_output: int = 0, may_include_matmul: bool = True
) -> Source:
    """Launches the matmul by `weight`, which is the layer's or a segment of it, unless the epilogue can include it."""
    x, edges = normed.x, (0, *itertools.accumulate(linear.widths))
    count = weight.outputs if isinstance(weight, Segment) else edges[-1]
    slices = slice(edges.index(first_output), edges.index(first_output + count))
    sizes = x.shape[1], first_output, count
    lora = None if normed.low is None else linear.b, normed.low, normed.rows, normed.owners
    if isinstance(weight, Segment) and may_include_matmul:
        is_narrow = weight.codec == PLAIN and count == edges[-1]
        if is_narrow or matmuls.suits_row_kernel(x):
            matmuls.check_columns(x, weight)
            arguments = x, weight.tensors, weight.order, weight.bias, *sizes, None, 0, *lora
            return Source(arguments, _narrow_plan() if is_narrow else plans.row(weight.codec), slices)
    product = matmuls.matmul(x, weight)
    return Source((x, None, None, None, *sizes, product.sums, product.parts, *lora), None, slices)


def _sources(normed: Normed, linear: Linear, may_include_matmul: bool = True) -> Iterator[Source]:
    """Yields a source for each segment of the layer's weight."""
    if not isinstance(linear.weight, Weight):
        yield _source(normed, linear, linear.weight)
        return
    first_output = 0
    for segment in linear.weight.segments:
        yield _source(normed, linear, segment, first_output, may_include_matmul)
        first_output += segment.outputs


@planned
def _narrow_plan() -> Binding:
    return linear_row.bind(CODEC=PLAIN.decoder, **NARROW.pick())


def _bind(epilogue: Kernel, table: Tiles, matmul: Binding | None, max_rank: int, **more: Any) -> Binding:
    ranks = next_power_of_2(max_rank)
    if matmul:
        tiles = matmul.constants | matmul.options
        tiles["PAIRS"] = tiles.pop("OUTPUTS") // 2
    else:
        tiles = table.pick() | {"CODEC": None, "SPANS": 1}
        tiles["PAIRS"] = max(tiles.pop("ELEMENTS") // (2 * max(ranks, 8)), 1)  # a pair reads two rows of b
    return epilogue.bind(**tiles | more, MAX_RANK=max_rank, RANKS=ranks)


@planned
def _linear_plan(matmul: Binding | None, max_rank: int, widths: tuple[int, ...]) -> tuple[Binding, int]:
    """Returns the launch, and its number of programs for each token."""
    launch = _bind(fused_linear, LINEAR, matmul, max_rank)
    return launch, sum(cdiv(width, 2 * launch.constants["PAIRS"]) for width in widths)


@planned
def _swiglu_plan(matmul: Binding | None, max_rank: int) -> Binding:
    return _bind(fused_swiglu, SWIGLU, matmul, max_rank)


@planned
def _rope_plan(
    matmul: Binding | None, max_rank: int, size: int, rotary: int, neox: bool, gated: bool, qk_norm: bool
) -> Binding:
    head = {"SIZE": size, "ROTARY": rotary, "NEOX": neox, "GATED": gated}
    launch, whole_head = _bind(fused_rope, ROPE, matmul, max_rank, **head), next_power_of_2(size // 2)
    if not qk_norm and launch.constants["PAIRS"] <= whole_head:
        return launch
    # A head that is larger than the table's tile takes more warps, so that it does not spill.
    warps = min(launch.options["num_warps"] * cdiv(whole_head, launch.constants["PAIRS"]), 32)
    return _bind(fused_rope, ROPE, matmul, max_rank, **head, PAIRS=whole_head, num_warps=warps)


def linear(normed: Normed, projection: Linear) -> Tensor:
    if normed.low is None and callable(projection.weight):
        return projection.weight(normed.x)  # there is nothing to correct, add or sum
    tokens, outputs = len(normed.x), sum(projection.widths)
    out = normed.x.new_empty((tokens, outputs))
    for arguments, matmul, slices in _sources(normed, projection):
        widths = projection.widths[slices]
        launch, programs = _linear_plan(matmul, normed.max_rank, widths)
        padding = (0,) * (MAX_SLICES - len(widths))
        launch((tokens, programs), *arguments, normed.first_slice + slices.start, out, *widths, *padding, outputs)
    return out


def swiglu(normed: Normed, gate_up_proj: Linear, shared_gate: Tensor | None = None) -> Tensor:
    weight: Matmul = gate_up_proj.weight
    # A program needs both gate and up. If they are two segments, one source joins their matmuls' results.
    if isinstance(weight, Weight) and len(weight.segments) == 1:
        weight = weight.only
    (arguments, matmul, _), tokens, width = _source(normed, gate_up_proj, weight), len(normed.x), gate_up_proj.widths[0]
    launch, out = _swiglu_plan(matmul, normed.max_rank), normed.x.new_empty((tokens, width))
    launch((tokens, cdiv(width, launch.constants["PAIRS"])), *arguments, normed.first_slice, out, width, shared_gate)
    return out


def rope(normed: Normed, qkv_proj: Linear, rope: Rope, positions: Tensor) -> Tensor:
    size, cache, neox, q_norm, k_norm, gated = rope
    qk_norm = (q_norm.weight, k_norm.weight, q_norm.eps, q_norm.shift) if q_norm and k_norm else (None, None, 0.0, 0.0)
    tokens, heads, kv_heads = len(normed.x), qkv_proj.widths[0] // size, qkv_proj.widths[1] // size
    out = normed.x.new_empty((tokens, sum(qkv_proj.widths)))
    # A QK norm needs a whole head in one program, which is too many outputs for the row kernel.
    for arguments, matmul, slices in _sources(normed, qkv_proj, may_include_matmul=q_norm is None):
        launch = _rope_plan(matmul, normed.max_rank, size, cache.shape[1], neox, gated, q_norm is not None)
        programs = sum(qkv_proj.widths[slices]) // size * cdiv(size // 2, launch.constants["PAIRS"])
        launch((tokens, programs), *arguments, normed.first_slice, out, heads, kv_heads, positions, cache, *qk_norm)
    return out

"""The fused step's rope and SwiGLU kernels. Each is an epilogue that works on pairs of a projection's outputs.

With `codes` (a quantised weight), a program also computes the matmul for its own outputs. Without them, x is the result
of an earlier matmul, which may be in split-K parts. In both cases the program then corrects the RMS factor of a norm
that had several OWNERS, and adds the LoRA update.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.activation.kernels import apply_activation
from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.fused.kernels.update import expand, load_factors, sum_parts, tail, token_workspace
from sglang_xpu.ops.lora.kernels.pool import load_adapter
from sglang_xpu.ops.lora.kernels.row_kernels import FIELDS
from sglang_xpu.ops.quant.kernels.row import row_matmul
from sglang_xpu.ops.rope.kernels import rotate


@triton.jit
def _projected(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    parts: tl.tensor,
    outputs: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    slices: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    SPANS: tl.constexpr,
    PARTS: tl.constexpr,
    SLICES: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    OWNERS: tl.constexpr,
) -> tuple:
    """Returns the projection's finished outputs at `column` [2, PAIRS] for this program's token, as two vectors.

    Row i of `column` is in LoRA slice slices[i].
    """
    PAIRS: tl.constexpr = column.shape[1]
    token = tl.program_id(0)
    if b is not None:
        slot, rank, scale = load_adapter(rows + token * FIELDS)
        terms_at, applied_at = tail(low, token, SLICES, MAX_RANK)
        b, low = b + slot * outputs * MAX_RANK, token_workspace(low, token, SLICES, MAX_RANK)
        index = tl.arange(0, RANKS)
        factor = tl.load(applied_at)
        if OWNERS > 1:
            terms = tl.load(terms_at + tl.arange(0, OWNERS))
        weights, lows = load_factors(b, low, column, inside, slices, index, rank, SLICES, MAX_RANK)
    if codes is None:
        total = sum_parts(x + token * outputs + column, inside, parts, tl.num_programs(0) * outputs, PARTS)
    else:
        n, real, inputs = column.reshape(2 * PAIRS), inside.reshape(2 * PAIRS), units * UNIT
        total = row_matmul(
            x + token * inputs, codes, scales, zeros, order, bias, None, None, n, real, 1, outputs, units, inputs,
            CODE, GROUP, UNIT, 1, SPANS,
        ).reshape(2, PAIRS)  # fmt: skip
    if OWNERS > 1:
        exact = tl.rsqrt(tl.sum(terms))
        total, factor = total * (exact / factor), exact
    if b is not None:
        total += scale * factor * expand(weights, lows, index, rank)
    return tl.split(total.T)


@kernel
def fused_swiglu(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    units: tl.int32,
    parts: tl.int32,
    out: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    SPANS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    OWNERS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """out [tokens, width] = silu(gate) * up. A program owns PAIRS pairs of gate and up, of one token."""
    pair, half = tl.program_id(1) * PAIRS + tl.arange(0, PAIRS), tl.arange(0, 2)
    column, inside = half[:, None] * width + pair[None, :], tl.broadcast_to((pair < width)[None, :], (2, PAIRS))
    gate, up = _projected(
        x, codes, scales, zeros, order, bias, b, low, rows, units, parts, 2 * width, column, inside, half,
        CODE, GROUP, UNIT, SPANS, PARTS, 2, MAX_RANK, RANKS, OWNERS,
    )  # fmt: skip
    out = out + tl.program_id(0) * width + pair
    tl.store(out, cast_reduced(apply_activation(gate, "silu") * up, out.dtype.element_ty), pair < width)


@kernel
def fused_rope(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    b: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    units: tl.int32,
    parts: tl.int32,
    out: tl.tensor,
    heads: tl.int32,
    kv_heads: tl.int32,
    positions: tl.tensor,
    cache: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.float32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    SPANS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    OWNERS: tl.constexpr,
    PAIRS: tl.constexpr,
    SIZE: tl.constexpr,
    NEOX: tl.constexpr,
) -> None:
    """out = [rope(q), rope(k), v], with heads of SIZE columns. With `q_weight` and `k_weight`, a QK norm comes first.

    A program owns PAIRS pairs of one head of one token. With a QK norm, that must be the whole head.
    """
    BLOCKS: tl.constexpr = (SIZE // 2 + PAIRS - 1) // PAIRS
    PAIR_GAP: tl.constexpr = SIZE // 2 if NEOX else 1
    token, head, outputs = tl.program_id(0), tl.program_id(1) // BLOCKS, (heads + 2 * kv_heads) * SIZE
    pair, half = tl.program_id(1) % BLOCKS * PAIRS + tl.arange(0, PAIRS), tl.arange(0, 2)
    within, real = pair * (1 if NEOX else 2), pair < SIZE // 2
    kind = (head >= heads).to(tl.int32) + (head >= heads + kv_heads).to(tl.int32)  # 0 for q, 1 for k and 2 for v
    angle, rotates = cache + tl.load(positions + token) * SIZE + pair, real & (kind < 2)
    cos, sin = tl.load(angle, rotates, 1.0), tl.load(angle + SIZE // 2, rotates, 0.0)
    if q_weight is not None:
        gains = tl.where(kind == 0, q_weight, k_weight) + within
        first_gain, second_gain = tl.load(gains, rotates, 1.0), tl.load(gains + PAIR_GAP, rotates, 1.0)
    column = head * SIZE + half[:, None] * PAIR_GAP + within[None, :]
    inside = tl.broadcast_to(real[None, :], (2, PAIRS))
    first, second = _projected(
        x, codes, scales, zeros, order, bias, b, low, rows, units, parts, outputs, column, inside, kind + half * 0,
        CODE, GROUP, UNIT, SPANS, PARTS, 3, MAX_RANK, RANKS, OWNERS,
    )  # fmt: skip
    if q_weight is not None:
        factor = tl.where(kind < 2, tl.rsqrt(tl.sum(first * first + second * second) / SIZE + eps), 1.0)
        first, second = first * factor * first_gain.to(tl.float32), second * factor * second_gain.to(tl.float32)
    out += token * outputs + head * SIZE + within
    first, second = rotate(first, second, cos.to(tl.float32), sin.to(tl.float32))
    tl.store(out, cast_reduced(first, out.dtype.element_ty), real)
    tl.store(out + PAIR_GAP, cast_reduced(second, out.dtype.element_ty), real)

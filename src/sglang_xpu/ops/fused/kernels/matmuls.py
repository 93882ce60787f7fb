"""The fused step's matmul kernels. Extra programs run the LoRA shrink, and the next kernel sums any split-K parts."""

import triton.language as tl

from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.fused.kernels.update import shrink
from sglang_xpu.ops.quant.kernels.row import row_matmul
from sglang_xpu.ops.quant.kernels.tile import tile_matmul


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
        tl.store(out + token * outputs + n, cast_reduced(total, out.dtype.element_ty), n < outputs)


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

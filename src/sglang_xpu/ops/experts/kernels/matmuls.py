"""The experts' matmul kernels: one for a few unsorted (token, expert) pairs, and one for blocks that share an expert.

With a FUNCTION, each computes the gate and up outputs together, and applies the activation as its epilogue. FUNCTION,
PAIRING, `limit` and `alpha` are the fields of `Nonlinearity`. `quant.kernels` defines the weight's arguments.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.activation.kernels import apply_activation
from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.quant.kernels.row import row_matmul
from sglang_xpu.ops.quant.kernels.tile import tile_matmul


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if up is not None:
        gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if FUNCTION == "clamped":
        activated, up = gate * tl.sigmoid(alpha * gate), up + 1
    else:
        activated = apply_activation(gate, FUNCTION)
    return activated if up is None else activated * up


@triton.jit
def _weight_rows(
    block: tl.tensor, width: tl.tensor, PAIRING: tl.constexpr, OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the rows of the weight that a program reads, their mask, and the output columns that they give."""
    place = tl.arange(0, OUTPUTS)
    if PAIRING == "halves":
        n = block * (OUTPUTS // 2) + place % (OUTPUTS // 2)
        n, real = n + place // (OUTPUTS // 2) * width, n < width
    else:
        n = block * OUTPUTS + place
        real = n < (2 * width if PAIRING == "alternate" else width)
    RESULTS: tl.constexpr = OUTPUTS if PAIRING == "ungated" else OUTPUTS // 2
    return n, real, block * RESULTS + tl.arange(0, RESULTS)


@triton.jit
def _epilogue(
    total: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr, PAIRING: tl.constexpr
) -> tl.tensor:
    """Applies the activation, if there is one, to `total`, which is [pairs, the program's rows of the weight]."""
    PAIRS: tl.constexpr = total.shape[0]
    RESULTS: tl.constexpr = total.shape[1] // 2
    if PAIRING != "ungated":
        both = (
            total.reshape(PAIRS, 2, RESULTS).permute(0, 2, 1)
            if PAIRING == "halves"
            else total.reshape(PAIRS, RESULTS, 2)
        )
        gate, up = tl.split(both)
        total = _activate(gate, up, limit, alpha, FUNCTION)
    elif FUNCTION is not None:
        total = _activate(total, None, limit, alpha, FUNCTION)
    return total


@kernel
def expert_row(
    x: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    routing_weights: tl.tensor,
    width: tl.tensor,
    units: tl.int32,
    inputs: tl.int32,
    pairs_per_x: tl.int32,
    limit: tl.float32,
    alpha: tl.float32,
    routes: tl.tensor,
    experts: tl.int32,
    scale: tl.float32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Computes each row of `out` [rows, width] as the sum over CHOICES pairs, without `tl.dot`.

    Each row of x serves `pairs_per_x` consecutive pairs. A program owns a row of `out`, and OUTPUTS rows of the weight.
    """
    row = tl.program_id(0).to(tl.int64)
    n, real, column = _weight_rows(tl.program_id(1), width, PAIRING, OUTPUTS)
    x += row * CHOICES // pairs_per_x * (units * UNIT if order is None else inputs)
    routes += row * CHOICES
    if routing_weights is not None:
        routing_weights += row * CHOICES
    outputs = width if PAIRING == "ungated" else 2 * width
    total = row_matmul(
        x, codes, scales, zeros, order, bias, routes, routing_weights, n, real, experts, outputs, units, inputs,
        CODE, GROUP, UNIT, CHOICES, SPANS,
    )  # fmt: skip
    total = _epilogue(total[None, :], limit, alpha, FUNCTION, PAIRING) * scale
    tl.store(out + row * width + column[None, :], cast_reduced(total, out.dtype.element_ty), column[None, :] < width)


@kernel
def expert_tile(
    x: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    routing_weights: tl.tensor,
    width: tl.tensor,
    units: tl.int32,
    inputs: tl.int32,
    pairs_per_x: tl.int32,
    limit: tl.float32,
    alpha: tl.float32,
    sorted_pairs: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    pairs: tl.int32,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes `out` [pairs, width]. A program owns a block of ROWS sorted pairs, and OUTPUTS rows of the weight.

    `sorted_pairs`, `owners` and `used` are the outputs of `moe.align`. A block whose expert is -1 gets zeros.
    """
    block = tl.program_id(1)
    if block * ROWS >= tl.load(used):
        return
    pair, owner = tl.load(sorted_pairs + block * ROWS + tl.arange(0, ROWS)), tl.load(owners + block)
    n, real, column = _weight_rows(tl.program_id(0), width, PAIRING, OUTPUTS)
    outputs, columns, expert = width if PAIRING == "ungated" else 2 * width, units * UNIT, owner.to(tl.int64)
    codes += expert * outputs * (units * (UNIT // 2 if CODE == "int4" or CODE == "mxfp4" else UNIT))
    scale_offset = expert * outputs * ((columns + GROUP - 1) // GROUP if GROUP else 1)
    if scales is not None:
        scales += scale_offset
    if zeros is not None:
        zeros += scale_offset
    if order is not None:
        order += expert * columns
    live, real, steps = pair < pairs, real & (owner >= 0), tl.where(owner >= 0, (columns + COLUMNS - 1) // COLUMNS, 0)
    total = tile_matmul(
        x, pair // pairs_per_x, live, codes, scales, zeros, order, n, real, 0, steps, outputs, units, inputs,
        CODE, GROUP, UNIT, COLUMNS,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + expert * outputs + n, real, 0.0).to(tl.float32)[:, None]
    if routing_weights is not None:
        total *= tl.load(routing_weights + pair, live, 0.0)[None, :]
    total = _epilogue(total.T, limit, alpha, FUNCTION, PAIRING).to(out.dtype.element_ty)
    tl.store(
        out + pair.to(tl.int64)[:, None] * width + column[None, :], total, live[:, None] & (column < width)[None, :]
    )


@kernel
def expert_activation(
    both: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    limit: tl.float32,
    alpha: tl.float32,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Applies the activation in its own launch, for when a hook has changed the first matmul's result."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    both += row * (width if PAIRING == "ungated" else 2 * width) + (2 * column if PAIRING == "alternate" else column)
    up = None
    if PAIRING != "ungated":
        up = tl.load(both + (1 if PAIRING == "alternate" else width), column < width, 0.0).to(tl.float32)
    total = _activate(tl.load(both, column < width, 0.0).to(tl.float32), up, limit, alpha, FUNCTION)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), column < width)

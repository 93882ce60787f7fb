"""The experts' matmul kernels: one for a few unsorted (token, expert) pairs, and two for blocks that share an expert.

With a FUNCTION, each computes the gate and up outputs together, and applies the activation as its epilogue. FUNCTION,
PAIRING, `limit` and `alpha` are `Nonlinearity`'s name, rows, limit and alpha. `matmul.kernels` defines the weight's
arguments, and a pair has `width` results. `moe.align` gives `sorted_pairs`, whose padding is `pairs` or more, `owners`,
each block's expert, and `used`, the length of `sorted_pairs` that is filled. A block whose expert is -1 gets zeros.
"""

import triton
import triton.language as tl

from sglang_xpu.ops.activation.kernels import apply_activation
from sglang_xpu.ops.core.casts import cast_reduced
from sglang_xpu.ops.core.launch import kernel
from sglang_xpu.ops.matmul.kernels.blocks import block_matmul, store_block
from sglang_xpu.ops.matmul.kernels.row import row_matmul
from sglang_xpu.ops.matmul.kernels.tables import finish
from sglang_xpu.ops.matmul.kernels.tile import tile_matmul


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
    tensors: tl.tuple,
    bias: tl.tensor,
    routing_weights: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    limit: tl.float32,
    alpha: tl.float32,
    order: tl.tensor,
    inputs: tl.int32,
    pairs_per_x: tl.int32,
    routes: tl.tensor,
    experts: tl.int32,
    scale: tl.float32,
    updates: tl.tensor,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Computes each row of `out` [rows, width] as the sum over CHOICES pairs, without `tl.dot`.

    Each row of x serves `pairs_per_x` consecutive pairs. A program owns a row of `out`, and OUTPUTS rows of the weight.
    `updates` [rows * CHOICES, width], if given, are added to the sum before it is scaled.

    The grid runs over a band of such tiles, which share cache lines of scales. It then runs over the rows of `out`, so
    that pairs with the same expert find its weights in the cache, and last over the bands.
    """
    row, tile = tl.program_id(1).to(tl.int64), tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    n, real, column = _weight_rows(tile, width, PAIRING, OUTPUTS)
    x += row * CHOICES // pairs_per_x * (columns if order is None else inputs)
    routes += row * CHOICES
    if routing_weights is not None:
        routing_weights += row * CHOICES
    outputs = width if PAIRING == "ungated" else 2 * width
    total = row_matmul(
        x, tensors, order, bias, routes, routing_weights, n, real, experts, outputs, columns, inputs,
        CODEC, CHOICES, SPANS,
    )  # fmt: skip
    if updates is not None:
        for CHOICE in tl.static_range(CHOICES):
            total += tl.load(updates + (row * CHOICES + CHOICE) * width + n, real, 0.0).to(tl.float32)
    total = _epilogue(total[None, :], limit, alpha, FUNCTION, PAIRING) * scale
    tl.store(out + row * width + column[None, :], cast_reduced(total, out.dtype.element_ty), column[None, :] < width)


@kernel
def expert_tile(
    x: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    routing_weights: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    limit: tl.float32,
    alpha: tl.float32,
    sorted_pairs: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    pairs: tl.int32,
    pairs_per_x: tl.int32,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    SORTED_X: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> None:
    """Computes `out` [pairs, width]. A program owns a block of ROWS sorted pairs, and OUTPUTS rows of the weight.

    Each row of x serves `pairs_per_x` consecutive pairs, or with SORTED_X, one entry of `sorted_pairs`.
    """
    block = tl.program_id(1)
    if block * ROWS >= tl.load(used):
        return
    place = block * ROWS + tl.arange(0, ROWS)
    pair, owner = tl.load(sorted_pairs + place), tl.load(owners + block)
    n, real, column = _weight_rows(tl.program_id(0), width, PAIRING, OUTPUTS)
    outputs, expert = width if PAIRING == "ungated" else 2 * width, owner.to(tl.int64)
    live, real, steps = pair < pairs, real & (owner >= 0), tl.where(owner >= 0, (columns + COLUMNS - 1) // COLUMNS, 0)
    m = place if SORTED_X else pair // pairs_per_x
    total = tile_matmul(x, m, live, tensors, expert, n, real, 0, steps, outputs, columns, CODEC, COLUMNS, SCALE_FIRST)
    total = finish(total, tensors, bias, expert, n[:, None], real[:, None], True, outputs, columns, CODEC)
    if routing_weights is not None:
        total *= tl.load(routing_weights + pair, live, 0.0)[None, :]
    total = _epilogue(total.T, limit, alpha, FUNCTION, PAIRING).to(out.dtype.element_ty)
    tl.store(
        out + pair.to(tl.int64)[:, None] * width + column[None, :], total, live[:, None] & (column < width)[None, :]
    )


@triton.jit
def _block_of_pairs(
    x: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    routing_weights: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    sorted_pairs: tl.tensor,
    pairs: tl.tensor,
    owner: tl.tensor,
    top: tl.tensor,
    bottom: tl.tensor,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    SORTED_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> None:
    """Computes and stores the results of the sorted pairs from `top` up to `bottom`, which are at most ROWS."""
    MATRICES: tl.constexpr = 1 if PAIRING == "ungated" else 2
    STRIDE: tl.constexpr = 2 if PAIRING == "alternate" else 1
    left, expert = tl.program_id(0) * OUTPUTS, tl.maximum(owner, 0).to(tl.int64)
    steps = (columns + COLUMNS - 1) // COLUMNS
    # The gate and up are tiles of their own, so the activation is elementwise and moves nothing between lanes. The
    # gate waits in the model's dtype, as there are too few registers for it in float32.
    gate, total = tl.zeros((ROWS, OUTPUTS), x.dtype.element_ty), tl.zeros((ROWS, OUTPUTS), tl.float32)
    for matrix in range(tl.where(owner >= 0, MATRICES, 0)):
        gate, offset = total.to(gate.dtype), matrix if PAIRING == "alternate" else matrix * width
        total = block_matmul(
            x, top, bottom, tensors, bias, expert, offset, width, left, 0, steps, MATRICES * width, columns,
            CODEC, STRIDE, ROWS, OUTPUTS, COLUMNS, SCALE_FIRST,
        )  # fmt: skip
    if MATRICES == 2:
        total = _activate(gate.to(tl.float32), total, limit, alpha, FUNCTION)
    elif FUNCTION is not None:
        total = _activate(total, None, limit, alpha, FUNCTION)
    if SORTED_OUT:
        store_block(out, total, top, bottom, left, width)
    else:
        pair = tl.load(sorted_pairs + top + tl.arange(0, ROWS))[:, None]
        if routing_weights is not None:
            total *= tl.load(routing_weights + pair, pair < pairs, 0.0)
        places = out + pair.to(tl.int64) * width + left + tl.arange(0, OUTPUTS)[None, :]
        tl.store(places, total.to(out.dtype.element_ty), pair < pairs)


@kernel
def expert_blocks(
    x: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    routing_weights: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    limit: tl.float32,
    alpha: tl.float32,
    sorted_pairs: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    pairs: tl.int32,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    SORTED_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_FIRST: tl.constexpr,
) -> None:
    """`expert_tile` with Intel's block loads. A program owns a block of ROWS sorted pairs, and OUTPUTS results of each.

    x has a row for each entry of `sorted_pairs`. So has `out` with SORTED_OUT, and otherwise it has one for each pair.
    """
    top = tl.program_id(1) * ROWS
    if top >= tl.load(used):
        return
    owner = tl.load(owners + tl.program_id(1))
    count = tl.sum((tl.load(sorted_pairs + top + tl.arange(0, ROWS)) < pairs).to(tl.int32))
    # An expert's last block is half empty on average, and in a tall one that would be much of the work.
    if ROWS >= 64 and count <= ROWS // 2:
        _block_of_pairs(
            x, out, tensors, bias, routing_weights, width, columns, limit, alpha, sorted_pairs, pairs, owner,
            top, top + count, CODEC, FUNCTION, PAIRING, SORTED_OUT, ROWS // 2, OUTPUTS, COLUMNS, SCALE_FIRST,
        )  # fmt: skip
    else:
        _block_of_pairs(
            x, out, tensors, bias, routing_weights, width, columns, limit, alpha, sorted_pairs, pairs, owner,
            top, top + count, CODEC, FUNCTION, PAIRING, SORTED_OUT, ROWS, OUTPUTS, COLUMNS, SCALE_FIRST,
        )  # fmt: skip


@kernel
def expert_gather(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    sorted_pairs: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    pairs: tl.int32,
    pairs_per_x: tl.int32,
    block_size: tl.int32,
    ELEMENTS: tl.constexpr,
) -> None:
    """Copies each sorted pair's row of x to `out`, with the columns in its expert's `order`. Padding is not written.

    A program owns ELEMENTS columns of one entry of `sorted_pairs`.
    """
    place, column = tl.program_id(0), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    pair = tl.load(sorted_pairs + place)
    if (place >= tl.load(used)) | (pair >= pairs):
        return
    source, inside = column, column < columns
    if order is not None:
        expert = tl.maximum(tl.load(owners + place // block_size), 0).to(tl.int64)
        source = tl.load(order + expert * columns + column, inside, 0)
    values = tl.load(x + (pair // pairs_per_x).to(tl.int64) * inputs + source, inside)
    tl.store(out + place.to(tl.int64) * columns + column, values, inside)


@kernel
def expert_activation(
    both: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    limit: tl.float32,
    alpha: tl.float32,
    updates: tl.tensor,
    hidden: tl.tensor,
    FUNCTION: tl.constexpr,
    PAIRING: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Applies the activation in its own launch, for when a hook has changed the first matmul's result.

    It also zeroes `updates` [pairs, hidden], if given, for the second hook to add to. That saves a launch.
    """
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    both += row * (width if PAIRING == "ungated" else 2 * width) + (2 * column if PAIRING == "alternate" else column)
    up = None
    if PAIRING != "ungated":
        up = tl.load(both + (1 if PAIRING == "alternate" else width), column < width, 0.0).to(tl.float32)
    total = _activate(tl.load(both, column < width, 0.0).to(tl.float32), up, limit, alpha, FUNCTION)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), column < width)
    if updates is not None:
        for first in range(0, hidden, tl.num_programs(1) * ELEMENTS):
            tl.store(updates + row * hidden + first + column, 0.0, first + column < hidden)

"""Prefill in two launches: the first solves each chunk on its own, and the second carries the state through them.

In a chunk, with G the running sum of the log decays and S the state before it, the updates d_i obey

    d_i = beta_i (v_i - exp(G_i) S k_i - sum_{j<i} exp(G_i - G_j) (k_j . k_i) d_j)

which is a triangular system whose matrix does not depend on S. The first launch folds its solution into two matrices,
which map each token's residual, v_i - exp(G_i) S k_i, straight to the outputs and to the next state. Tokens are kept as
columns, so that the state is the left operand of each matmul and never leaves the registers.

16-bit inputs are multiplied in float16, which has three more mantissa bits than bfloat16. Its range is enough, because
the keys are normalised, and each row of the state is divided by a power of two near the largest v that it has taken in.
A float16 model gains no bits that way. For it, the residuals and the two matrices are each split into a rounded value
and a remainder, and both parts are multiplied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.descriptors import SHORTEST_ROW_BYTES, describable
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.sequences import chunk_count
from sglang_xpu.ops.core.tiles import Tiles, cdiv
from sglang_xpu.ops.gdn import layout
from sglang_xpu.ops.gdn.kernels.rule import load, store
from sglang_xpu.ops.gdn.kernels.scaled_state import load_state, row_exponents, store_state
from sglang_xpu.ops.gdn.kernels.solve import gdn_solve

SNAPSHOT_GRID = tl.constexpr(layout.SNAPSHOT_GRID)

TILES = Tiles(
    "gdn.prefill:strips",
    {"CHUNK": 16, "solve_warps": 2, "ROWS": 32, "STRIP": 16, "scan_warps": 4, "stages": 2},
    {
        "CHUNK": (16, 32, 64),
        "solve_warps": (1, 2, 4, 8),
        "ROWS": (16, 32, 64),
        "STRIP": (16, 32, 256),
        "scan_warps": (2, 4, 8),
        "stages": (1, 2, 3, 4),
    },
    cuda={"CHUNK": 32, "solve_warps": 1, "ROWS": 64, "STRIP": 256, "stages": 4},
)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr, COMPENSATED: tl.constexpr) -> tl.tensor:
    """Returns total + a @ b, with operands rounded to DTYPE. If COMPENSATED, the remainders are multiplied too."""
    rounded_a, rounded_b = a.to(DTYPE), b.to(DTYPE)
    total = tl.dot(rounded_a, rounded_b, total, input_precision="ieee")
    if COMPENSATED:
        total = tl.dot((a - rounded_a).to(DTYPE), rounded_b, total)
        if b.dtype != DTYPE:
            total = tl.dot(rounded_a, (b - rounded_b).to(DTYPE), total)
    return total


@triton.jit
def _transposed(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns tile.T in float32, exactly. As a matmul's operand, the tile is read by a transposing block load."""
    identity = (tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :]).to(tl.float32).to(tile.dtype)
    return tl.dot(identity, tile.T, input_precision="ieee")


@kernel
def gdn_scan(
    v: tl.tensor,
    unit_qk: tl.tensor,
    mixes: tl.tensor,
    decays: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    marks: tl.tensor,
    snapshots: tl.tensor,
    out: tl.tensor,
    v_stride: tl.tensor,
    pool_stride: tl.tensor,
    chunks: tl.int64,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    V_DESCRIPTOR: tl.constexpr,
) -> None:
    """Carries the state through a sequence's chunks, and writes the outputs. The state stays in float32 until the end.

    `gdn_solve` describes the three tensors after v, and `prefill` describes `marks`. A program owns ROWS rows of one
    head's state, as tiles of STRIP columns in the form that `scaled_state` describes. COLUMNS is KEY_SIZE, padded. The
    loop runs in two parts, and saves the snapshot between them.
    """
    WIDTH: tl.constexpr = KEY_HEADS * GROUP * VALUE_SIZE
    STRIPS: tl.constexpr = COLUMNS // STRIP
    DTYPE: tl.constexpr = unit_qk.dtype.element_ty
    COMPENSATED: tl.constexpr = v.dtype.element_ty == tl.float16
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_row, index = tl.program_id(0) * ROWS, tl.arange(0, CHUNK)[None, :]
    row = first_row + tl.arange(0, ROWS)[:, None]
    value, state_at = head * VALUE_SIZE + row, head * (VALUE_SIZE * KEY_SIZE)
    slot, first = tl.load(slots + sequence).to(tl.int64), tl.load(starts + sequence).to(tl.int64)
    length = (tl.load(starts + sequence + 1) - first).to(tl.int32)
    first_chunk, count = first // CHUNK + sequence, tl.cdiv(length, CHUNK)  # see `chunk_count`
    unit_qk += (head // GROUP * chunks + first_chunk) * (2 * CHUNK * COLUMNS)
    mixes += (head * chunks + first_chunk) * (2 * CHUNK * CHUNK)
    decays += (head * chunks + first_chunk) * CHUNK
    height = tl.maximum(count, 1) * CHUNK
    unit_tiles = tl.make_tensor_descriptor(unit_qk, [2 * height, COLUMNS], [COLUMNS, 1], [CHUNK, STRIP])
    mix_tiles = tl.make_tensor_descriptor(mixes, [height, 2 * CHUNK], [2 * CHUNK, 1], [CHUNK, CHUNK])
    v += first * v_stride + head * VALUE_SIZE
    if V_DESCRIPTOR:
        value_tiles = tl.make_tensor_descriptor(v, [tl.maximum(length, 1), VALUE_SIZE], [v_stride, 1], [CHUNK, ROWS])
    pool += tl.maximum(slot, 0) * pool_stride + state_at
    state, exponent = load_state(pool, slot >= 0, first_row, VALUE_SIZE, KEY_SIZE, ROWS, STRIP, STRIPS)
    mark = count * 0 - 1  # the chunk before which to save a snapshot, or -1
    if marks is not None:
        mark = tl.load(marks + sequence).to(tl.int32) * (SNAPSHOT_GRID // CHUNK)
        snapshots += sequence * (WIDTH * KEY_SIZE) + state_at
    snapshot_chunk = tl.minimum(tl.maximum(mark, 0), count)
    for part in range(2):
        at = tl.minimum(part * snapshot_chunk * CHUNK, height - CHUNK)
        next_decay, next_chunk_decay = tl.load(decays + at + index), tl.load(decays + at + CHUNK - 1)
        for chunk in range(part * snapshot_chunk, tl.where(part == 0, snapshot_chunk, count)):
            at, decay, chunk_decay = chunk * CHUNK, next_decay, next_chunk_decay
            following = decays + tl.minimum(at + CHUNK, height - CHUNK)  # prefetched for the next chunk
            next_decay, next_chunk_decay = tl.load(following + index), tl.load(following + CHUNK - 1)
            token, live = (at + index).to(tl.int64), (at + index < length) & (row < VALUE_SIZE)
            if V_DESCRIPTOR:
                values = _transposed(value_tiles.load([at, first_row]), ROWS)
            else:
                values = load(v + token * v_stride + row, live)
            # `unit_qk` holds a chunk's queries from row 2 * at, and then its keys.
            predicted, result = tl.zeros((ROWS, CHUNK), tl.float32), tl.zeros((ROWS, CHUNK), tl.float32)
            for strip in tl.static_range(STRIPS):
                before, keys = state[strip].to(DTYPE), unit_tiles.load([2 * at + CHUNK, strip * STRIP])
                predicted = tl.dot(before, keys.T, predicted, input_precision="ieee")
                result = tl.dot(before, unit_tiles.load([2 * at, strip * STRIP]).T, result, input_precision="ieee")
            # Larger values raise their row's exponent, which shrinks all that was computed under the old exponent.
            grown = tl.maximum(exponent, row_exponents(values))
            shrink, exponent = tl.exp2(exponent - grown), grown
            residuals, result = values * tl.exp2(-exponent) - predicted * (decay * shrink), result * (decay * shrink)
            updates = _dot(residuals, mix_tiles.load([at, 0]), tl.zeros((ROWS, CHUNK), tl.float32), DTYPE, COMPENSATED)
            result = _dot(residuals, mix_tiles.load([at, CHUNK]), result, DTYPE, COMPENSATED)
            store(out + (first + token) * WIDTH + value, result * (tl.exp2(exponent) * KEY_SIZE**-0.5), live)
            # The keys are loaded again, because a block load gives them either transposed or not.
            after: tl.tuple = ()
            for strip in tl.static_range(STRIPS):
                keys = unit_tiles.load([2 * at + CHUNK, strip * STRIP])
                after += (_dot(updates, keys, state[strip] * (chunk_decay * shrink), DTYPE, COMPENSATED),)
            state = after
        if marks is not None:  # noqa: SIM102
            if (part == 0) & (mark >= 0) & (mark < count):
                store_state(snapshots, state, exponent, first_row, VALUE_SIZE, KEY_SIZE, ROWS, STRIP, STRIPS)
    if slot >= 0:
        store_state(pool, state, exponent, first_row, VALUE_SIZE, KEY_SIZE, ROWS, STRIP, STRIPS)


@planned
def _plan(key_heads: int, state_shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Binding, Binding]:
    tiles, sizes = TILES.pick(), layout.sizes(key_heads, *state_shape)
    if dtype == torch.float32:  # float32 cannot use the matrix units, and its operands are twice as large
        tiles |= {"CHUNK": min(tiles["CHUNK"], 32), "ROWS": min(tiles["ROWS"], 32), "stages": 1}
    else:
        sizes["COLUMNS"] = max(sizes["COLUMNS"], SHORTEST_ROW_BYTES // 2)  # a row of `unit_qk`, which are float16
    options = {"num_warps": tiles["solve_warps"], "num_stages": 1}
    solve = gdn_solve.bind(**sizes, CHUNK=tiles["CHUNK"], **options)
    options = {"num_warps": tiles["scan_warps"], "num_stages": tiles["stages"]}
    blocks = {"CHUNK": tiles["CHUNK"], "ROWS": tiles["ROWS"], "STRIP": min(tiles["STRIP"], sizes["COLUMNS"])}
    v_descriptor = describable(state_shape[1], state_shape[1], dtype.itemsize)
    return solve, gdn_scan.bind(**sizes, **blocks, V_DESCRIPTOR=v_descriptor, **options)


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    pool: Tensor,
    slots: Tensor,
    starts: Tensor,
    marks: Tensor | None = None,
    snapshots: Tensor | None = None,
) -> Tensor:
    """Runs packed sequences, and saves each one's final state to the pool.

    If sequence s has a token at position SNAPSHOT_GRID * marks[s], the state before that token is saved to
    snapshots[s]. `snapshots` is contiguous.
    """
    (tokens, heads, value_size), key_heads, sequences = v.shape, k.shape[1], len(slots)
    if (pool.data_ptr() | (layout.row_stride(pool) | pool.shape[3]) * pool.itemsize) % 16:
        raise ValueError(f"Each row of a state must start on 16 bytes, but the pool's strides are {pool.stride()}.")
    solve, scan = _plan(key_heads, pool.shape[1:], v.dtype)
    if scan.constants["V_DESCRIPTOR"] and (v.data_ptr() % 16 or not describable(value_size, v.stride(0), v.itemsize)):
        v = v.clone(memory_format=torch.contiguous_format)
    chunk, columns, rows = (scan.constants[name] for name in ("CHUNK", "COLUMNS", "ROWS"))
    chunks, out = chunk_count(tokens, sequences, chunk), v.new_empty(v.shape)
    dtype = torch.float32 if v.dtype == torch.float32 else torch.float16
    workspace = (  # unit_qk, mixes and decays
        v.new_empty(key_heads, chunks, 2, chunk, columns, dtype=dtype),
        v.new_empty(heads, chunks, chunk, 2, chunk, dtype=dtype if v.dtype == torch.bfloat16 else torch.float32),
        v.new_empty(heads, chunks, chunk, dtype=torch.float32),
    )
    strides = map(layout.row_stride, (q, k, a, b))
    solve((chunks * key_heads,), q, k, a, b, log_rate, bias, starts, *workspace, *strides, sequences)
    tensors = v, *workspace, pool, slots.contiguous(), starts, marks, snapshots, out
    scan((cdiv(value_size, rows), heads, sequences), *tensors, layout.row_stride(v), layout.row_stride(pool), chunks)
    return out

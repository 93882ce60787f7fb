"""Buffered decode, which keeps each update in a short ring buffer, and writes the state only when it flushes them.

With S0 in the pool, the state is S = exp(G) S0 + sum_j w_j d_j k_j^T, where G is the sum of the pending g, and w_j is
the decay since update j. S q and S k then follow from S0 q, S0 k and the ring's dot products, so S is formed only to
flush. `layout` has the shapes. ENTRIES is the ring's LENGTH, and VALUES is VALUE_SIZE, each padded to a power of two.
`cursor` is the number of pending updates, or -1 for a padding token. `due` is whether this step must flush.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.sequences import decode_slots
from sglang_xpu.ops.core.tiles import Tiles, next_power_of_2
from sglang_xpu.ops.gdn.kernels.flush import add_pending, schedule_token
from sglang_xpu.ops.gdn.kernels.rule import load, load_rows, matvec, pick, read_token, store, strip_columns
from sglang_xpu.ops.gdn.layout import Ring, row_stride, sizes

TILES = Tiles(
    "gdn.buffered",
    {"ROWS": 16, "STRIPS": 1, "UNROLL": 1, "num_warps": 16},
    {"ROWS": (16, 32, 64, 128), "STRIPS": (1, 2, 4), "UNROLL": (1, 2, 4), "num_warps": (2, 4, 8, 16)},
    dg2={"warp_size": 16},
    cuda={"ROWS": 32, "STRIPS": 4, "UNROLL": 4, "num_warps": 2},
)


@triton.jit
def dot_pending_keys(
    keys: tl.tensor,
    cursor: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    append: tl.tensor,
    KEY_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tuple:
    """Returns each pending key's dot products with q and with k. If `append`, it also adds k to the ring."""
    entry, column = tl.arange(0, ENTRIES)[:, None], tl.arange(0, k.shape[0])
    pending = load(keys + entry * KEY_SIZE + column, (entry < cursor) & (column < KEY_SIZE))
    store(keys + cursor * KEY_SIZE + column, k, (column < KEY_SIZE) & append)
    return matvec(pending, q), matvec(pending, k)


@triton.jit
def advance_buffered(
    state: tl.tensor,
    prefetched: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    keys_dot_q: tl.tensor,
    keys_dot_k: tl.tensor,
    cursor: tl.tensor,
    due: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Returns one value head's output, appends its update and decay to the ring, and flushes if `due`.

    `prefetched` is the state's first tile, which the caller has already loaded.
    """
    VALUES: tl.constexpr = v.shape[0]
    ROWS: tl.constexpr = prefetched.shape[0]
    BLOCKS: tl.constexpr = VALUES // ROWS
    entry, value = tl.arange(0, keys_dot_q.shape[0]), tl.arange(0, VALUES)
    blocks, column = tl.arange(0, BLOCKS)[:, None], strip_columns(k.shape[0], prefetched.shape[1])
    log_decays = load(decays + entry, entry < cursor)
    inside = (entry < cursor)[:, None] & (value < VALUE_SIZE)[None, :]
    pending = load(deltas + entry[:, None] * VALUE_SIZE + value[None, :], inside)
    decay_since = tl.exp(g + tl.sum(tl.where(entry[None, :] > entry[:, None], log_decays[None, :], 0.0), 1))
    ring_q, ring_k = (
        tl.sum(pending * (decay_since * keys_dot_q)[:, None], 0),
        tl.sum(pending * (decay_since * keys_dot_k)[:, None], 0),
    )

    decay, v_minus_ring = tl.exp(g + tl.sum(log_decays)), v - ring_k

    pool_q, pool_k = tl.zeros((BLOCKS, ROWS), tl.float32), tl.zeros((BLOCKS, ROWS), tl.float32)
    q_strips, k_strips = tl.reshape(q, column.shape), tl.reshape(k, column.shape)
    for block in range(BLOCKS):
        row, tile_k = block * ROWS + tl.arange(0, ROWS), matvec(prefetched, k_strips)
        pool_q = tl.where(blocks == block, matvec(prefetched, q_strips)[None, :], pool_q)
        pool_k = tl.where(blocks == block, tile_k[None, :], pool_k)
        if due:
            newest = beta * (pick(tl.reshape(v_minus_ring, (BLOCKS, ROWS)), blocks, block) - decay * tile_k)
            tile = decay * prefetched + newest[:, None, None] * k_strips
            tile = add_pending(tile, deltas, keys, decays, row, column, g, cursor, VALUE_SIZE, KEY_SIZE, UNROLL)
            at, within = row[:, None, None] * KEY_SIZE + column, (row < VALUE_SIZE)[:, None, None] & (column < KEY_SIZE)
            store(state + at, tile, within)
        prefetched = load_rows(
            state, (block + 1) * ROWS, cursor >= 0, VALUE_SIZE, KEY_SIZE, k.shape[0], ROWS, prefetched.shape[1]
        )
    delta = beta * (v_minus_ring - decay * tl.reshape(pool_k, (VALUES,)))
    store(deltas + cursor * VALUE_SIZE + value, delta, (value < VALUE_SIZE) & (cursor >= 0))
    store(decays + cursor, g, cursor >= 0)
    return decay * tl.reshape(pool_q, (VALUES,)) + ring_q + delta * tl.sum(q * k)


@kernel
def gdn_buffered(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    log_rate: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    a_stride: tl.int64,
    b_stride: tl.int64,
    pool_stride: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    cursors: tl.tensor,
    forced: tl.tensor,
    deltas_stride: tl.tensor,
    keys_stride: tl.tensor,
    decays_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    LENGTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    STRIPS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Advances each sequence by one token. A program owns one value head of one token.

    The first head of a group appends the shared key. No program reads that entry in this launch.
    """
    token, slot, cursor, due = schedule_token(slots, cursors, forced, LENGTH)
    head, row = tl.program_id(0), tl.arange(0, VALUES)
    pool += slot * pool_stride + head * (VALUE_SIZE * KEY_SIZE)
    prefetched = load_rows(pool, 0, slot >= 0, VALUE_SIZE, KEY_SIZE, COLUMNS, ROWS, STRIPS)
    values = load(v + token * v_stride + head * VALUE_SIZE + row, row < VALUE_SIZE)
    q, k, a, b = q + token * q_stride, k + token * k_stride, a + token * a_stride, b + token * b_stride
    query, key, g, beta = read_token(q, k, a, b, log_rate, bias, head, GROUP, KEY_SIZE, COLUMNS)
    deltas += slot * deltas_stride + head * (LENGTH * VALUE_SIZE)
    keys += slot * keys_stride + head // GROUP * (LENGTH * KEY_SIZE)
    decays += slot * decays_stride + head * LENGTH
    keys_dot_q, keys_dot_k = dot_pending_keys(
        keys, cursor, query, key, (slot >= 0) & (head % GROUP == 0), KEY_SIZE, ENTRIES
    )
    result = advance_buffered(
        pool, prefetched, deltas, keys, decays, query, key, values, g, beta, keys_dot_q, keys_dot_k, cursor, due,
        VALUE_SIZE, KEY_SIZE, UNROLL,
    )  # fmt: skip
    store(out + (token * (KEY_HEADS * GROUP) + head) * VALUE_SIZE + row, result, row < VALUE_SIZE)


@planned
def _plan(key_heads: int, state_shape: tuple[int, ...], ring_length: int) -> Binding:
    tiles, values = TILES.pick(), next_power_of_2(state_shape[1])
    tiles["ROWS"] = min(tiles["ROWS"], values)
    ring = {"LENGTH": ring_length, "ENTRIES": next_power_of_2(ring_length)}
    return gdn_buffered.bind(**sizes(key_heads, *state_shape), VALUES=values, **ring, **tiles)


def ring_arguments(ring: Ring) -> tuple[Any, ...]:
    return *ring, row_stride(ring.deltas), row_stride(ring.keys), row_stride(ring.decays)


def buffered(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    pool: Tensor,
    slots: Tensor,
    ring: Ring,
) -> Tensor:
    launch, out = _plan(k.shape[1], pool.shape[1:], ring.decays.shape[2]), v.new_empty(v.shape)
    tensors = q, k, v, a, b, log_rate, bias, pool, decode_slots(slots, len(v)), out
    launch((v.shape[1], len(v)), *tensors, *map(row_stride, (q, k, v, a, b, pool)), *ring_arguments(ring))
    return out

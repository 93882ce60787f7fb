"""Decode that only reads the state, and keeps each update in a short ring until the token is due to flush.

With S0 in the pool, the state is S = exp(G) S0 + sum_j w_j d_j k_j^T, where G sums the waiting decays and w_j is the
decay since entry j. S q and S k then follow from S0 q, S0 k and the ring's dot products, and S is never formed.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.sequences import one_each
from sglang_xpu.ops.core.tiles import Tiles, next_power_of_2
from sglang_xpu.ops.gdn.kernels.flush import plus_waiting, take_turn
from sglang_xpu.ops.gdn.kernels.rule import load, load_rows, pick, read_token, store, strip_columns, times
from sglang_xpu.ops.gdn.layout import Ring, pitch, sizes

TILES = Tiles(
    "gdn.buffered",
    {"ROWS": 16, "STRIPS": 1, "UNROLL": 1, "num_warps": 16},
    {"ROWS": (16, 32, 64, 128), "STRIPS": (1, 2, 4), "UNROLL": (1, 2, 4), "num_warps": (2, 4, 8, 16)},
    dg2={"warp_size": 16},
    cuda={"ROWS": 32, "STRIPS": 4, "UNROLL": 4, "num_warps": 2},
)


@triton.jit
def meet_keys(
    keys: tl.tensor,
    cursor: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    append: tl.tensor,
    KEY_SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tuple:
    """Each waiting key's dot product with q and with k. With `append`, k joins them."""
    entry, column = tl.arange(0, ENTRIES)[:, None], tl.arange(0, k.shape[0])
    waiting = load(keys + entry * KEY_SIZE + column, (entry < cursor) & (column < KEY_SIZE))
    store(keys + cursor * KEY_SIZE + column, k, (column < KEY_SIZE) & append)
    return times(waiting, q), times(waiting, k)


@triton.jit
def advance_buffered(
    state: tl.tensor,
    ahead: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    strength: tl.tensor,
    along_q: tl.tensor,
    along_k: tl.tensor,
    cursor: tl.tensor,
    due: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Gives one value head's output, and appends its update and decay. `ahead` is the state's first tile."""
    VALUES: tl.constexpr = v.shape[0]
    ROWS: tl.constexpr = ahead.shape[0]
    BLOCKS: tl.constexpr = VALUES // ROWS
    entry, value = tl.arange(0, along_q.shape[0]), tl.arange(0, VALUES)
    blocks, column = tl.arange(0, BLOCKS)[:, None], strip_columns(k.shape[0], ahead.shape[1])
    logs = load(decays + entry, entry < cursor)
    inside = (entry < cursor)[:, None] & (value < VALUE_SIZE)[None, :]
    waiting = load(deltas + entry[:, None] * VALUE_SIZE + value[None, :], inside)
    since = tl.exp(g + tl.sum(tl.where(entry[None, :] > entry[:, None], logs[None, :], 0.0), 1))
    ring_q, ring_k = tl.sum(waiting * (since * along_q)[:, None], 0), tl.sum(waiting * (since * along_k)[:, None], 0)

    decay, wanted = tl.exp(g + tl.sum(logs)), v - ring_k

    pool_q, pool_k = tl.zeros((BLOCKS, ROWS), tl.float32), tl.zeros((BLOCKS, ROWS), tl.float32)
    q_strips, k_strips = tl.reshape(q, column.shape), tl.reshape(k, column.shape)
    for block in range(BLOCKS):
        row, held = block * ROWS + tl.arange(0, ROWS), times(ahead, k_strips)
        pool_q = tl.where(blocks == block, times(ahead, q_strips)[None, :], pool_q)
        pool_k = tl.where(blocks == block, held[None, :], pool_k)
        if due:
            newest = strength * (pick(tl.reshape(wanted, (BLOCKS, ROWS)), blocks, block) - decay * held)
            tile = decay * ahead + newest[:, None, None] * k_strips
            tile = plus_waiting(tile, deltas, keys, decays, row, column, g, cursor, VALUE_SIZE, KEY_SIZE, UNROLL)
            at, within = row[:, None, None] * KEY_SIZE + column, (row < VALUE_SIZE)[:, None, None] & (column < KEY_SIZE)
            store(state + at, tile, within)
        ahead = load_rows(
            state, (block + 1) * ROWS, cursor >= 0, VALUE_SIZE, KEY_SIZE, k.shape[0], ROWS, ahead.shape[1]
        )
    delta = strength * (wanted - decay * tl.reshape(pool_k, (VALUES,)))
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
    q_pitch: tl.tensor,
    k_pitch: tl.tensor,
    v_pitch: tl.tensor,
    a_pitch: tl.int64,
    b_pitch: tl.int64,
    pool_pitch: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    cursors: tl.tensor,
    forced: tl.tensor,
    deltas_pitch: tl.tensor,
    keys_pitch: tl.tensor,
    decays_pitch: tl.tensor,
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
    """One token for each sequence. A program owns one value head, and none reads the key that is appended."""
    token, slot, cursor, due = take_turn(slots, cursors, forced, LENGTH)
    head, row = tl.program_id(0), tl.arange(0, VALUES)
    pool += slot * pool_pitch + head * (VALUE_SIZE * KEY_SIZE)
    ahead = load_rows(pool, 0, slot >= 0, VALUE_SIZE, KEY_SIZE, COLUMNS, ROWS, STRIPS)
    values = load(v + token * v_pitch + head * VALUE_SIZE + row, row < VALUE_SIZE)
    q, k, a, b = q + token * q_pitch, k + token * k_pitch, a + token * a_pitch, b + token * b_pitch
    query, key, g, strength = read_token(q, k, a, b, log_rate, bias, head, GROUP, KEY_SIZE, COLUMNS)
    deltas += slot * deltas_pitch + head * (LENGTH * VALUE_SIZE)
    keys += slot * keys_pitch + head // GROUP * (LENGTH * KEY_SIZE)
    decays += slot * decays_pitch + head * LENGTH
    along_q, along_k = meet_keys(keys, cursor, query, key, (slot >= 0) & (head % GROUP == 0), KEY_SIZE, ENTRIES)
    result = advance_buffered(
        pool, ahead, deltas, keys, decays, query, key, values, g, strength, along_q, along_k, cursor, due,
        VALUE_SIZE, KEY_SIZE, UNROLL,
    )  # fmt: skip
    store(out + (token * (KEY_HEADS * GROUP) + head) * VALUE_SIZE + row, result, row < VALUE_SIZE)


@planned
def _plan(key_heads: int, state: tuple[int, ...], length: int) -> Binding:
    tiles, values = TILES.pick(), next_power_of_2(state[1])
    tiles["ROWS"] = min(tiles["ROWS"], values)
    ring = {"LENGTH": length, "ENTRIES": next_power_of_2(length)}
    return gdn_buffered.bind(**sizes(key_heads, *state), VALUES=values, **ring, **tiles)


def ring_arguments(ring: Ring) -> tuple[Any, ...]:
    return *ring, pitch(ring.deltas), pitch(ring.keys), pitch(ring.decays)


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
    tensors = q, k, v, a, b, log_rate, bias, pool, one_each(slots, len(v)), out
    launch((v.shape[1], len(v)), *tensors, *map(pitch, (q, k, v, a, b, pool)), *ring_arguments(ring))
    return out

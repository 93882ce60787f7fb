"""Writes a ring's updates into the state. It is a launch of its own, as few rows flush and each has much to do."""

import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.gdn.layout import Ring, pitch, sizes
from sglang_xpu.ops.gdn.rule import load, store
from sglang_xpu.ops.launch import Binding, kernel
from sglang_xpu.ops.tiles import Tiles, cdiv, next_power_of_2

TILES = Tiles(
    "gdn.buffered:flush",
    {"ROWS": 16, "BLOCKS": 1, "UNROLL": 2, "num_warps": 8},
    {"ROWS": (8, 16, 32), "BLOCKS": (1, 2, 4), "UNROLL": (1, 2, 4, 8), "num_warps": (1, 2, 4, 8)},
    dg2={"warp_size": 16},
    cuda={"ROWS": 8, "UNROLL": 8, "num_warps": 1},
)
# Of each BATCH tokens, those that are due are dealt to HANDS programs. One for each token would mostly find no work.
BATCH, HANDS = 128, 8


@kernel
def gdn_flush(
    pool: tl.tensor,
    slots: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    cursors: tl.tensor,
    forced: tl.tensor,
    pool_pitch: tl.tensor,
    deltas_pitch: tl.tensor,
    keys_pitch: tl.tensor,
    decays_pitch: tl.tensor,
    tokens: tl.int32,
    BATCH: tl.constexpr,
    HANDS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LENGTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """S <- exp(g_j) S + d_j k_j^T for each entry j up to the cursor's. A program owns BLOCKS * ROWS rows of a head."""
    first_rows, column = tl.program_id(0) * (BLOCKS * ROWS) + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    head, token = tl.program_id(1), tl.program_id(2) // HANDS * BATCH + tl.arange(0, BATCH)
    all_slots, all_cursors = tl.load(slots + token, token < tokens, -1), tl.load(cursors + token, token < tokens, 0)
    due = all_cursors == LENGTH - 1
    if forced is not None:
        due |= tl.load(forced + token, token < tokens, 0) != 0
    due &= all_slots >= 0
    rank, entries = tl.where(due, tl.cumsum(due.to(tl.int32), 0), 0), tl.arange(0, ENTRIES)
    for turn in range(tl.program_id(2) % HANDS + 1, tl.max(rank) + 1, HANDS):
        slot = tl.sum(tl.where(rank == turn, all_slots, 0)).to(tl.int64)
        cursor = tl.sum(tl.where(rank == turn, all_cursors, 0)).to(tl.int32)
        states = pool + slot * pool_pitch + (head * (VALUE_SIZE * KEY_SIZE) + column[None, :])
        own_deltas = deltas + slot * deltas_pitch + head * (LENGTH * VALUE_SIZE)
        own_keys = keys + slot * keys_pitch + head // GROUP * (LENGTH * KEY_SIZE)
        own_decays = decays + slot * decays_pitch + head * LENGTH
        logs = load(own_decays + entries, entries <= cursor)
        for block in range(BLOCKS):
            row = first_rows + block * ROWS
            tile, inside = states + row[:, None] * KEY_SIZE, (row < VALUE_SIZE)[:, None] & (column < KEY_SIZE)[None, :]
            # The updates are summed while the state travels; newest first, so that each one's decay is a running sum.
            state, since = load(tile, inside), 0.0
            total = tl.zeros_like(state)
            for first in range(0, cursor + 1, UNROLL):
                for offset in tl.static_range(UNROLL):  # so that several entries' loads travel together
                    entry = cursor - first - offset
                    delta = load(own_deltas + entry * VALUE_SIZE + row, (row < VALUE_SIZE) & (entry >= 0))
                    key = load(own_keys + entry * KEY_SIZE + column, (column < KEY_SIZE) & (entry >= 0))
                    total += delta[:, None] * (key * tl.exp(since))[None, :]
                    since += load(own_decays + entry, entry >= 0)
            store(tile, state * tl.exp(tl.sum(logs)) + total, inside)


@planned
def _plan(key_heads: int, state: tuple[int, ...], length: int) -> tuple[Binding, int]:
    tiles, shape = TILES.pick(), sizes(key_heads, *state)
    del shape["KEY_HEADS"]
    ring = {"LENGTH": length, "ENTRIES": next_power_of_2(length)}
    return gdn_flush.bind(**shape, BATCH=BATCH, HANDS=HANDS, **ring, **tiles), cdiv(
        state[1], tiles["ROWS"] * tiles["BLOCKS"]
    )


def flush(pool: Tensor, slots: Tensor, ring: Ring) -> None:
    """Flushes the rows whose ring is full or whose flush is forced, once this step's entry is in."""
    launch, blocks = _plan(ring.keys.shape[1], pool.shape[1:], ring.decays.shape[2])
    grid = blocks, pool.shape[1], cdiv(len(slots), BATCH) * HANDS
    launch(grid, pool, slots.contiguous(), *ring, *map(pitch, (pool, *ring[:3])), len(slots))

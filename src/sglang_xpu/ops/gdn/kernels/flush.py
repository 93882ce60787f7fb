"""Writing a ring's updates back into the state, which a buffered kernel does as it reads the state of a due token."""

import triton
import triton.language as tl

from sglang_xpu.ops.gdn.kernels.rule import load


@triton.jit
def take_turn(slots: tl.tensor, cursors: tl.tensor, forced: tl.tensor, LENGTH: tl.constexpr) -> tuple:
    """The token of this row of the grid, its slot, its cursor (-1 for padding), and whether it is due.

    Those that are due take longer, so they go first in each stretch of 128. Last, they would leave the device idle.
    """
    turn, offset = tl.program_id(1) % 128, tl.arange(0, 128)
    token = tl.program_id(1) - turn + offset
    inside = token < tl.num_programs(1)
    slot, cursor = tl.load(slots + token, inside, -1).to(tl.int32), tl.load(cursors + token, inside, 0).to(tl.int32)
    due = cursor == LENGTH - 1
    if forced is not None:
        due |= tl.load(forced + token, inside, 0) != 0
    due &= slot >= 0
    before, count = tl.cumsum(due.to(tl.int32), 0), tl.sum(due.to(tl.int32))
    mine = tl.where(due, before - 1, count + offset - before) == turn
    # Each sum is an exchange between threads, so the cursor shares the offset's.
    packed = tl.sum(tl.where(mine, tl.where(slot >= 0, cursor + 1, 0) * 128 + offset, 0))
    own_token, own_slot = tl.program_id(1) - turn + packed % 128, tl.sum(tl.where(mine, slot, 0))
    return own_token.to(tl.int64), own_slot.to(tl.int64), packed // 128 - 1, turn < count


@triton.jit
def plus_waiting(
    tile: tl.tensor,
    deltas: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    since: tl.tensor,
    cursor: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """A tile plus sum_j w_j d_j k_j^T. Newest first, so that each entry's decay is a running sum from `since`."""
    for first in range(0, cursor, UNROLL):
        for offset in tl.static_range(UNROLL):  # so that several entries' loads travel together
            entry = cursor - 1 - first - offset
            delta = load(deltas + entry * VALUE_SIZE + row, (row < VALUE_SIZE) & (entry >= 0))
            key = load(keys + entry * KEY_SIZE + column, (column < KEY_SIZE) & (entry >= 0))
            tile += (delta * tl.exp(since))[:, None, None] * key
            since += load(decays + entry, entry >= 0)
    return tile

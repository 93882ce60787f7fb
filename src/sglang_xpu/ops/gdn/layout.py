"""The shapes that every gated delta op shares.

    q, k        [tokens, key_heads, key_size], not yet of unit length; each key head serves a group of value heads
    v, out      [tokens, value_heads, value_size]
    a, b        [tokens, value_heads], the inputs of the decay and of the write strength
    log_rate    [value_heads], and so is `bias`
    pool        [slots, value_heads, value_size, key_size], the states

Tokens and slots may lie any distance apart. What belongs to one token or slot is contiguous.
"""

from typing import NamedTuple

from torch import Tensor

from sglang_xpu.ops.core.tiles import next_power_of_2

EPSILON = 1e-6  # under the root of q's and k's length
SNAPSHOT_GRID = 64  # the radix cache keeps states at multiples of this many tokens


class Ring(NamedTuple):
    """Each slot's updates that its state does not hold yet. The caller moves the cursors; a flush zeroes them."""

    deltas: Tensor  # [slots, value_heads, length, value_size]
    keys: Tensor  # [slots, key_heads, length, key_size], of unit length
    decays: Tensor  # [slots, value_heads, length], as logarithms
    cursors: Tensor  # [tokens]: how many updates wait. At length - 1, this step flushes them into the state
    forced: Tensor | None  # [tokens]: not zero where this step must flush anyway


def pitch(x: Tensor) -> int:
    """The distance between tokens or slots."""
    strides, inner = x.stride(), 1
    for size, stride in zip(x.shape[:0:-1], strides[:0:-1], strict=True):
        if stride != inner and size != 1:
            raise ValueError(f"Each row must be contiguous, but a tensor of {list(x.shape)} has the strides {strides}.")
        inner *= size
    return strides[0]


def sizes(key_heads: int, value_heads: int, value_size: int, key_size: int) -> dict[str, int]:
    if value_heads % key_heads:
        raise ValueError(f"{key_heads} key heads cannot be shared evenly among {value_heads} value heads.")
    return {
        "KEY_HEADS": key_heads,
        "GROUP": value_heads // key_heads,
        "VALUE_SIZE": value_size,
        "KEY_SIZE": key_size,
        "COLUMNS": max(next_power_of_2(key_size), 16),
    }

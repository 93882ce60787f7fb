"""The KV store in Triton."""

import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.rows import block
from sglang_xpu.ops.core.tiles import Tiles, cdiv

TILES = Tiles(
    "kv_cache", {"ELEMENTS": 1024, "num_warps": 4}, space={"ELEMENTS": (512, 1024, 2048), "num_warps": (2, 4, 8)}
)


@kernel
def store_kv(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """cache[slots[token]] = rows[token] for k and v, unless the slot is negative. A program owns ROWS x COLUMNS."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + token, token < tokens, -1).to(tl.int64)
    inside = (slot >= 0) & (column < WIDTH)
    keys = tl.load(k + token * K_STRIDE + column, inside)
    values = tl.load(v + token * V_STRIDE + column, inside)
    tl.store(k_cache + slot * WIDTH + column, keys, inside)
    tl.store(v_cache + slot * WIDTH + column, values, inside)


@planned
def _plan(width: int, k_strides: tuple[int, ...], v_strides: tuple[int, ...]) -> tuple[Binding, int, int]:
    if k_strides[1] != 1 or v_strides[1] != 1:
        raise ValueError(f"Rows of k and v must be contiguous, but the strides are {k_strides} and {v_strides}.")
    tiles = block(TILES, width)
    launch = store_kv.bind(WIDTH=width, K_STRIDE=k_strides[0], V_STRIDE=v_strides[0], **tiles)
    return launch, tiles["ROWS"], cdiv(width, tiles["COLUMNS"])


def store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Writes k and v [tokens, width] into contiguous caches [slots, width]."""
    tokens, width = k.shape
    launch, rows, across = _plan(width, k.stride(), v.stride())
    launch((cdiv(tokens, rows), across), k, v, k_cache, v_cache, slots.contiguous(), tokens)

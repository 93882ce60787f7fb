"""Multimodal rope in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.rows import matrix
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2

TILES = Tiles(
    "mrope", {"ELEMENTS": 512, "num_warps": 4}, {"ELEMENTS": (256, 512, 1024, 2048), "num_warps": (1, 2, 4, 8)}
)


@triton.jit
def _turn(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    inside: tl.tensor,
    pair: tl.tensor,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
) -> None:
    first_at = x + pair * (1 if NEOX else 2)
    second_at = first_at + (PAIRS if NEOX else 1)
    first, second = tl.load(first_at, inside, 0.0).to(tl.float32), tl.load(second_at, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # a small tile is held by several threads, and one must not write before another has read
    tl.store(first_at, (first * cos - second * sin).to(x.dtype.element_ty), inside)
    tl.store(second_at, (second * cos + first * sin).to(x.dtype.element_ty), inside)


@kernel
def rotate_by_axis(
    q: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    axes: tl.tensor,
    cache: tl.tensor,
    q_pitch: tl.tensor,
    k_pitch: tl.tensor,
    axis_stride: tl.int64,
    token_stride: tl.int64,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rope in place, where pair i turns by the token's position on axis axes[i]: time, height or width.

    positions is [3, tokens] and cache [positions, cos | sin]. A program owns ROWS heads of one token's q and k.
    """
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, COLUMNS)[None, :]
    inside = pair < PAIRS
    position = tl.load(positions + token * token_stride + tl.load(axes + pair, inside, 0) * axis_stride)
    angle = cache + position.to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(angle, inside, 0.0).to(tl.float32), tl.load(angle + PAIRS, inside, 0.0).to(tl.float32)
    _turn(q + token * q_pitch + head * HEAD_SIZE, cos, sin, inside & (head < Q_HEADS), pair, PAIRS, NEOX)
    _turn(k + token * k_pitch + head * HEAD_SIZE, cos, sin, inside & (head < K_HEADS), pair, PAIRS, NEOX)


@planned
def _plan(q_heads: int, k_heads: int, head_size: int, pairs: int, neox: bool) -> tuple[Binding, int]:
    tiles, columns = TILES.pick(), next_power_of_2(pairs)
    rows = max(tiles.pop("ELEMENTS") // columns, 1)
    sizes = {"Q_HEADS": q_heads, "K_HEADS": k_heads, "HEAD_SIZE": head_size, "PAIRS": pairs}
    return rotate_by_axis.bind(**sizes, NEOX=neox, ROWS=rows, COLUMNS=columns, **tiles), cdiv(
        max(q_heads, k_heads), rows
    )


def mrope(q: Tensor, k: Tensor, positions: Tensor, axes: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    """Rotates q and k, each [tokens, heads * head_size], in place."""
    launch, blocks = _plan(q.shape[1] // head_size, k.shape[1] // head_size, head_size, cache.shape[1] // 2, neox)
    pitches = matrix(q).stride(0), matrix(k).stride(0)
    launch((q.shape[0], blocks), q, k, positions, axes, cache.contiguous(), *pitches, *positions.stride())

"""The Triton kernel for every in-place rope, with an optional QK norm and optional axes. See `reference` for shapes."""

import triton
import triton.language as tl
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.ops.core.launch import Binding, kernel
from sglang_xpu.ops.core.tiles import Tiles, cdiv, next_power_of_2


def tile_table(name: str) -> Tiles:
    """Returns a table for the kernel. Each op has its own, so that `tune` times it with that op's cases.

    ELEMENTS is the number of pairs that a program owns.
    """
    space = {"ELEMENTS": (256, 512, 1024, 2048), "num_warps": (2, 4, 8, 16)}
    return Tiles(name, {"ELEMENTS": 1024, "num_warps": 8}, space, dg2={"num_warps": 16}, cuda={"num_warps": 4})


ROPE_TILES, MROPE_TILES, NORMED_TILES = map(tile_table, ("rope", "mrope:pairs", "qk_norm_rope:pairs"))


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple:
    """Rotates each pair (first, second) by its angle. The fused decode step calls this too."""
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def pair_columns(pair: tl.tensor, SIZE: tl.constexpr, PAIRS: tl.constexpr, NEOX: tl.constexpr) -> tuple:
    """Returns the two columns of each pair. The columns from 2 * PAIRS to SIZE, which do not rotate, are paired too."""
    if not NEOX:
        first, second = 2 * pair, 2 * pair + 1
    elif 2 * PAIRS == SIZE:
        first, second = pair, pair + PAIRS
    else:
        first, second = pair + tl.where(pair < PAIRS, 0, PAIRS), pair + tl.where(pair < PAIRS, PAIRS, SIZE // 2)
    return first, second


@triton.jit
def _norm_weight(
    q_weight: tl.tensor, k_weight: tl.tensor, is_q: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.load(tl.where(is_q, q_weight + column, k_weight + column), inside, 0.0).to(tl.float32)


@kernel
def rotate_qk(
    q: tl.tensor,
    k: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    positions: tl.tensor,
    axes: tl.tensor,
    cache: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    position_stride: tl.int64,
    axis_stride: tl.int64,
    tokens: tl.int32,
    eps: tl.float32,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ROUND_NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """head = rope(weight * head / sqrt(mean(head^2) + eps)), in place, for every head of q and k.

    Without weights there is no norm, and without a cache there is no rope. Only a head's first SIZE columns are
    touched, and only its first PAIRS pairs rotate. With `axes`, pair i takes the position on axis axes[i].
    A row is one head of one token, whose q heads come before its k heads. A program owns ROWS rows, as a tile
    of ROWS x COLUMNS pairs. `rope` explains ROUND_NORM.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, pair = row // (Q_HEADS + K_HEADS), row % (Q_HEADS + K_HEADS), tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (pair < SIZE // 2)
    q_row, k_row = q + token * q_stride + head * Q_HEAD_STRIDE, k + token * k_stride + (head - Q_HEADS) * K_HEAD_STRIDE
    first_column, second_column = pair_columns(pair, SIZE, PAIRS, NEOX)
    # The columns are added before the choice of q or k. Otherwise Triton loses the alignment, and does not vectorise.
    is_q = head < Q_HEADS
    first_at = tl.where(is_q, q_row + first_column, k_row + first_column)
    second_at = tl.where(is_q, q_row + second_column, k_row + second_column)
    first, second = tl.load(first_at, inside, 0.0).to(tl.float32), tl.load(second_at, inside, 0.0).to(tl.float32)
    if q_weight is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
        first = first * factor * _norm_weight(q_weight, k_weight, is_q, first_column, inside)
        second = second * factor * _norm_weight(q_weight, k_weight, is_q, second_column, inside)
        if ROUND_NORM:
            first, second = first.to(q.dtype.element_ty).to(tl.float32), second.to(q.dtype.element_ty).to(tl.float32)
    if cache is not None:
        positions += token * position_stride
        if axes is not None:
            positions = positions + tl.load(axes + pair, pair < PAIRS, 0) * axis_stride
        angle = cache + tl.load(positions, token < tokens, 0).to(tl.int64) * (2 * PAIRS) + pair
        rotates = inside & (pair < PAIRS)
        cos, sin = tl.load(angle, rotates, 1.0).to(tl.float32), tl.load(angle + PAIRS, rotates, 0.0).to(tl.float32)
        first, second = rotate(first, second, cos, sin)
    # Triton replicates a tile that has fewer elements than the program has threads, so several threads load the same
    # pair. Its NVIDIA backend lets only one of them store, but the language does not promise that. Without the barrier,
    # a slow thread could load a pair that is already rotated, and rotate it again.
    tl.debug_barrier()
    tl.store(first_at, first.to(q.dtype.element_ty), inside)
    tl.store(second_at, second.to(q.dtype.element_ty), inside)


def _heads(x: Tensor, head_size: int) -> tuple[int, int]:
    """Returns the number of heads of q or k, and the stride from one head to the next."""
    if x.stride(-1) != 1:
        raise ValueError(f"A head of q or k must be contiguous, but the strides are {x.stride()}.")
    return (x.shape[1] // head_size, head_size) if x.dim() == 2 else (x.shape[1], x.stride(1))


@planned
def _plan(
    table: Tiles, q: tuple[int, int], k: tuple[int, int], size: int, rotary: int, neox: bool, round_norm: bool
) -> Binding:
    """`q` and `k` are results of `_heads`. `size` is how many of a head's columns the kernel touches."""
    if size % 2:
        raise ValueError(f"A head must have an even size, not {size}.")
    tiles, columns = table.pick(), next_power_of_2(size // 2)
    (q_heads, q_head_stride), (k_heads, k_head_stride) = q, k
    return rotate_qk.bind(
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        Q_HEAD_STRIDE=q_head_stride,
        K_HEAD_STRIDE=k_head_stride,
        SIZE=size,
        PAIRS=rotary // 2,
        NEOX=neox,
        ROUND_NORM=round_norm,
        ROWS=max(tiles["ELEMENTS"] // columns, 1),
        COLUMNS=columns,
        num_warps=tiles["num_warps"],
        enable_fp_fusion=not round_norm,
    )


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cache: Tensor | None,
    head_size: int,
    neox: bool,
    *,
    table: Tiles = ROPE_TILES,
    axes: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
    round_norm: bool = False,
) -> None:
    """Applies the QK norm if there are weights, and then rope if there is a cos/sin `cache`, in place.

    With `round_norm`, the result is rounded as if torch ran the norm and the rope separately: the norm's output is
    rounded to q's dtype, and no multiply-add is contracted.
    """
    rotary = head_size if cache is None else cache.shape[1]
    q_layout, k_layout = _heads(q, head_size), _heads(k, head_size)
    launch = _plan(table, q_layout, k_layout, rotary if q_weight is None else head_size, rotary, neox, round_norm)
    tokens, cache = q.shape[0], None if cache is None else cache.contiguous()
    grid = (cdiv(tokens * (q_layout[0] + k_layout[0]), launch.constants["ROWS"]),)
    strides = q.stride(0), k.stride(0), positions.stride(-1), positions.stride(0)
    launch(grid, q, k, q_weight, k_weight, positions, axes, cache, *strides, tokens, eps)


def mrope(q: Tensor, k: Tensor, positions: Tensor, axes: Tensor, cache: Tensor, head_size: int, neox: bool) -> None:
    rope(q, k, positions, cache, head_size, neox, table=MROPE_TILES, axes=axes)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cache: Tensor, neox: bool, eps: float
) -> None:
    rope(q, k, positions, cache, q.shape[2], neox, table=NORMED_TILES, q_weight=q_weight, k_weight=k_weight, eps=eps)
